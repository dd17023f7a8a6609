"""Packed weights from other libraries' checkpoints: one file for each kind."""
