"""The GEMM's plan: from a problem to a config, a kernel and its tile scheduler."""
