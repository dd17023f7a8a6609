"""Autocast, and its cache: within one region, a weight is cast once however often it is used."""

import threading
import weakref
from typing import Any

import torch

from hopper_gemm.runtime import rehearsal
from hopper_gemm.torch_private import (
    DisableTorchDispatch,
    DisableTorchFunction,
    has_func_transforms,
    is_any_autocast_enabled,
    is_jit_tracing,
    is_view,
    version_of,
)

Tensor = torch.Tensor


class _Casts(dict[tuple[int, torch.dtype, bool], tuple[Tensor, int, Tensor]]):
    """Each weight, its version and its cast. A plain dict takes no weak reference."""


_thread = threading.local()


def autocast(tensor: Any) -> Any:
    """What autocast would make of an argument of `torch.matmul`."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    dtype = dtype_under_autocast(tensor)
    return tensor if dtype is tensor.dtype else _cached_cast(tensor, dtype)


def dtype_under_autocast(tensor: Tensor) -> torch.dtype:
    """That of `autocast(tensor)`, without the cast."""
    if not is_any_autocast_enabled():
        return tensor.dtype
    if (device := tensor.device.type) not in ("cpu", "cuda"):
        if not rehearsal.covers(tensor):
            return tensor.dtype
        device = "cpu"  # meta tensors have no autocast of their own
    eligible = tensor.is_floating_point() and tensor.element_size() in (2, 4)
    if eligible and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def _cached_cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, remembered for the tensors whose casts PyTorch remembers."""
    if (
        torch.compiler.is_compiling()
        or not (tensor.requires_grad and tensor.is_leaf and tensor.dtype == torch.float32)
        or is_view(tensor)
        or not torch.is_autocast_cache_enabled()
        or torch.is_inference_mode_enabled()
        or has_func_transforms()
        or is_jit_tracing()
    ):
        return tensor.to(dtype)
    casts, key = _current_casts(), (id(tensor), dtype, torch.is_grad_enabled())
    if key not in casts or casts[key][1] != version_of(tensor):
        casts[key] = tensor, version_of(tensor), tensor.to(dtype)
    return casts[key][2]


def _current_casts() -> _Casts:
    """Our cache, which lives exactly as long as the entries in PyTorch's.

    Python can neither read that one nor hear of its clearing. So ours hangs on an empty leaf, which
    only its cast in PyTorch's cache keeps alive.
    """
    casts: _Casts | None = _thread.casts() if hasattr(_thread, "casts") else None
    if casts is None:
        casts = _Casts()
        _thread.casts = weakref.ref(casts)
        # No mode may see this, and no checkpoint may count what it saves.
        with (
            DisableTorchFunction(),
            DisableTorchDispatch(),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),
            torch.enable_grad(),
            torch.autocast("cpu", torch.bfloat16),
        ):
            leaf = torch.empty(0, 0, dtype=torch.float32, device="cpu", requires_grad=True)
            vars(leaf)["casts"] = casts
            torch.linalg.vecdot(leaf, leaf)  # any operator that autocast narrows
    return casts
