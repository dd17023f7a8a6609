"""The checks that both of attention's functions make."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from hopper_gemm.gemm.checks import check_flag, check_tensor, check_values
from hopper_gemm.ops.attention.request import Options
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.plan.attention.mask import MAX_LENGTH, UNBOUNDED
from hopper_gemm.plan.attention.spec import MAX_HEAD_SIZE
from hopper_gemm.torch_private import is_any_autocast_enabled

WindowArgument = int | tuple[int | None, int | None] | None


def operands(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Applies autocast, and checks all but the shapes."""
    if is_any_autocast_enabled():
        query, key, value = autocast(query), autocast(key), autocast(value)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if (tensor.dtype, tensor.device) != (query.dtype, query.device):
            raise RuntimeError(
                f"query is {query.dtype} on {query.device}, and {name} is {tensor.dtype} on "
                f"{tensor.device}. Convert one: {name}.to(query)."
            )
    if query.dtype not in (torch.bfloat16, torch.float16):
        raise NotImplementedError(
            f"query is {query.dtype}. Convert all three to torch.bfloat16 or torch.float16."
        )
    return query, key, value


def check_sizes(query: Tensor, key: Tensor, value: Tensor, length_axis: int) -> None:
    if query.shape[-1] != key.shape[-1] or key.shape[length_axis] != value.shape[length_axis]:
        raise RuntimeError(
            f"{shapes(query, key, value)}. Give query and key one head size, and key and value one "
            "length."
        )
    for name, tensor in (("query", query), ("value", value)):
        if tensor.shape[-1] % 8 or not 0 < tensor.shape[-1] <= MAX_HEAD_SIZE:
            raise NotImplementedError(
                f"{name} has heads of {tensor.shape[-1]}. Use a multiple of 8, up to "
                f"{MAX_HEAD_SIZE}: pad them with zeros, and pass scale."
            )
        if tensor.shape[length_axis] > MAX_LENGTH:
            raise ValueError(f"{name} is longer than {MAX_LENGTH:,}. Pass it in parts.")


def shapes(query: Tensor, key: Tensor, value: Tensor) -> str:
    return f"query is {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"


def sinks_of(sinks: Tensor | None, heads: int, device: torch.device) -> Tensor | None:
    if sinks is None:
        return None
    check_values("sinks", sinks, device)
    if sinks.shape != (heads,):
        raise RuntimeError(
            f"sinks is {tuple(sinks.shape)}. Pass one for each query head: ({heads},)."
        )
    return sinks.float()


def options_of(
    size: int, scale: float | None, softcap: float | None, window: WindowArgument, is_causal: bool
) -> Options:
    """`size` is that of a query's head."""
    check_flag("is_causal", is_causal)
    scale = 1 / math.sqrt(size) if scale is None else _number("scale", scale)
    cap = 0.0 if softcap is None else _number("softcap", softcap)
    if not 0 <= cap < math.inf:
        raise ValueError(f"softcap is {softcap!r}. Pass a positive, finite number, or None.")
    left, right = sides_of("window", window)
    return Options(scale, cap, left, 0 if is_causal else right)


def sides_of(name: str, window: Any) -> tuple[int, int]:
    if window is None:
        return UNBOUNDED, UNBOUNDED
    if _is_integer(window) and window > 0:
        window = window - 1, window - 1
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if not is_pair or not all(x is None or (_is_integer(x) and x >= -1) for x in window):
        raise ValueError(
            f"{name} is {window!r}. Pass a positive number of keys; or how many a query sees to "
            "its left and to its right, with None or -1 for all."
        )
    left, right = (UNBOUNDED if x is None or x == -1 else min(x, UNBOUNDED) for x in window)
    return left, right


def _is_integer(value: object) -> bool:
    return isinstance(value, int | torch.SymInt) and not isinstance(value, bool)


def _number(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real | torch.SymFloat | torch.SymInt):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a number, or None.")
    return float(value)
