"""`quantize`."""

from typing import Any

import torch

from hopper_gemm.epilogues.quantize import quantization
from hopper_gemm.gemm import copies
from hopper_gemm.gemm.checks import check_values
from hopper_gemm.ops.pytorch.dispatch import custom_op, is_plain
from hopper_gemm.plan.float8.blocks import Quantization
from hopper_gemm.plan.layout import MAX_SIZE

Tensor = torch.Tensor


def quantize(
    x: Tensor,
    *,
    block: tuple[int | None, int | None] | None = (1, 128),
    dtype: torch.dtype = torch.float8_e4m3fn,
    transposed: bool = False,
) -> tuple[Tensor, ...]:
    """FP8 `data`, and an fp32 `scale` for each block, such that `x` is about `data * scale`.

    A scale takes its block's absmax to the largest FP8 value. The results have no gradient.

    Args:
        x: a bf16, fp16 or fp32 matrix with any strides. Edge blocks may be ragged.
        block: (1, 128), (128, 1), (128, 128) or (256, 256); (1, None) for each row, (None, 1) for
            each column, or None for the whole tensor.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        transposed: also returns the `data` and `scale` of `x.T`, in blocks of the same shape and
            from the same read. A backward pass needs them.
    """
    check_values("x", x)
    if x.dim() != 2:
        raise RuntimeError(f"x is {tuple(x.shape)}. Pass a matrix, such as x.flatten(0, -2).")
    if x.shape[0] > MAX_SIZE or x.shape[1] > MAX_SIZE:
        raise ValueError(f"x has a side past the limit of {MAX_SIZE:,}. Quantise it in parts.")
    form = quantization(block, dtype, x.shape)
    if is_plain(x):
        return tuple(copies.quantize(x.detach(), form, bool(transposed)))
    return tuple(_operator(x.detach(), *form.block, form.dtype, bool(transposed)))


@custom_op("quantize")
def _operator(x: Tensor, rows: int, cols: int, dtype: str, transposed: bool) -> list[Tensor]:
    return copies.quantize(x, Quantization((rows, cols), dtype), transposed)


@_operator.register_fake
def _fake(x: Tensor, rows: int, cols: int, dtype: str, transposed: Any) -> list[Tensor]:
    return copies.new_quantized(x, Quantization((rows, cols), dtype), transposed)
