"""A transformer block as GEMMs and attention: `attention_input`, `attention_output` and
`feed_forward`. The modules of `nn` are their only callers.
"""
