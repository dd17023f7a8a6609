"""How the operators fit into PyTorch: dispatch, autocast, checkpoints, FLOP counts, DTensor."""
