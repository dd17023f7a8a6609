"""Autocast's cache: within one region, a weight is cast once however often it is used."""

import threading
import weakref

import torch

Tensor = torch.Tensor


class _Casts(dict[tuple[int, torch.dtype, bool], tuple[Tensor, int, Tensor]]):
    """Each weight, its version and its cast. A plain dict takes no weak reference."""


_thread = threading.local()


def cached_cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, remembered for the tensors whose casts PyTorch remembers."""
    if (
        torch.compiler.is_compiling()
        or not (tensor.requires_grad and tensor.is_leaf and tensor.dtype == torch.float32)
        or tensor._is_view()
        or not torch.is_autocast_cache_enabled()
        or torch.is_inference_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        return tensor.to(dtype)
    casts, key = _current_casts(), (id(tensor), dtype, torch.is_grad_enabled())
    if key not in casts or casts[key][1] != tensor._version:
        casts[key] = tensor, tensor._version, tensor.to(dtype)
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
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),
            torch.enable_grad(),
            torch.autocast("cpu", torch.bfloat16),
        ):
            leaf = torch.empty(0, 0, dtype=torch.float32, device="cpu", requires_grad=True)
            vars(leaf)["casts"] = casts
            torch.linalg.vecdot(leaf, leaf)  # any operator that autocast narrows
    return casts
