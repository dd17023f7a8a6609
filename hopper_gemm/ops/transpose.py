"""`transpose`: the repack kernel on its own."""

import functools
from typing import Any

import torch

from hopper_gemm.gemm.checks import check_tensor
from hopper_gemm.gemm.planning import view_of
from hopper_gemm.ops.dispatch import operator
from hopper_gemm.plan.layout import MAX_SIZE, Matrix, View, broadcast_layout, coalesce, dense
from hopper_gemm.plan.repack import plan_copy
from hopper_gemm.runtime import streams
from hopper_gemm.runtime.call import BoundCopy


def transpose(x: torch.Tensor) -> torch.Tensor:
    """A contiguous copy of `x.mT`, for a matrix or a batch of them, with any strides."""
    check_tensor("x", x)
    if x.dim() < 2:
        raise RuntimeError(f"x is {tuple(x.shape)}. Pass a matrix, or a batch of matrices.")
    if x.is_complex() or x.is_quantized:
        raise NotImplementedError(f"x is {x.dtype}. Pass a real tensor, or use x.mT.contiguous().")
    if x.shape[-1] > MAX_SIZE or x.shape[-2] > MAX_SIZE:
        raise ValueError(f"x has a side past the limit of {MAX_SIZE:,}. Transpose it in parts.")
    result: torch.Tensor = _operator(x)
    return result


def _transpose(x: torch.Tensor) -> torch.Tensor:
    out = _allocate(x)
    if not x.is_cuda:
        return out.copy_(x.mT)
    if x.numel():
        stream = streams.current(x.get_device())
        copy = _bound_copy(view_of(x), x.element_size())
        stream.run(copy, x.data_ptr(), out.data_ptr())
    return out


def _allocate(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty((*x.shape[:-2], x.shape[-1], x.shape[-2]))


@functools.lru_cache(maxsize=1024)
def _bound_copy(view: View, item_bytes: int) -> BoundCopy:
    [layout] = coalesce([broadcast_layout(view, view.shape[:-2]).transposed()])
    target = dense(layout.rows, layout.cols, layout.cols, layout.batches)
    return BoundCopy(plan_copy(Matrix(layout, view.aligned), target, item_bytes))


def _backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
    return grad.mT


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    """The gradient needs nothing."""


_operator = operator("transpose", _transpose, _allocate, _save, _backward, tensors=1)
