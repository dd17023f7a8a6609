"""An MLP, with the norm before it and the residual after.

The first GEMM's epilogue applies the activation. In backward, the epilogue of the second layer's
input gradient applies its derivative, and writes the result over the saved pre-activation. The
only other kernel is the norm's pass, which backward repeats rather than keep its result.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hopper_gemm.epilogues.base import Epilogue, key_of
from hopper_gemm.epilogues.recipe import recipe_of
from hopper_gemm.epilogues.taps import ColumnSum, Keep
from hopper_gemm.ops.block import sublayer
from hopper_gemm.ops.block.closing import Begun, Closing
from hopper_gemm.ops.block.decoding import joined_when_decoding
from hopper_gemm.ops.block.opening import Opening
from hopper_gemm.ops.block.parts import Ending, Layer, Norm
from hopper_gemm.ops.block.sublayer import Backward, Grads, Kept, tensors_in
from hopper_gemm.ops.linear.activations import ACTIVATIONS, GATED


@torch.compiler.allow_in_graph
@joined_when_decoding
def feed_forward(
    x: Tensor,
    norm: Norm | None,
    first: Sequence[Layer],
    activation: str,
    ending: Ending,
    residual: Tensor | None = None,
    float8: str = "",
) -> Tensor:
    """The ending of `activation(first(norm(x)))`.

    For a gated activation, `first` is the gate and the up projection, or one layer with the rows of
    both.
    """
    opening = Opening.of(x, norm, first, float8)
    closing = Closing.of(ending, opening.x.shape[0], float8)
    adds_input = residual is x and opening.x.dtype == x.dtype
    residual = None if adds_input or residual is None else residual.reshape(-1, residual.shape[-1])
    mlp = _FeedForward(opening, activation, closing, adds_input)
    [result] = sublayer.run(mlp, residual)
    return result.view(*x.shape[:-1], result.shape[1])


class _FeedForward(NamedTuple):
    opening: Opening
    activation: str
    closing: Closing
    adds_input: bool  # the residual is `x`, so its gradient joins that of `x` in an epilogue

    def begin(self, kept: Kept | None) -> Begun:
        keeps = kept is not None and any(x.requires_grad for x in tensors_in(self.opening))
        kept = {} if kept is None else kept
        pieces: list[Epilogue] = [Keep()] if keeps else []
        pieces.append(ACTIVATIONS[self.activation].piece())
        hidden, *pre = self.opening.forward(pieces, kept)
        kept.pop("normed", None)
        if keeps:
            [kept["pre"]] = pre
        projection = self.closing.projection
        if any(x.requires_grad for x in tensors_in((projection.weights, projection.low_rank))):
            kept["hidden"] = hidden
        return self.closing.begin(hidden, kept)

    def finish(self, begun: Begun, residual: Tensor | None) -> list[Tensor]:
        return self.closing.finish(begun, self.opening.x if self.adds_input else residual)

    def backward(self, grads: Grads, backward: Backward) -> None:
        [upstream], bias = grads, self.opening.projection.bias
        # Only `closing` holds `hidden` from here, so it is freed before the next gradients.
        grad, low_grad = self.closing.backward(
            backward, backward.kept.pop("hidden", None), upstream
        )
        if not backward.wants(self.opening):
            return
        grad_pre, *sums = backward.once("pre", lambda: self._through(backward, grad, low_grad))
        if bias is not None and backward.wants(bias):
            backward.add(bias, sums[0] if sums else grad_pre.sum(0))
        self.opening.backward(backward, grad_pre, upstream if self.adds_input else None)

    def plain(self) -> list[Tensor]:
        pre, piece = self.opening.plain(), ACTIVATIONS[self.activation].piece
        [hidden] = recipe_of(key_of(piece)).reference(pre.float(), [], [])
        result = self.closing.plain(hidden.to(pre.dtype))
        return [result + self.opening.x if self.adds_input else result]

    def _through(self, backward: Backward, grad: Tensor, low_grad: Tensor | None) -> list[Tensor]:
        """The pre-activation's gradient; and any bias's that the epilogue can sum."""
        activation, bias = ACTIVATIONS[self.activation], self.opening.projection.bias
        pre = backward.kept["pre"]
        pieces = [activation.derivative(*activation.inputs(pre))]
        # A gated layer's bias has two halves, and takes the ordinary way to its gradient.
        if bias is not None and bias.requires_grad and self.activation not in GATED:
            pieces.append(ColumnSum())
        into = pre if backward.owns_kept else None
        return self.closing.projection.input_gradient(grad, low_grad, pieces, True, into)
