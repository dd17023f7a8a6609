"""The roles that a stock module can play: a norm, an MLP, attention, a block, a causal model."""
