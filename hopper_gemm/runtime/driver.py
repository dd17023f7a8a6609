"""Checked calls into the CUDA driver, through cuda-python."""

import contextlib
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any


@functools.cache
def api() -> ModuleType:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise RuntimeError("GPU kernels need cuda-python. Run: pip install cuda-python") from error
    module: ModuleType = driver
    return module


def call(name: str, *arguments: Any) -> Any:
    """Calls a driver function, and returns its result, or a list of them if it has several."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@contextlib.contextmanager
def within(context: Any) -> Iterator[None]:
    """For one-off set-up in a context, such as an allocation, even while a graph is captured."""
    relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = call("cuThreadExchangeStreamCaptureMode", relaxed)
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")
        call("cuThreadExchangeStreamCaptureMode", previous)
