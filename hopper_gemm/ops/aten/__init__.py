"""PyTorch's own matrix products: running them on our kernels, and listing them."""
