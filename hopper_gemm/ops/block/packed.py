"""`Projection` on packed weights.

Their kernel takes no stack and no further terms. So layers are one launch where their tensors lie
side by side in memory, and LoRA's term comes as a residual. Backward dequantises the weights again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hopper_gemm.epilogues.add import Bias, Residual
from hopper_gemm.epilogues.base import Epilogue, Gated
from hopper_gemm.epilogues.recipe import join
from hopper_gemm.gemm.packed import Packed
from hopper_gemm.ops.block.parts import Layer
from hopper_gemm.ops.block.product import product
from hopper_gemm.ops.block.projection import Projection
from hopper_gemm.ops.packed import product as packed
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.ops.pytorch.dispatch import custom_op, is_plain
from hopper_gemm.plan.packed.packing import Packing
from hopper_gemm.torch_private import is_any_autocast_enabled


def projection_of(layers: Sequence[Layer], rows: int, float8: str) -> Projection:
    """The layers are all dense, or all packed in one way."""
    if not isinstance(layers[0].weight, Packed):
        return Projection.of(layers, rows, float8)
    weights: list[Any] = [layer.weight for layer in layers]
    dtype = weights[0].dtype
    if is_any_autocast_enabled():
        dtype = autocast(weights[0].codes.new_empty(0, dtype=dtype)).dtype
    blanks = [Layer(weight.blank(dtype), bias, adapter) for weight, bias, adapter in layers]
    _, bias, low_rank, _ = Projection.of(blanks, rows, "")
    return PackedProjection(tuple(x._replace(dtype=dtype) for x in weights), bias, low_rank, "")


class PackedProjection(Projection):
    __slots__ = ()

    def multiply(
        self,
        x: Tensor,
        low: Tensor | None,
        pieces: Sequence[Epilogue],
        out_dtype: torch.dtype | None = None,
    ) -> list[Tensor]:
        """Several weights take `pieces` only if they are a gated pair."""
        added: list[Epilogue] = [] if self.bias is None else [Bias(self.bias)]
        of_adapters = None
        if self.low_rank is not None and low is not None:
            [of_adapters] = product([low], [self.low_rank.up.to(self.dtype).T])
            added.insert(0, Residual(of_adapters))
        if len(self.weights) == 1 or any(isinstance(piece, Gated) for piece in pieces):
            return packed.multiply(x, self.weights, [*added, *pieces], out_dtype)
        assert not pieces and out_dtype is None
        x = packed.in_stored_order(x, self.weights[0])
        tensors = [each for weight in self.weights for each in packed.tensors_of(weight)]
        run: Any = _stacked if is_plain(x, *tensors, of_adapters, self.bias) else _operator
        packing = self.weights[0].packing
        return [run(x, tensors, of_adapters, self.bias, *packing, len(self.weights))]

    def input_gradient(self, *arguments: Any, **keywords: Any) -> list[Tensor]:
        return self._dense().input_gradient(*arguments, **keywords)

    def plain(self, x: Tensor) -> Tensor:
        return self._dense().plain(x)

    def _dense(self) -> Projection:
        weights = tuple(packed.dequantized(weight, self.dtype) for weight in self.weights)
        return Projection(weights, self.bias, self.low_rank, "")


def as_one(layers: list[Layer]) -> list[Layer]:
    """Packed layers as one, where they lie so. A joined call would not see that they do."""
    weights: list[Any] = [layer.weight for layer in layers]
    if any(layer.adapter for layer in layers) or not is_plain(weights[0].codes):
        return layers
    biases = [layer.bias for layer in layers if layer.bias is not None]
    whole = side_by_side(weights) if len(biases) in (0, len(layers)) else None
    return layers if whole is None else [Layer(whole, join(biases) if biases else None)]


def side_by_side(weights: Sequence[Packed]) -> Packed | None:
    """One view of alike weights, if each one's rows follow the last one's in memory."""
    counts = [weight.codes.shape[0] for weight in weights]
    views = []
    for axis, parts in zip((0, 1, 1), zip(*map(packed.tensors_of, weights)), strict=False):  # noqa: B905
        storage, strides = parts[0].untyped_storage(), parts[0].stride()
        offset = parts[0].storage_offset()
        for part, count in zip(parts, counts, strict=True):
            if part.untyped_storage() is not storage:
                return None
            if (part.storage_offset(), part.stride(), part.shape[axis]) != (offset, strides, count):
                return None
            offset += count * strides[axis]
        shape = list(parts[0].shape)
        shape[axis] = sum(counts)
        views.append(parts[0].as_strided(shape, strides))
    codes, scales, *zeros = views
    return Packed(codes, scales, zeros[0] if zeros else None, *weights[0][3:])


def _stacked(
    x: Tensor,
    tensors: list[Tensor],
    residual: Tensor | None,
    bias: Tensor | None,
    format: str,
    group_size: int,
    depth: int,
    count: int,
) -> Tensor:
    """The products with `count` weights, side by side. Only now is it known where they lie."""
    weights = packed.weights_of(tensors, count, Packing(format, group_size, depth))
    whole, begin, results = side_by_side(weights), 0, []
    for weight in weights if whole is None else [whole]:
        columns = slice(begin, begin := begin + weight.shape[0])
        pieces: list[Epilogue] = [] if residual is None else [Residual(residual[:, columns])]
        pieces += [] if bias is None else [Bias(bias[columns])]
        with torch.no_grad():
            results += packed.multiply(x, [weight], pieces)
    return join(results)


_operator = custom_op("packed_projection")(_stacked)


@_operator.register_fake
def _fake(x: Tensor, tensors: list[Tensor], *others: Any) -> Tensor:
    codes = tensors[:: len(tensors) // others[-1]]
    return x.new_empty(x.shape[0], sum(each.shape[0] for each in codes))
