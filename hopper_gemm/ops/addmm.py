"""`addmm`."""

from typing import Any

import torch

from hopper_gemm.epilogues.add import Residual
from hopper_gemm.epilogues.base import key_of
from hopper_gemm.epilogues.recipe import recipe_of
from hopper_gemm.epilogues.scale import Scale
from hopper_gemm.gemm import engine
from hopper_gemm.gemm.checks import check_addend, check_product, check_type, check_types
from hopper_gemm.gemm.request import Operand, Options, Request
from hopper_gemm.ops.matmul.matmul import matmul
from hopper_gemm.ops.matmul.plain import operand_gradients, save_operands, summable
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.ops.pytorch.dispatch import is_plain, operator, wanted
from hopper_gemm.plan.program import ADD
from hopper_gemm.torch_private import is_any_autocast_enabled

_RESIDUAL, _SCALE = recipe_of(key_of(Residual)), recipe_of(key_of(Scale))


def addmm(
    input: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`torch.addmm`: `beta * input + alpha * (a @ b)`, in fp32 and rounded once.

    `input` broadcasts, and has the dtype of `a` or of the result. It may be `out` itself, which
    accumulates in place. With `beta=0` it is not read.
    """
    check_type("input", input)
    check_types(a, b, out, out_dtype, None)
    for name, scalar in (("beta", beta), ("alpha", alpha)):
        if not isinstance(scalar, int | float):
            raise TypeError(f"{name} is a {type(scalar).__name__}. Pass a Python number.")
    if out is not None:
        _check(input, a, b, out_dtype)
        epilogue = Residual(input, alpha, beta) if beta != 0 else Scale(alpha)
        matmul(*_operands(a, b, alpha), out=out, out_dtype=out_dtype, epilogue=epilogue)
        return out
    if is_any_autocast_enabled():
        input, a, b = autocast(input), autocast(a), autocast(b)
    return add_product(input, a, b, out_dtype, float(beta), float(alpha), "")


def accumulate(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor, float8: str) -> None:
    """`total += a @ b` in fp32, for arguments that are known to fit and need no gradient."""
    if is_plain(total, a, b):
        options = Options(out_dtype=total.dtype, float8=float8, delivery=ADD)
        engine.run(Request(Operand(a), Operand(b), options, total))
    else:
        total.copy_(add_product(total, a, b, total.dtype, 1.0, 1.0, float8))


def _check(
    input: torch.Tensor, a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None
) -> tuple[tuple[int, ...], torch.dtype]:
    for name, tensor in (("a", a), ("b", b)):
        if tensor.dim() != 2:
            raise RuntimeError(f"{name} is {tuple(tensor.shape)}. Pass a matrix, or use linear.")
    shape, dtype = check_product(a, b, out_dtype)
    check_addend("input", input, a, shape, dtype)
    return shape, dtype


def _operands(a: torch.Tensor, b: torch.Tensor, alpha: float) -> tuple[torch.Tensor, torch.Tensor]:
    """As in BLAS, `alpha=0` does not read them."""
    return (a, b) if alpha != 0 else (a[:, :0], b[:0])


def _forward(
    input: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    out_dtype: torch.dtype | None,
    beta: float,
    alpha: float,
    float8: str,
) -> torch.Tensor:
    _check(input, a, b, out_dtype)
    recipe, inputs, scalars = (_RESIDUAL, [input], [alpha, beta]) if beta else (_SCALE, [], [alpha])
    a, b = _operands(a, b, alpha)
    options = Options(recipe, out_dtype, float8=float8)
    return engine.run(Request(Operand(a), Operand(b), options, None, inputs, scalars))[0]


def _fake(
    input: torch.Tensor, a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None, *_: Any
) -> torch.Tensor:
    shape, dtype = _check(input, a, b, out_dtype)
    return a.new_empty(shape, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    input, a, b, _, ctx.beta, ctx.alpha, _ = inputs
    ctx.input_shape = input.shape
    save_operands(ctx, a, b)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    def times(x: torch.Tensor | None, factor: float) -> torch.Tensor | None:
        return x if x is None or factor == 1 else x * factor

    input_wanted, *operands_wanted = wanted(ctx)
    grad_input = summable(grad).sum_to_size(ctx.input_shape) if input_wanted else None
    grad_a, grad_b = (times(x, ctx.alpha) for x in operand_gradients(ctx, grad, operands_wanted))
    return times(grad_input, ctx.beta), grad_a, grad_b, None, None, None, None


add_product = operator("addmm", _forward, _fake, _save, _backward, tensors=3)
