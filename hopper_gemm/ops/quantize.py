"""`quantize`."""

import functools
from typing import Any

import torch

from hopper_gemm.epilogues.quantize import new_scales, quantization, reference
from hopper_gemm.gemm.checks import DTYPE_NAMES, check_values
from hopper_gemm.gemm.planning import view_of
from hopper_gemm.ops.dispatch import custom_op, is_plain
from hopper_gemm.plan.float8.blocks import Quantization, scales_shape
from hopper_gemm.plan.float8.quantize import plan_quantize
from hopper_gemm.plan.layout import MAX_SIZE, Matrix, View, broadcast_layout
from hopper_gemm.runtime import streams
from hopper_gemm.runtime.call import BoundQuantize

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
        return tuple(run_quantize(x.detach(), form, bool(transposed)))
    return tuple(_operator(x.detach(), *form.block, form.dtype, bool(transposed)))


def run_quantize(x: Tensor, form: Quantization, transposed: bool = False) -> list[Tensor]:
    if not x.is_cuda or x.numel() == 0:
        return [y for each in (x, x.T)[: 1 + transposed] for y in reference(each, form)]
    stream = streams.current(x.get_device())
    launch = _bound(view_of(x), DTYPE_NAMES[x.dtype], form, transposed)
    results = _allocate(x, form, transposed)
    stream.run(launch, x.data_ptr(), results)
    return results


def _allocate(x: Tensor, form: Quantization, transposed: bool) -> list[Tensor]:
    results = []
    for shape in (x.shape, x.shape[::-1])[: 1 + transposed]:
        results.append(x.new_empty(shape, dtype=getattr(torch, form.dtype)))
        results.append(new_scales(x, scales_shape(shape, form.block)))
    return results


@functools.lru_cache(maxsize=1024)
def _bound(view: View, dtype: str, form: Quantization, transposed: bool) -> BoundQuantize:
    matrix = Matrix(broadcast_layout(view, ()), view.aligned)
    return BoundQuantize(*plan_quantize(matrix, dtype, form.dtype, form.block, transposed))


@custom_op("quantize")
def _operator(x: Tensor, rows: int, cols: int, dtype: str, transposed: bool) -> list[Tensor]:
    return run_quantize(x, Quantization((rows, cols), dtype), transposed)


@_operator.register_fake
def _fake(x: Tensor, rows: int, cols: int, dtype: str, transposed: Any) -> list[Tensor]:
    return _allocate(x, Quantization((rows, cols), dtype), transposed)
