"""The row kernel, which runs an epilogue without a GEMM."""
