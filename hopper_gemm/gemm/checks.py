"""Argument checks. Error types are those that PyTorch raises for the same mistake."""

from typing import Any

import torch

from hopper_gemm.epilogues.quantize import FLOAT8_NAMES
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.gemm.problem import product_shape

DTYPE_NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}
ALL_DTYPE_NAMES = DTYPE_NAMES | FLOAT8_NAMES
_DTYPE_LIST = "torch.bfloat16, torch.float16 or torch.float32"


def check_type(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise _not_a_tensor(name, tensor, "Pass a torch.Tensor.")


def check_flag(name: str, flag: object) -> None:
    if not isinstance(flag, bool):
        raise TypeError(f"{name} is {flag!r}. Pass True or False.")


def _not_a_tensor(name: str, given: object, cure: str) -> TypeError:
    if hasattr(given, "dequantize"):
        cure = "Pass its dequantize(): only the weights of linear and moe may be packed."
    return TypeError(f"{name} is a {type(given).__name__}. {cure}")


def check_types(
    a: object,
    b: object,
    out: object,
    out_dtype: object,
    config: object,
    names: tuple[str, str] = ("a", "b"),
) -> torch.Tensor:
    """The checks that every call makes, before it looks inside an argument. Returns `b`."""
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        check_type(names[0], a)
        raise _not_a_tensor(names[1], b, "Pass a torch.Tensor; only a gated product takes a pair.")
    if out is not None:
        check_type("out", out)
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype is {out_dtype!r}. Use {_DTYPE_LIST}.")
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config is a {type(config).__name__}. Pass a hopper_gemm.Config, or None.")
    return b


def split_pair(name: str, weight: Any) -> tuple[Any, torch.Tensor | None]:
    """A gated product's weight, as the first and, if it is a pair, the second."""
    if not isinstance(weight, tuple | list) or len(weight) != 2:
        return weight, None
    check_type(f"{name}[1]", weight[1])
    return weight[0], weight[1]


def check_tensor(name: str, tensor: torch.Tensor) -> None:
    check_type(name, tensor)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise NotImplementedError(f"{name} is sparse or nested. Pass a dense tensor: .to_dense().")
    if tensor.device.type not in ("cuda", "cpu", "meta"):
        raise NotImplementedError(
            f"{name} is on {tensor.device}. Move it to a Hopper GPU, or to the CPU."
        )


def check_values(name: str, tensor: torch.Tensor, device: torch.device | None = None) -> None:
    check_tensor(name, tensor)
    if tensor.dtype not in DTYPE_NAMES:
        raise NotImplementedError(f"{name} is {tensor.dtype}. Convert it to {_DTYPE_LIST}.")
    if device is not None and tensor.device != device:
        raise RuntimeError(f"{name} is on {tensor.device}. Move it to the operands' {device}.")


def check_like(name: str, tensor: torch.Tensor, first_name: str, first: torch.Tensor) -> None:
    """For two operands. Only the two kinds of FP8 may be mixed."""
    for own_name, own in ((first_name, first), (name, tensor)):
        (check_tensor if own.dtype in FLOAT8_NAMES else check_values)(own_name, own)
    if tensor.dtype != first.dtype and not {tensor.dtype, first.dtype} <= set(FLOAT8_NAMES):
        raise RuntimeError(
            f"{first_name} is {first.dtype} and {name} is {tensor.dtype}. Convert one: "
            f"{name}.to({first_name}.dtype)."
        )
    if tensor.device != first.device:
        raise RuntimeError(
            f"{first_name} is on {first.device} and {name} is on {tensor.device}. Move one: "
            f"{name}.to({first_name}.device)."
        )


def check_broadcast(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(own != 1 and own != size for own, size in pairs):
        raise RuntimeError(f"{name} is {tuple(tensor.shape)}. Make it broadcast to {shape}.")


def check_addend(
    name: str, tensor: torch.Tensor, a: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype
) -> None:
    """For what `addmm` and `linear` add to a product of `a`, whose result has `dtype`."""
    check_values(name, tensor, a.device)
    if tensor.dtype not in (a.dtype, dtype):
        raise RuntimeError(f"{name} is {tensor.dtype}. Convert it to the operands' {a.dtype}.")
    check_broadcast(name, tensor, shape)


def check_product(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None, config: Config | None = None
) -> tuple[tuple[int, ...], torch.dtype]:
    """Returns the shape and dtype of `a @ b`."""
    dtype = check_dtypes(a, b, out_dtype, config)
    return product_shape(a.shape, b.shape), dtype


def check_dtypes(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None, config: Config | None = None
) -> torch.dtype:
    """All of `check_product` but the shapes."""
    check_types(a, b, None, out_dtype, config)
    check_like("b", b, "a", a)
    if out_dtype is not None and out_dtype not in ALL_DTYPE_NAMES:
        raise NotImplementedError(f"out_dtype is {out_dtype}. Use FP8, {_DTYPE_LIST}.")
    default = torch.bfloat16 if a.dtype in FLOAT8_NAMES else a.dtype
    return out_dtype or default


def is_expanded(tensor: torch.Tensor) -> bool:
    return any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True))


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
    if out.numel() and is_expanded(out):
        raise RuntimeError("out is expanded, so its elements share memory. Pass out.clone().")
