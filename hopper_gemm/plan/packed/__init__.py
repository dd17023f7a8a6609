"""Packed weights: how they are stored, and the plans of products with them."""
