"""The grouped GEMMs of a layer of experts, on plain tensors."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hopper_gemm.epilogues.base import Chain, Epilogue
from hopper_gemm.epilogues.scale import ColumnScale
from hopper_gemm.gemm import copies, engine, unpacking
from hopper_gemm.gemm.packed import Packed
from hopper_gemm.gemm.request import Operand, Request
from hopper_gemm.plan.float8.blocks import WHOLE, Quantization

_BY_ROW = Quantization((1, WHOLE), "float8_e4m3fn")


class Rows(NamedTuple):
    """A matrix with a row for each pair: `data`, or its rows that `tokens` picks."""

    data: Tensor
    tokens: Tensor | None = None

    def times(
        self,
        weights: Tensor | Packed,
        offs: Tensor,
        pieces: Sequence[Epilogue] = (),
        float8: bool = False,
        outs: Sequence[Tensor] = (),
        fills: bool = True,
    ) -> list[Tensor]:
        """The pieces applied to each row times its expert's (in, out) matrix; then their outputs.

        Packed weights are (out, in). The first outputs go to `outs`, whose rows past the last
        expert's stay as they are. Without `fills`, those of the others may too.
        """
        data, dtype = self.data, self.data.dtype
        if float8 and isinstance(weights, Tensor):
            data, of_rows = copies.quantize(data, _BY_ROW)
            weights, of_cols = _quantized(weights)
            of_rows = of_rows if self.tokens is None else of_rows[self.tokens]
            pieces = [ColumnScale(of_rows), ColumnScale(of_cols), *pieces]
        a, out = Operand(data, index=self.tokens), outs[0] if outs else None
        if isinstance(weights, Packed):
            b, packing = unpacking.operand_of([weights]), weights.packing
        else:
            b, packing = Operand(weights), None
        request = Request.with_epilogue(
            a,
            b,
            Chain(tuple(pieces)),
            out,
            out_dtype=dtype,
            packing=packing,
            trusts_offsets=not fills,
        )
        request.outs, request.offs = outs[1:], offs
        return engine.run(request)


def outer_products(left: Rows, right: Rows, offs: Tensor) -> Tensor:
    """`left.T @ right` over each expert's rows."""
    a, b = Operand(left.data.T, index=left.tokens), Operand(right.data, index=right.tokens)
    return engine.run(Request(a, b, offs=offs))[0]


def weight_gradient(grad: Rows, x: Rows, offs: Tensor, weights: Tensor) -> Tensor:
    """The gradient of (experts, out, in) weights, laid out as they are."""
    if is_transposed(weights):
        return outer_products(x, grad, offs).mT
    return outer_products(grad, x, offs)


def is_transposed(weights: Tensor) -> bool:
    return weights.stride(1) == 1 != weights.stride(2)


def _quantized(weights: Tensor) -> tuple[Tensor, Tensor]:
    """(experts, in, out) weights in FP8, K-major, and their columns' scales."""
    experts, depth, width = weights.shape
    if is_transposed(weights):
        data, scales = copies.quantize(weights.mT.flatten(0, 1), _BY_ROW)
        return data.view(experts, width, depth).mT, scales.view(experts, 1, width)
    # Here all experts are one matrix only along K, so they share each column's scale.
    data, scales = copies.quantize(weights.flatten(0, 1).T, _BY_ROW)
    return data.view(width, experts, depth).permute(1, 2, 0), scales.T
