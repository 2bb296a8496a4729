"""The IR: definitions over named axes, and the tile programs that they become."""
