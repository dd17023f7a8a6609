"""Attention: a forward kernel, a backward one, their pieces, and the small kernels round them."""
