"""A step of a whole Hugging Face model: built from its config, checked, and timed."""
