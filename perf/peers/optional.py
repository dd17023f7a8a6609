"""A peer may be missing, or may fail. Neither ends a run."""

import importlib
import sys
from typing import Any

import torch

from hopper_gemm.bench.meter import Contender

_PACKAGES = {"quack": "quack-kernels", "liger_kernel": "liger-kernel", "triton": "triton"}


class MissingPeerError(Exception):
    """Says what is missing, and how to get it."""


def require(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = _PACKAGES[name.partition(".")[0]]
        raise MissingPeerError(f"{error}. Run: pip install {package}") from error


def module(name: str) -> Any:
    """None, and a line that says so, where it is missing."""
    try:
        return require(name)
    except MissingPeerError as error:
        print(f"{name} is skipped: {error}", file=sys.stderr)
        return None


def refusing(contender: Contender) -> Contender:
    """The meter reports a ValueError, and goes on."""

    def run(*tensors: torch.Tensor) -> Any:
        try:
            return contender(*tensors)
        except Exception as error:
            raise ValueError(f"refused: {error}") from error

    return run
