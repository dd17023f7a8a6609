"""Traced pieces that kernels are built from."""
