"""`rms_norm`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hopper_gemm.epilogues.norm import RmsNorm, RmsNormGrad, RmsNormGrads
from hopper_gemm.gemm.checks import check_values
from hopper_gemm.ops.pytorch.dispatch import gradients_of, needs_pytorchs_backward, operator, wanted
from hopper_gemm.ops.rows.map_rows import map_rows
from hopper_gemm.torch_private import autocast_widens_rms_norm


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """`F.rms_norm`, in one pass forward and one backward. It computes in fp32, and rounds once.

    Args:
        input: bf16, fp16 or fp32, with any strides. The result has its dtype, and is contiguous.
        normalized_shape: its last sizes, over which the mean square is taken.
        weight: of that shape, in any of those dtypes.
        eps: added to the mean square. By default it is fp32's epsilon.
    """
    check_values("input", input)
    if not isinstance(normalized_shape, Sequence):
        raise TypeError(f"normalized_shape is {normalized_shape!r}. Pass a list of sizes.")
    shape = tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"normalized_shape is {shape}, and input is {tuple(input.shape)}. Pass one or more of "
            "its last sizes."
        )
    if weight is not None:
        check_values("weight", weight, input.device)
        if weight.shape != shape:
            raise RuntimeError(f"weight is {tuple(weight.shape)}. Give it the shape {shape}.")
        weight = weight.flatten()
    device = input.device.type
    widens = device in autocast_widens_rms_norm and torch.is_autocast_enabled(device)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    dtype = torch.float32 if widens else input.dtype
    result = normalize(input.flatten(-len(shape)), weight, eps, 0.0, dtype)
    return result if len(shape) == 1 else result.view(input.shape)


def normalize(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, dtype: torch.dtype
) -> Tensor:
    """`x * rsqrt(mean(x * x) + eps) * (offset + weight)` over the last axis, rounded to `dtype`."""
    if weight is None:
        weight, offset = x.new_ones(()), 0.0
    return _operator(x, weight, float(eps), float(offset), dtype)


def plain_norm(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    """`normalize`, in PyTorch."""
    wide = x.float()
    factor = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (wide * factor * (offset + weight.float())).to(dtype)


def _forward(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    return map_rows(x, [RmsNorm(weight, eps, offset)], dtype)[0]


def _fake(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, *ctx.settings = inputs
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), (eps, offset, _), needed = ctx.saved_tensors, ctx.settings, wanted(ctx)[:2]
    if needs_pytorchs_backward(grad):
        grads = gradients_of(
            lambda *own: [plain_norm(*own, *ctx.settings)], [x, weight], needed, [grad]
        )
        return *grads, None, None, None
    piece = RmsNormGrads if needed[1] else RmsNormGrad
    grad_x, *grad_weight = map_rows(grad, [piece(x, weight, eps, offset)], x.dtype)
    return grad_x, grad_weight[0] if needed[1] else None, None, None, None


_operator = operator("rms_norm", _forward, _fake, _save, _backward, tensors=2)
