"""The FP8 functions: `quantize` and `scaled_mm`."""
