"""A peer may be missing, or may fail. Neither ends a run."""

import importlib
import sys
from typing import Any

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
