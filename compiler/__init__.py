"""Tilewright: a tile-level compiler and autotuner for PyTorch programs."""
