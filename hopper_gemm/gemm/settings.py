"""The process's settings that a plan depends on: ours, and two of PyTorch's."""

from typing import Any, NamedTuple

import torch


class Limits(NamedTuple):
    """What `hopper_gemm.options` sets."""

    max_sms: int | None = None
    batch_invariant: bool = False


class Settings(NamedTuple):
    """The settings at one moment. Another thread may change them while a call is planned."""

    limits: Limits
    is_deterministic: bool
    allows_tf32: bool  # for the dtype in question

    @staticmethod
    def current(dtype: torch.dtype) -> "Settings":
        return Settings(*snapshot(dtype))


_limits = Limits()
_is_deterministic = torch._C._get_deterministic_algorithms


def snapshot(dtype: torch.dtype) -> tuple[Limits, bool, bool]:
    """The fields of `Settings`, for operands of `dtype`. A plain tuple takes less time to make."""
    allows_tf32 = dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _limits, _is_deterministic(), allows_tf32


def limits() -> Limits:
    return _limits


@torch.compiler.disable  # traced, a change and its undoing would cancel before any GEMM saw them
def change_limits(changes: dict[str, Any]) -> None:
    global _limits
    _limits = _limits._replace(**changes)
