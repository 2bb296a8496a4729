"""Turns torch.fx graphs into programs over named axes."""
