"""`load_quantized`: from a quantised Hugging Face checkpoint to a converted model."""
