"""Our attention, as one of the attention functions of `transformers`."""
