"""The GEMM kernel, and the pieces that only it uses."""
