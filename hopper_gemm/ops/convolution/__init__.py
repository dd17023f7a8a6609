"""`conv2d` and `conv3d`."""
