"""`bench --convolution`: convolutions beside cuDNN."""
