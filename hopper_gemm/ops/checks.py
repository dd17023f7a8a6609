"""Argument checks. Error types are those that PyTorch raises for the same mistake."""

import torch

from hopper_gemm.plan.config import Config
from hopper_gemm.plan.problem import product_shape

DTYPE_NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}
_DTYPE_LIST = "torch.bfloat16, torch.float16 or torch.float32"


def check_tensor(name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}. Pass a torch.Tensor.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise NotImplementedError(f"{name} is sparse or nested. Pass a dense tensor: .to_dense().")
    if tensor.device.type not in ("cuda", "cpu", "meta"):
        raise NotImplementedError(
            f"{name} is on {tensor.device}. Move it to a Hopper GPU, or to the CPU."
        )


def check_product(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None, config: Config | None = None
) -> tuple[tuple[int, ...], torch.dtype]:
    """Returns the shape and dtype of `a @ b`."""
    for name, tensor in (("a", a), ("b", b)):
        check_tensor(name, tensor)
        if tensor.dtype not in DTYPE_NAMES:
            raise NotImplementedError(f"{name} is {tensor.dtype}. Convert it to {_DTYPE_LIST}.")
    if a.dtype != b.dtype:
        raise RuntimeError(f"a is {a.dtype} and b is {b.dtype}. Convert one: b.to(a.dtype).")
    if a.device != b.device:
        raise RuntimeError(f"a is on {a.device} and b is on {b.device}. Move one: b.to(a.device).")
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype is {out_dtype!r}. Use {_DTYPE_LIST}.")
    if out_dtype is not None and out_dtype not in DTYPE_NAMES:
        raise NotImplementedError(f"out_dtype is {out_dtype}. Use {_DTYPE_LIST}.")
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config is a {type(config).__name__}. Pass a hopper_gemm.Config, or None.")
    return product_shape(a.shape, b.shape), out_dtype or a.dtype


def check_out(
    out: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    """As in PyTorch, an `out` without elements may have any shape: it is resized."""
    check_tensor("out", out)
    if out.dtype != dtype:
        raise RuntimeError(
            f"out is {out.dtype}, and the result is {dtype}. Pass out_dtype={out.dtype}, or "
            "another out."
        )
    if out.device != device:
        raise RuntimeError(f"out is on {out.device}, and a is on {device}. Allocate it there.")
    if out.shape != shape and out.numel() > 0:
        raise RuntimeError(f"out is {tuple(out.shape)}. Give it the result's shape, {shape}.")
    if out.numel() and any(n > 1 and s == 0 for n, s in zip(out.shape, out.stride(), strict=True)):
        raise RuntimeError("out is expanded, so its elements share memory. Pass out.clone().")
