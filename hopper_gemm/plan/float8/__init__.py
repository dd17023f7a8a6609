"""FP8's plans: the blocks that share a scale, and how the quantize kernel covers a matrix."""
