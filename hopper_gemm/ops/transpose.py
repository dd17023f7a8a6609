"""`transpose`: the repack kernel on its own."""

from typing import Any

import torch

from hopper_gemm.gemm import copies
from hopper_gemm.gemm.checks import check_tensor
from hopper_gemm.ops.pytorch.dispatch import operator
from hopper_gemm.plan.layout import MAX_SIZE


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


def _backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
    return grad.mT


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    """The gradient needs nothing."""


_operator = operator(
    "transpose", copies.transpose, copies.new_transposed, _save, _backward, tensors=1
)
