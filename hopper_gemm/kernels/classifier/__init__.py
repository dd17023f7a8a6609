"""The small kernels of the losses."""
