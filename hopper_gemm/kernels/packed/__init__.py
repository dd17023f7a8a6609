"""Decoding packed weights: the instructions for that, and a kernel that does nothing else."""
