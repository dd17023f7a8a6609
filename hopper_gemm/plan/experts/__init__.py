"""What the kernels round the experts' GEMMs are compiled for."""
