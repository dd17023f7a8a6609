"""Modules whose weights are packed, and how `convert` and `revert` make and unmake them."""
