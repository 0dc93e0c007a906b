"""Converts checkpoints on one CPU process, a tensor at a time."""
