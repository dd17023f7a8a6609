"""The kernels, in a folder for each family."""
