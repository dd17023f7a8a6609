"""`linear` on packed weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hopper_gemm.epilogues.add import Bias
from hopper_gemm.epilogues.base import Chain, Epilogue
from hopper_gemm.gemm.checks import check_addend, check_type, check_types, check_values
from hopper_gemm.gemm.packed import Packed, can_share_a_launch
from hopper_gemm.ops.matmul.matmul import matmul
from hopper_gemm.ops.packed import product
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.torch_private import is_any_autocast_enabled


def packed_linear(
    x: Tensor,
    weights: Sequence[Packed],
    bias: Tensor | None = None,
    pieces: Sequence[Epilogue] = (),
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`linear`, with one weight or a gated pair. `pieces` follow the bias."""
    check_types(x, x, None, out_dtype, None, ("x", "weight"))
    if is_any_autocast_enabled():
        x, bias = autocast(x), autocast(bias)
    _check(x, weights, bias, out_dtype)
    if x.dim() == 1:
        of_row = packed_linear(x.unsqueeze(0), weights, bias, pieces, out_dtype)
        return tuple(y.squeeze(0) for y in of_row) if isinstance(of_row, tuple) else of_row[0]
    pieces = pieces if bias is None else [Bias(bias), *pieces]
    if not can_share_a_launch(weights[0], weights[-1]):
        gate, up = (product.dequantized(weight, x.dtype).T for weight in weights)
        return matmul(x, (gate, up), out_dtype=out_dtype, epilogue=Chain(tuple(pieces)))
    results = product.multiply(x, weights, pieces, out_dtype)
    return results[0] if len(results) == 1 else tuple(results)


def _check(
    x: Tensor, weights: Sequence[Packed], bias: Tensor | None, out_dtype: torch.dtype | None
) -> None:
    check_values("x", x)
    for weight in weights:
        if x.dim() == 0 or weight.codes.dim() != 2 or x.shape[-1] != weight.packing.depth:
            raise RuntimeError(
                f"x is {tuple(x.shape)} and weight is {tuple(weight.shape)}. Pass x as (..., in) "
                "and weight as (out, in)."
            )
        if weight.codes.device != x.device:
            raise RuntimeError(
                f"x is on {x.device} and weight is on {weight.codes.device}. Move one: "
                "weight.to(x.device)."
            )
    if weights[0].shape != weights[-1].shape:
        raise RuntimeError(
            f"weight is a pair of {tuple(weights[0].shape)} and {tuple(weights[-1].shape)}. Give "
            "both one shape."
        )
    if bias is not None:
        check_type("bias", bias)
        shape = (*x.shape[:-1], weights[0].shape[0] * len(weights))
        check_addend("bias", bias, x, shape, out_dtype or x.dtype)
