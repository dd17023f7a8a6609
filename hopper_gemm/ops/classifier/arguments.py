"""Checks of the arguments that the losses share."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from hopper_gemm.gemm.checks import check_tensor
from hopper_gemm.ops.classifier.objective import Settings

Tensor = torch.Tensor

MAX_VOCAB = 2**24  # an epilogue counts its columns in fp32


def checked_settings(
    reduction: Any, ignore_index: Any, label_smoothing: Any, z_loss: Any = 0.0
) -> Settings:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction is {reduction!r}. Use 'none', 'mean' or 'sum'.")
    ignore_index = as_integer("ignore_index", ignore_index)
    _check_number("label_smoothing", label_smoothing)
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing is {label_smoothing}. Use a number from 0 to 1.")
    _check_number("z_loss", z_loss)
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss is {z_loss}. Use 0, or a small positive number such as 1e-4.")
    return Settings(reduction, ignore_index, float(label_smoothing), float(z_loss))


def check_shaping(softcap: Any, temperature: Any, workspace_bytes: Any) -> None:
    if softcap is not None:
        _check_positive("softcap", softcap)
    _check_positive("temperature", temperature)
    if workspace_bytes is not None:
        _check_positive("workspace_bytes", as_integer("workspace_bytes", workspace_bytes))


def as_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt | np.integer):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass an integer.")
    return int(value) if isinstance(value, np.integer) else cast(int, value)


def _check_number(name: str, value: Any) -> None:
    if not isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a Python number.")


def _check_positive(name: str, value: Any) -> None:
    _check_number(name, value)
    if not 0 < value < math.inf:
        raise ValueError(f"{name} is {value}. Use a finite number above 0.")


def check_vocab(name: str, classes: int) -> None:
    if not 0 < classes <= MAX_VOCAB:
        raise RuntimeError(f"{name} has {classes} classes. Give it from 1 to {MAX_VOCAB:,}.")


def flat_target(target: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
    check_tensor("target", target)
    if target.is_floating_point():
        raise NotImplementedError(
            f"target is {target.dtype}. Pass class indices, as torch.int64. For class "
            "probabilities, use PyTorch's loss."
        )
    if target.dtype not in (torch.int64, torch.int32, torch.uint8):
        raise RuntimeError(f"target is {target.dtype}. Convert it: target.long().")
    _check_place("target", target, shape, device, ValueError)
    return target.reshape(-1).long().contiguous()


def flat_weights(
    name: str, weights: Tensor | None, shape: Sequence[int], device: torch.device
) -> Tensor | None:
    """In fp32. As in PyTorch, they have no gradient."""
    if weights is None:
        return None
    check_tensor(name, weights)
    if weights.is_complex():
        raise RuntimeError(f"{name} is {weights.dtype}. Pass real numbers.")
    if weights.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{name} requires grad, and gets none here. Pass {name}.detach().")
    _check_place(name, weights, shape, device, RuntimeError)
    return weights.reshape(-1).float().contiguous()


def _check_place(
    name: str, tensor: Tensor, shape: Sequence[int], device: torch.device, error: type[Exception]
) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise error(f"{name} is {tuple(tensor.shape)}. Give it the shape {tuple(shape)}.")
    if tensor.device != device:
        raise RuntimeError(f"{name} is on {tensor.device}. Move it to {device}.")
