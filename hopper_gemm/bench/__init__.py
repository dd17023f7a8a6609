"""The meter and the `hopper-gemm` command."""
