"""The process's settings that a plan depends on: ours, and two of PyTorch's."""

from typing import Any, NamedTuple

import torch

from hopper_gemm.torch_private import is_deterministic


class Limits(NamedTuple):
    """What `hopper_gemm.options` sets."""

    max_sms: int | None = None
    batch_invariant: bool = False


class Settings(NamedTuple):
    """The settings at one moment. Another thread may change them while a call is planned."""

    limits: Limits
    is_deterministic: bool
    allows_tf32: bool

    @staticmethod
    def current() -> "Settings":
        return Settings(*snapshot())


_limits = Limits()


def snapshot(dtype: torch.dtype = torch.float32) -> tuple[Limits, bool, bool]:
    """The fields of `Settings`, quickly: TF32 is asked about only where `dtype` is fp32."""
    allows_tf32 = dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _limits, is_deterministic(), allows_tf32


def limits() -> Limits:
    return _limits


@torch.compiler.disable  # traced, a change and its undoing would cancel before any GEMM saw them
def change_limits(changes: dict[str, Any]) -> None:
    global _limits
    _limits = _limits._replace(**changes)
