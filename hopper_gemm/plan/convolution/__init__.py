"""A convolution as a GEMM: its geometry, and the operand that TMA unfolds."""
