"""Saving a layer's inputs before its GEMM runs, as PyTorch's own operators do.

A checkpoint stops recomputing at the last tensor that is saved, which spares it a last layer's
GEMM. But a `Function` saves only once its forward has returned. So under saved-tensor hooks a layer
is two nodes: the first saves and differentiates, and the second computes.
"""

from collections.abc import Callable
from typing import Any

import torch

from hopper_gemm.ops.pytorch.pipelining import kept_alive
from hopper_gemm.torch_private import saved_tensor_hooks

Tensor = torch.Tensor
Describe = Callable[..., tuple[tuple[int, ...], torch.dtype]]  # a result's shape and dtype


def has_saved_tensor_hooks() -> bool:
    return saved_tensor_hooks(True) is not None


def saving_first(
    describe: Describe,
    save: Callable[..., None],
    backward: Callable[..., Any],
) -> Callable[[tuple[Any, ...], Callable[[], Tensor]], Tensor]:
    """The function that makes an operator's two nodes, from its arguments and its computation."""

    def save_only(ctx: Any, *arguments: Any) -> Tensor:
        shape, dtype = describe(*arguments)
        strides, device = [0] * len(shape), arguments[0].device
        placeholder = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        save(ctx, arguments, placeholder)
        return placeholder

    methods = {"forward": staticmethod(save_only), "backward": staticmethod(backward)}
    saver: Any = type("hopper_gemm_layer", (torch.autograd.Function,), methods)

    def save_and_compute(arguments: tuple[Any, ...], compute: Callable[[], Tensor]) -> Tensor:
        result: Tensor = _Compute.apply(kept_alive(saver.apply(*arguments)), compute)
        return result

    return save_and_compute


class _Compute(torch.autograd.Function):
    """Gives the values that a placeholder stands for, and hands their gradient back to it."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
