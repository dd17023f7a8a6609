"""Linear layers on one input, with their adapters, as one GEMM forward and one for each gradient.

LoRA is more K: `[x, x @ down.T] @ [weight, up].T`. So an adapted layer keeps its epilogue.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopper_gemm.epilogues.add import Bias, Residual
from hopper_gemm.epilogues.base import Epilogue
from hopper_gemm.epilogues.recipe import join
from hopper_gemm.epilogues.scale import ColumnScale
from hopper_gemm.gemm.float8 import for_weight_gradient
from hopper_gemm.ops.block.parts import Layer
from hopper_gemm.ops.block.product import product
from hopper_gemm.ops.block.sublayer import Backward
from hopper_gemm.ops.linear.linear import linear_in
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.torch_private import is_any_autocast_enabled


class LowRank(NamedTuple):
    """Several layers' adapters as one. They keep their dtype, for their gradients' sake."""

    down: Tensor  # each one's, one below another
    up: Tensor  # each one's, times its scale, along the diagonal
    masks: tuple[Tensor, ...]  # with dropout: each one's, of zeros and ones
    ranks: tuple[int, ...]

    @staticmethod
    def of(layers: Sequence[Layer], like: Tensor, rows: int) -> "LowRank | None":
        """`like` is a weight, for its dtype and its width, and `rows` counts the input's."""
        adapters = [layer.adapter for layer in layers if layer.adapter is not None]
        if not adapters:
            return None
        ups = [
            adapters[0].up.new_empty(weight.shape[0], 0)
            if adapter is None
            else adapter.up * (adapter.scale / (1 - adapter.dropout) if adapter.dropout < 1 else 0)
            for weight, _, adapter in layers
        ]
        masks = []
        if any(adapter.dropout for adapter in adapters):
            blank = like.new_empty(rows, like.shape[1])
            masks = [torch.bernoulli(blank, 1 - adapter.dropout) for adapter in adapters]
        downs = [adapter.down for adapter in adapters]
        down, up = (torch.cat(downs), torch.block_diag(*ups)) if layers[1:] else (*downs, *ups)
        return LowRank(down, up, tuple(masks), tuple(int(x.shape[0]) for x in downs))

    def dropped(self, x: Tensor, by_rank: Tensor, axis: int) -> list[tuple[Tensor, Tensor]]:
        """Each adapter's input, with its part of a matrix that has an entry for each rank."""
        if not self.masks:
            return [(x, by_rank)]
        parts = by_rank.split(list(self.ranks), axis)
        return [(x * mask, part) for mask, part in zip(self.masks, parts, strict=True)]


