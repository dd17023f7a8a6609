"""The engine's convolutions: from tensors and a geometry to implicit GEMMs."""
