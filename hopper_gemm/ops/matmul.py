"""`matmul`, its operator for `torch.compile`, and its gradients."""

import functools
from typing import Any

import torch

from hopper_gemm.ops.checks import check_out, check_product, check_tensor
from hopper_gemm.ops.dispatch import is_plain, is_plain_call
from hopper_gemm.ops.product import deliver, product
from hopper_gemm.plan.config import Config


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    alpha: float = 1.0,
    config: Config | None = None,
) -> torch.Tensor:
    """`torch.matmul` for bf16, fp16 and fp32 tensors, accumulated in fp32.

    Args:
        a, b: vectors, matrices or batches of them, with any strides. Batches broadcast.
        out: where to write the result. It may have any strides, and may overlap `a` or `b`.
        out_dtype: the result's dtype, by default that of `a`.
        alpha: scales the product, before it is rounded.
        config: how to run the GEMM. By default the planner chooses.
    """
    if not isinstance(alpha, float | int):
        raise TypeError(f"alpha is a {type(alpha).__name__}. Pass a Python number.")
    if (
        is_plain_call()
        and is_plain(a)
        and is_plain(b)
        and (out is None or is_plain(out))
        and (config is None or type(config) is Config)
        and (out_dtype is None or type(out_dtype) is torch.dtype)
    ):
        if out is None and torch._C._is_any_autocast_enabled():
            a, b = _autocast(a), _autocast(b)
        return product(a, b, out, out_dtype, float(alpha), config)

    if out is None:
        check_tensor("a", a)
        check_tensor("b", b)
        a, b = _autocast(a), _autocast(b)
    shape, dtype = check_product(a, b, out_dtype, config)
    if out is not None:
        check_out(out, shape, dtype, a.device)
        if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or out.requires_grad):
            raise RuntimeError(
                "out= cannot be differentiated, but an argument requires grad. Drop out, or call "
                "under torch.no_grad()."
            )
    result: torch.Tensor = _operator(a, b, dtype, alpha, "" if config is None else str(config))
    return result if out is None else deliver(result, out)


def _autocast(tensor: torch.Tensor) -> torch.Tensor:
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and device != "meta"
    if eligible and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


_parse_config = functools.lru_cache(Config.parse)


@torch.library.custom_op("hopper_gemm::matmul", mutates_args=())
def _operator(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, alpha: float, config: str
) -> torch.Tensor:
    # A schema cannot carry a Python object, so the config travels as text.
    return product(a, b, None, out_dtype, alpha, _parse_config(config) if config else None)


@_operator.register_fake
def _fake(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, alpha: float, config: str
) -> torch.Tensor:
    shape, dtype = check_product(a, b, out_dtype)
    return a.new_empty(shape, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, b, _, ctx.alpha, _ = inputs
    ctx.shapes, ctx.dtype = (a.shape, b.shape), a.dtype
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    a, b = ctx.saved_tensors
    a_shape, b_shape = ctx.shapes
    grad = grad.to(ctx.dtype)
    if len(b_shape) == 1:
        grad, b = grad.unsqueeze(-1), b if b is None else b.unsqueeze(-1)
    if len(a_shape) == 1:
        grad, a = grad.unsqueeze(-2), a if a is None else a.unsqueeze(0)
    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = _summed_product(grad, b.mT, a_shape[:-2], ctx.alpha).reshape(a_shape)
    if ctx.needs_input_grad[1]:
        grad_b = _summed_product(a.mT, grad, b_shape[:-2], ctx.alpha).reshape(b_shape)
    return grad_a, grad_b, None, None, None


def _summed_product(
    left: torch.Tensor, right: torch.Tensor, batch: tuple[int, ...], alpha: float
) -> torch.Tensor:
    """`left @ right`, summed over the batch axes that `batch` lacks, by making them part of K."""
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
    result: torch.Tensor = _operator(left, right, left.dtype, alpha, "")
    return result


_operator.register_autograd(_backward, setup_context=_save)
