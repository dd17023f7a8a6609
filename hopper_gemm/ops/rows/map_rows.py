"""The row kernel as an operator, with no gradient of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hopper_gemm.epilogues.base import Chain, Epilogue, flatten
from hopper_gemm.epilogues.recipe import recipe_of
from hopper_gemm.gemm import rows
from hopper_gemm.gemm.rows import RowsRequest
from hopper_gemm.ops.pytorch.dispatch import custom_op, is_plain


def map_rows(
    x: Tensor, pieces: Sequence[Epilogue], dtype: torch.dtype, out: Tensor | None = None
) -> list[Tensor]:
    """The pieces applied to `x`, in `out` if that is given; then their further outputs."""
    key, inputs, scalars = flatten(Chain(tuple(pieces)))
    if is_plain(x, *inputs, out):
        return rows.run(RowsRequest(x, recipe_of(key), inputs, scalars, dtype, out))
    results: list[Tensor] = _operator(x, inputs, key, scalars, dtype)
    if out is not None:
        results[0] = out.copy_(results[0])
    return results


@custom_op("map_rows")
def _operator(
    x: Tensor, inputs: list[Tensor], key: str, scalars: list[float], dtype: torch.dtype
) -> list[Tensor]:
    return rows.run(RowsRequest(x, recipe_of(key), inputs, scalars, dtype))


@_operator.register_fake
def _fake(
    x: Tensor, inputs: list[Tensor], key: str, scalars: list[float], dtype: torch.dtype
) -> list[Tensor]:
    request = RowsRequest(x, recipe_of(key), inputs, scalars, dtype)
    return [result.new(x) for result in rows.check(request)]
