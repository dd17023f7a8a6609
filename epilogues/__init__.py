"""What a GEMM does to its fp32 sums before it stores them. One file an epilogue."""
