"""Packed weights: making them, reading checkpoints, and products with them."""
