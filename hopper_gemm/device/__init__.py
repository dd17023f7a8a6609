"""Traced pieces that kernels are built from. Each takes only what it uses, never a kernel's spec.

A warp-specialised kernel has `roles`; a `loader` for each operand, which fills the stages of a
`ring`; a `wgmma` for each product; and a `tile_store` for its result.
"""
