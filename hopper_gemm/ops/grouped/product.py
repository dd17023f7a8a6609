"""A product with groups of rows or along K, as two operators: plain, and with an epilogue.

`b` says which it is: for groups of rows, it has a matrix for each.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hopper_gemm.epilogues.add import Bias
from hopper_gemm.epilogues.base import key_of
from hopper_gemm.epilogues.quantize import FLOAT8_NAMES
from hopper_gemm.epilogues.recipe import recipe_of
from hopper_gemm.gemm import engine
from hopper_gemm.gemm.request import Operand, Options, Request
from hopper_gemm.gemm.results import check
from hopper_gemm.ops.matmul.fused import check_differentiable, epilogue_gradients
from hopper_gemm.ops.matmul.plain import parse_config, refuse_float8_gradients, summable
from hopper_gemm.ops.pytorch.dispatch import custom_op, operator, wanted


def request_of(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    inputs: Sequence[Tensor] = (),
    scales: Sequence[Tensor] = (),
    out_dtype: torch.dtype | None = None,
    key: str = "",
    scalars: Sequence[float] = (),
    config: str = "",
    fast_accum: bool = False,
) -> Request:
    """`scales` is empty, or has those of `a` and `b`."""
    if b.dim() == 2 and a.dtype in FLOAT8_NAMES and b.dtype in FLOAT8_NAMES:
        # FP8 is multiplied K-major only, and groups along K cannot be. bf16 holds it exactly.
        a, b = a.bfloat16(), b.bfloat16()
    of_a, of_b = scales or (None, None)
    options = Options(recipe_of(key), out_dtype, parse_config(config), fast_accum=fast_accum)
    return Request(Operand(a, of_a), Operand(b, of_b), options, None, inputs, scalars, offs=offs)


def column_sums(x: Tensor, offs: Tensor) -> Tensor:
    """The sum of each group's rows, in fp32: (groups, 1, columns)."""
    return plain(x.new_ones(x.shape[0], 1).T, x, offs, None, torch.float32, "")


def _operand_gradients(
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    b_is_column_major: bool,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """Each comes in its tensor's usual layout, so that autograd need not copy it into that."""

    def product(left: Tensor, right: Tensor) -> Tensor:
        return plain(left, right, offs, None, None, "")

    grad_a = grad_b = None
    if needed[0]:
        grad_a = product(grad, b.mT) if grad.dim() == 2 else product(b, grad.mT).T
    if needed[1] and grad.dim() == 2 and b_is_column_major:
        grad_b = product(grad.T, a).mT
    elif needed[1]:
        grad_b = product(a.T, grad)
    return [grad_a, grad_b]


def _is_column_major(x: Tensor) -> bool:
    return x.stride(-2) == 1 != x.stride(-1)


def _plain_request(
    a: Tensor, b: Tensor, offs: Tensor, bias: Tensor | None, out_dtype: Any, config: str
) -> Request:
    inputs, key = ([], "") if bias is None else ([bias], key_of(Bias))
    return request_of(a, b, offs, inputs, (), out_dtype, key, (), config)


def _plain_forward(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    config: str,
) -> Tensor:
    """`bias` is the same for all the rows of a group."""
    return engine.run(_plain_request(a, b, offs, bias, out_dtype, config))[0]


def _plain_fake(a: Tensor, *others: Any) -> Tensor:
    return check(_plain_request(a, *others))[0].new(a)


def _plain_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, offs, bias, *_ = inputs
    ctx.product = a.dtype, _is_column_major(b), bias is not None and bias.shape
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None, offs)


def _plain_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, offs), (dtype, b_is_column_major, bias_shape) = ctx.saved_tensors, ctx.product
    refuse_float8_gradients(dtype)
    needed, grad_bias = wanted(ctx), None
    if needed[3]:
        grad = summable(grad)
        grad_bias = (grad if grad.dim() == 3 else column_sums(grad, offs)).sum_to_size(bias_shape)
    grads = _operand_gradients(grad.to(dtype), a, b, offs, b_is_column_major, needed)
    return *grads, None, grad_bias, None, None


plain: Callable[..., Tensor] = operator(
    "grouped_mm", _plain_forward, _plain_fake, _plain_save, _plain_backward, tensors=4
)


@custom_op("grouped_fused")
def fused(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    inputs: list[Tensor],
    scales: list[Tensor],
    out_dtype: torch.dtype | None,
    key: str,
    scalars: list[float],
    config: str,
    fast_accum: bool,
) -> list[Tensor]:
    """Like the dense one, its backward pass computes the product again."""
    arguments = a, b, offs, inputs, scales, out_dtype, key, scalars, config, fast_accum
    return engine.run(request_of(*arguments))


@fused.register_fake
def _fused_fake(a: Tensor, *others: Any) -> list[Tensor]:
    return [result.new(a) for result in check(request_of(a, *others))]


def _fused_save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    a, b, offs, tensors, _, _, ctx.key, ctx.scalars, *_ = inputs
    ctx.save_for_backward(a, b, offs, *tensors)


def _fused_backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    a, b, offs, *inputs = ctx.saved_tensors
    check_differentiable(recipe_of(ctx.key), a.dtype)
    sums = plain(a, b, offs, None, torch.float32, "")
    grad_sums, *grad_inputs = epilogue_gradients(sums, inputs, grads, ctx.key, ctx.scalars, offs)
    needed = ctx.needs_input_grad
    operands = _operand_gradients(grad_sums.to(a.dtype), a, b, offs, _is_column_major(b), needed)
    # PyTorch takes an empty list for a list of tensors, and wants one back.
    return *operands, None, grad_inputs, [], None, None, None if ctx.scalars else [], None, None


fused.register_autograd(_fused_backward, setup_context=_fused_save)
