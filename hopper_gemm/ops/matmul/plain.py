"""The plain product as an operator, and the gradients of a product."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hopper_gemm.epilogues.quantize import FLOAT8_NAMES
from hopper_gemm.gemm import engine
from hopper_gemm.gemm.checks import check_product
from hopper_gemm.gemm.request import Operand, Options, Request
from hopper_gemm.ops.pytorch.dispatch import operator, wanted
from hopper_gemm.plan.config import Config


@functools.lru_cache
def parse_config(text: str) -> Config | None:
    """A schema cannot carry a Python object, so a config travels as text."""
    return Config.parse(text) if text else None


def gradient_like(
    left: torch.Tensor,
    right: torch.Tensor,
    batch: Sequence[int],
    is_column_major: bool,
    float8: str = "",
) -> torch.Tensor:
    """`left @ right`, summed over the batch axes that `batch` lacks, by making them part of K.

    It comes in its tensor's own layout, so that autograd need not copy it into that.
    """
    full = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    batch = (1,) * (len(full) - len(batch)) + tuple(batch)
    summed = [axis for axis, size in enumerate(full) if batch[axis] != size]
    if summed:
        inner = list(range(len(full) - len(summed), len(full)))
        left, right = (
            x.expand(*full, -1, -1).movedim(summed, inner).flatten(inner[0], -2)
            for x in (left.mT, right)
        )
        left = left.mT
    if is_column_major:
        return mm(right.mT, left.mT, None, "", float8).mT
    return mm(left, right, None, "", float8)


def refuse_float8_gradients(dtype: torch.dtype) -> None:
    if dtype in FLOAT8_NAMES:
        raise NotImplementedError(
            "a product of FP8 tensors has no gradient. To train in FP8, use nn.Float8Linear."
        )


def summable(grad: torch.Tensor) -> torch.Tensor:
    """A result's gradient, to be summed for a bias. PyTorch has no sum in FP8."""
    return grad.float() if grad.itemsize == 1 else grad


def save_operands(ctx: Any, a: torch.Tensor, b: torch.Tensor) -> None:
    ctx.operands = [(x.shape, x.dim() > 1 and x.stride(-2) == 1 != x.stride(-1)) for x in (a, b)]
    ctx.dtype = a.dtype
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)


def operand_gradients(
    ctx: Any, grad: torch.Tensor, needed: Sequence[bool]
) -> tuple[torch.Tensor | None, ...]:
    """Of the operands that `save_operands` saw, from the gradient of their product."""
    a, b = ctx.saved_tensors
    (a_shape, a_by_columns), (b_shape, b_by_columns) = ctx.operands
    refuse_float8_gradients(ctx.dtype)
    grad = grad.to(ctx.dtype)
    if len(b_shape) == 1:
        grad, b = grad.unsqueeze(-1), b if b is None else b.unsqueeze(-1)
    if len(a_shape) == 1:
        grad, a = grad.unsqueeze(-2), a if a is None else a.unsqueeze(0)
    grad_a = grad_b = None
    if needed[0]:
        grad_a = gradient_like(grad, b.mT, a_shape[:-2], a_by_columns).reshape(a_shape)
    if needed[1]:
        grad_b = gradient_like(a.mT, grad, b_shape[:-2], b_by_columns).reshape(b_shape)
    return grad_a, grad_b


def _forward(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None, config: str, float8: str
) -> torch.Tensor:
    return engine.run(Request(Operand(a), Operand(b), _options(out_dtype, config, float8)))[0]


@functools.lru_cache
def _options(out_dtype: torch.dtype | None, config: str, float8: str) -> Options:
    return Options(out_dtype=out_dtype, config=parse_config(config), float8=float8)


def _fake(a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None, *_: str) -> torch.Tensor:
    shape, dtype = check_product(a, b, out_dtype)
    return a.new_empty(shape, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    save_operands(ctx, *inputs[:2])


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return *operand_gradients(ctx, grad, wanted(ctx)), None, None, None


mm: Callable[..., torch.Tensor] = operator("matmul", _forward, _fake, _save, _backward, tensors=2)
