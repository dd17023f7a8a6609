"""A product with any epilogue, as an operator.

Its backward pass is general rather than fast: it computes the product again, and lets autograd
differentiate the pieces' references. `linear` and the MLPs have passes of their own.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hopper_gemm.epilogues.recipe import Recipe, join, recipe_of
from hopper_gemm.gemm import engine
from hopper_gemm.gemm.reference import through_epilogue
from hopper_gemm.gemm.request import Operand, Options, Request
from hopper_gemm.gemm.results import check
from hopper_gemm.ops.matmul.plain import gradient_like, mm, parse_config, refuse_float8_gradients
from hopper_gemm.ops.pytorch.dispatch import custom_op, refuse_second_derivatives
from hopper_gemm.torch_private import DispatchKey, SetKeyExcluded


@custom_op("fused")
def fused(
    a: torch.Tensor,
    b: torch.Tensor,
    up: torch.Tensor | None,
    tensors: list[torch.Tensor],
    scales: list[torch.Tensor],
    out_dtype: torch.dtype | None,
    key: str,
    scalars: list[float],
    config: str,
    fast_accum: bool,
) -> list[torch.Tensor]:
    """`scales` is empty, or has those of `a`, of `b` and of any `up`."""
    arguments = a, b, up, tensors, scales, out_dtype, key, scalars, config, fast_accum
    return engine.run(_request(*arguments))


@fused.register_fake
def _fake(a: torch.Tensor, *others: Any) -> list[torch.Tensor]:
    return [result.new(a) for result in check(_request(a, *others))]


def _request(
    a: torch.Tensor,
    b: torch.Tensor,
    up: torch.Tensor | None,
    tensors: list[torch.Tensor],
    scales: list[torch.Tensor],
    out_dtype: torch.dtype | None,
    key: str,
    scalars: list[float],
    config: str,
    fast_accum: bool,
) -> Request:
    of_a, of_b, of_up = [*scales, None, None, None][:3]
    weight = Operand(b, of_b, None if up is None else Operand(up, of_up))
    options = Options(recipe_of(key), out_dtype, parse_config(config), fast_accum=fast_accum)
    return Request(Operand(a, of_a), weight, options, None, tensors, scalars)


# An operator, so that no cached backward graph holds on to an epilogue that has since been edited.
@custom_op("epilogue_gradient")
def epilogue_gradients(
    sums: torch.Tensor,
    tensors: list[torch.Tensor],
    grads: list[torch.Tensor],
    key: str,
    scalars: list[float],
    offs: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    """The gradients of `sums` and of each tensor. `offs` is that of a grouped product."""
    leaves = [x.detach().requires_grad_() for x in (sums, *tensors)]
    with _autograd_inside_an_operator():
        outputs = through_epilogue(leaves[0], recipe_of(key), leaves[1:], scalars, offs)
        used = [
            (x, grad.float()) for x, grad in zip(outputs, grads, strict=True) if x.requires_grad
        ]
        found = torch.autograd.grad(
            [x for x, _ in used], leaves, [grad for _, grad in used], materialize_grads=True
        )
    return [x.clone(memory_format=torch.contiguous_format) for x in found]


@epilogue_gradients.register_fake
def _(sums: torch.Tensor, tensors: list[torch.Tensor], *_: Any) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for x in (sums, *tensors)]


@contextlib.contextmanager
def _autograd_inside_an_operator() -> Iterator[None]:
    key = DispatchKey.AutogradFunctionality
    with SetKeyExcluded(key, False), torch.enable_grad():
        yield


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    a, b, up, tensors, _, _, ctx.key, ctx.scalars, *_ = inputs
    ctx.save_for_backward(a, b, up, *tensors)


def check_differentiable(recipe: Recipe, dtype: torch.dtype) -> None:
    """Called at the start of the backward pass of a product of operands in `dtype`."""
    refuse_float8_gradients(dtype)
    if recipe.quantization:
        raise NotImplementedError("Quantize has no gradient. To train in FP8, use nn.Float8Linear.")
    for piece in recipe.pieces:
        if not piece.differentiable:
            raise NotImplementedError(
                f"the epilogue {piece.__name__} declares no backward, so it has no gradient. Set "
                "`differentiable = True` in its class, or call it under torch.no_grad()."
            )
    refuse_second_derivatives("a product with an epilogue")


def _backward(ctx: Any, grads: list[torch.Tensor]) -> tuple[Any, ...]:
    a, b, up, *tensors = ctx.saved_tensors
    check_differentiable(recipe_of(ctx.key), a.dtype)
    weights = [b] if up is None else [b, up]
    sums = join([mm(a, weight, torch.float32, "", "") for weight in weights])
    grad_sums, *grad_tensors = epilogue_gradients(sums, tensors, grads, ctx.key, ctx.scalars)
    grad_sums = grad_sums.to(a.dtype)
    a_wanted, *weights_wanted = ctx.needs_input_grad[:3]
    grad_a = None
    if a_wanted:
        grad_a = gradient_like(grad_sums, join(weights).mT, a.shape[:-2], False).reshape(a.shape)
    grad_weights: list[torch.Tensor | None] = [None, None]
    for index, part in enumerate(grad_sums.tensor_split(len(weights), -1)):
        if weights_wanted[index]:
            grad_weight = gradient_like(a.mT, part, b.shape[:-2], weights[index].stride(-2) == 1)
            grad_weights[index] = grad_weight.reshape(b.shape)
    # PyTorch takes an empty list for a list of tensors, and wants one back.
    return (
        grad_a,
        *grad_weights,
        grad_tensors,
        [],
        None,
        None,
        None if ctx.scalars else [],
        None,
        None,
    )


fused.register_autograd(_backward, setup_context=_save)
