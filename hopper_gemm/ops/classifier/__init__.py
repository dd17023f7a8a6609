"""Cross-entropy: on logits that exist, and fused with the layer that makes them.

Kernels reduce each token's logits to a few `Statistics`, and turn the gradients of those into that
of the logits. Everything in between, which is every option of the loss, is in `objective.py`.
"""
