"""`matmul`, and its two operators: the plain product, and the product with an epilogue."""
