"""The two sides of attention, each one GEMM forward."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hopper_gemm.epilogues.taps import Keep
from hopper_gemm.ops.block import sublayer
from hopper_gemm.ops.block.closing import Begun, Closing
from hopper_gemm.ops.block.decoding import joined_when_decoding
from hopper_gemm.ops.block.heads import HeadSteps
from hopper_gemm.ops.block.opening import Opening
from hopper_gemm.ops.block.packed import PackedProjection
from hopper_gemm.ops.block.parts import Ending, Heads, Layer, Norm
from hopper_gemm.ops.block.sublayer import Backward, Grads, Kept
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.ops.pytorch.dispatch import is_plain
from hopper_gemm.ops.rows.map_rows import map_rows
from hopper_gemm.torch_private import is_any_autocast_enabled


@torch.compiler.allow_in_graph
@joined_when_decoding
def attention_input(
    x: Tensor, norm: Norm | None, layers: Sequence[Layer], heads: Heads, float8: str = ""
) -> tuple[Tensor, ...]:
    """The queries, keys and values, each as (..., heads * size); and `x` again, for the residual.

    `layers` are Q's, K's and V's, or one that has all their rows. The `x` that is returned has its
    gradient added in an epilogue.
    """
    opening, tokens = Opening.of(x, norm, layers, float8), x.shape[:-1]
    projecting = _AttentionInput(opening, HeadSteps.of(heads, tokens))
    *results, again = sublayer.run(projecting, None)
    is_same = again.requires_grad and again.dtype == x.dtype
    return *(y.view(*tokens, y.shape[1]) for y in results), again.view(x.shape) if is_same else x


@torch.compiler.allow_in_graph
@joined_when_decoding
def attention_output(
    attended: Tensor, ending: Ending, residual: Tensor | None, float8: str = ""
) -> Tensor:
    """The ending of `attended`."""
    x = autocast(attended) if is_any_autocast_enabled() else attended
    x = x.reshape(-1, x.shape[-1])
    closing = Closing.of(ending, x.shape[0], float8)
    if residual is not None:
        residual = residual.reshape(-1, residual.shape[-1])
    [result] = sublayer.run(_AttentionOutput(x, closing), residual)
    return result.view(*attended.shape[:-1], result.shape[1])


class _AttentionInput(NamedTuple):
    opening: Opening
    steps: HeadSteps

    def begin(self, kept: Kept | None) -> list[Tensor]:
        opening, steps = self.opening, self.steps
        keeps, kept = kept is not None and steps.norms is not None, {} if kept is None else kept
        if isinstance(opening.projection, PackedProjection):  # its kernel cannot read along a row
            pre = [packed] = opening.forward([], kept)
            parts = steps.in_fewest_passes(packed)
        elif steps.fit_a_tile:
            packed, *pre = opening.forward([*[Keep()] * keeps, *steps.in_the_gemm()], kept)
            parts = steps.split(packed)
        else:
            pre = [packed] = opening.forward([], kept)
            parts = steps.in_passes(packed)
        if keeps:
            [kept["pre"]] = pre
        return [part.flatten(1) for part in parts]

    def finish(self, begun: list[Tensor], residual: Tensor | None) -> list[Tensor]:
        return [*begun, self.opening.x.detach()]

    def backward(self, grads: Grads, backward: Backward) -> None:
        *of_heads, of_residual = grads
        grad, of_norms = backward.once("heads", lambda: self._through(backward.kept, of_heads))
        for weight, gradient in zip(self._trained_norm_weights(), of_norms, strict=True):
            backward.add(weight, gradient)
        bias = self.opening.projection.bias
        if bias is not None and backward.wants(bias):
            backward.add(bias, grad.sum(0))
        self.opening.backward(backward, grad, of_residual)

    def plain(self) -> list[Tensor]:
        parts = enumerate(self.steps.split(self.opening.plain()))
        return [*(self.steps.plain(*each).flatten(1) for each in parts), self.opening.x]

    def _trained_norm_weights(self) -> list[Tensor]:
        return [norm.weight for norm in self.steps.norms or () if norm.weight.requires_grad]

    def _through(self, kept: Kept, grads: Grads) -> tuple[Tensor, list[Tensor]]:
        """The gradient of the packed projection, and those of the heads' norms.

        Attention's backward pass is not ours, so this takes the row kernel, which packs them too.
        """
        x, steps, dtype = self.opening.x, self.steps, self.opening.projection.dtype
        packed = x.new_empty(x.shape[0], sum(steps.counts) * steps.size, dtype=dtype)
        before_norms = steps.split(kept["pre"]) if "pre" in kept else [None] * 3
        writes_in_place = is_plain(x, *grads)  # a tracer would guard on the views' sizes
        of_norms, parts = [], []
        for which, (grad, out, pre) in enumerate(
            zip(grads, steps.split(packed), before_norms, strict=True)
        ):
            grad = torch.zeros_like(out) if grad is None else grad.reshape(out.shape)
            pieces = steps.backward(which, pre)
            part, *of_norm = map_rows(grad, pieces, dtype, out if writes_in_place else None)
            parts.append(part)
            of_norms += of_norm
        return packed if writes_in_place else torch.cat(parts, 1).flatten(1), of_norms


class _AttentionOutput(NamedTuple):
    x: Tensor
    closing: Closing

    def begin(self, kept: Kept | None) -> Begun:
        return self.closing.begin(self.x, {} if kept is None else kept)

    def finish(self, begun: Begun, residual: Tensor | None) -> list[Tensor]:
        return self.closing.finish(begun, residual)

    def backward(self, grads: Grads, backward: Backward) -> None:
        grad, low_grad = self.closing.backward(backward, self.x, grads[0])
        if backward.wants(self.x):
            backward.add(self.x, self.closing.projection.input_gradient(grad, low_grad, [])[0])

    def plain(self) -> list[Tensor]:
        return [self.closing.plain(self.x)]