class Projection(NamedTuple):
    """Layers whose results lie side by side."""

    weights: tuple[Any, ...]  # tensors; in a `PackedProjection`, each is a `Packed`
    bias: Tensor | None
    low_rank: LowRank | None
    float8: str  # the recipe of the weights' GEMMs

    @staticmethod
    def of(layers: Sequence[Layer], rows: int, float8: str) -> "Projection":
        """Autograd sees how this puts small tensors together, and autocast's casts."""
        weights = [layer.weight for layer in layers]
        if is_any_autocast_enabled():
            weights = list(map(autocast, weights))
        bias = None
        if any(layer.bias is not None for layer in layers):
            bias = join([w.new_zeros(w.shape[0]) if b is None else b for w, b, _ in layers])
        return Projection(tuple(weights), bias, LowRank.of(layers, weights[0], rows), float8)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.weights[0].dtype
        return dtype

    def low(self, x: Tensor) -> Tensor | None:
        """The adapters' few columns for `x`."""
        if self.low_rank is None:
            return None
        parts = self.low_rank.dropped(x, self.low_rank.down.to(self.dtype), 0)
        return join([product([own], [down.T])[0] for own, down in parts])

    def multiply(
        self,
        x: Tensor,
        low: Tensor | None,
        pieces: Sequence[Epilogue],
        out_dtype: torch.dtype | None = None,
    ) -> list[Tensor]:
        """The layers' results through `pieces`, and those pieces' further outputs."""
        lefts, rights = [x], [weight.T for weight in self.weights]
        pieces = [*([] if self.bias is None else [Bias(self.bias)]), *pieces]
        if self.low_rank is not None and low is not None:
            up = self.low_rank.up.to(self.dtype).T
            if self.float8:
                pieces.insert(0, Residual(product([low], [up])[0]))
            else:
                lefts, rights = [x, low], [*rights, up]
        return product(lefts, rights, pieces, out_dtype, self.float8)

    def low_gradient(self, grad: Tensor) -> Tensor | None:
        """The gradient of `low`, from that of the product."""
        if self.low_rank is None:
            return None
        return product([grad], [self.low_rank.up.to(self.dtype)])[0]

    def input_gradient(
        self,
        grad: Tensor,
        low_grad: Tensor | None,
        pieces: Sequence[Epilogue],
        side_by_side: bool = False,
        into: Tensor | None = None,
    ) -> list[Tensor]:
        """The gradient of the input, through `pieces`. The last two arguments are `product`'s."""
        lefts, rights = self._by_layer(grad), list(self.weights)
        so_far: list[Epilogue] = []  # adds the terms that cannot join the one GEMM
        if self.low_rank is not None and low_grad is not None:
            _, _, masks, ranks = self.low_rank
            down = self.low_rank.down.to(self.dtype)
            if masks:
                for mask, left, right in zip(
                    masks, low_grad.split(list(ranks), 1), down.split(list(ranks)), strict=True
                ):
                    so_far = [Residual(product([left], [right], [ColumnScale(mask), *so_far])[0])]
            elif self.float8:
                so_far = [Residual(product([low_grad], [down])[0])]
            else:
                lefts, rights = [*lefts, low_grad], [*rights, down]
        while self.float8 and lefts[1:]:  # each term has scales of its own
            so_far = [
                Residual(product([lefts.pop()], [rights.pop()], so_far, None, self.float8)[0])
            ]
        return product(lefts, rights, [*so_far, *pieces], None, self.float8, side_by_side, into)

    def add_gradients(
        self,
        backward: Backward,
        x: Tensor,
        grad: Tensor,
        low: Tensor | None,
        low_grad: Tensor | None,
    ) -> None:
        """Of the weights and the adapters."""
        groups: list[tuple[tuple[Tensor, ...], Tensor]] = [
            ((weight,), own) for weight, own in zip(self.weights, self._by_layer(grad), strict=True)
        ]
        if not self.float8 and all(backward.wants(w) and w.stride(1) == 1 for w in self.weights):
            groups = [(self.weights, grad)]  # in FP8, copies of all the parts would cost memory
        for weights, own in groups:
            if backward.wants(weights):
                whole = _weight_gradient(own, x, weights[0], for_weight_gradient(self.float8))
                parts = whole.split([w.shape[0] for w in weights]) if weights[1:] else [whole]
                for weight, part in zip(weights, parts, strict=True):
                    backward.add(weight, part)
        if self.low_rank is None or low is None or low_grad is None:
            return
        down, up, *_ = self.low_rank
        if backward.wants(up):
            backward.add(up, _weight_gradient(grad, low, up))
        if backward.wants(down):
            pairs = self.low_rank.dropped(x, low_grad, 1)
            downs = [_weight_gradient(part, own, down) for own, part in pairs]
            backward.add(down, torch.cat(downs) if downs[1:] else downs[0])

    def plain(self, x: Tensor) -> Tensor:
        result = join([linear_in(self.float8, x, weight) for weight in self.weights])
        if self.low_rank is not None:
            parts = self.low_rank.dropped(x, self.low_rank.down.to(self.dtype), 0)
            low = join([linear_in("", own, down) for own, down in parts])
            result = result + linear_in("", low, self.low_rank.up.to(self.dtype))
        return result if self.bias is None else (result + self.bias).to(self.dtype)

    def _by_layer(self, grad: Tensor) -> list[Tensor]:
        return list(grad.split([weight.shape[0] for weight in self.weights], 1))


def _weight_gradient(grad: Tensor, x: Tensor, like: Tensor, float8: str = "") -> Tensor:
    """`grad.T @ x`, in the dtype and the layout of `like`, so that autograd need not copy it."""
    if like.stride(0) == 1 != like.stride(1):
        return product([x.T], [grad], (), like.dtype, float8)[0].T
    return product([grad.T], [x], (), like.dtype, float8)[0]
