"""The kernels round the experts' GEMMs: sorting tokens by expert, and summing them again."""
