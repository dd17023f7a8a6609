"""CUDA contexts. A green context has only some of the card's SMs, so it needs plans of its own."""

import functools
import threading
from typing import Any

from hopper_gemm.runtime import driver, gpu
from hopper_gemm.runtime.counters import CounterPool


class Context:
    """A context, and what it offers. Its `id`, unlike its handle, is never reused."""

    def __init__(self, device: int, handle: Any, is_green: bool) -> None:
        self.device, self.id = device, _id_of(handle)
        self.is_primary = self.id == _id_of(_primary(device))
        with driver.within(handle):
            self.card = gpu.describe_card(device)
        # A green context shares the primary one's memory and events, which outlast it.
        self._home = _primary(device) if is_green else handle
        self.counters = _pools.setdefault(_id_of(self._home), CounterPool(self._home))

    def new_event(self) -> Any:
        with driver.within(self._home):
            return driver.call("cuEventCreate", driver.api().CUevent_flags.CU_EVENT_DISABLE_TIMING)


_contexts: dict[int, Context] = {}
_pools: dict[int, CounterPool] = {}
_lock = threading.Lock()


def of_stream(device: int, stream: int) -> Context:
    """The context that a stream's kernels run in, which need not be the current one."""
    gpu.check_supported(device)
    if not int(driver.call("cuCtxGetCurrent")):  # PyTorch has not needed one in this thread yet
        driver.call("cuCtxSetCurrent", _primary(device))
    handle = driver.call("cuStreamGetCtx", stream)
    key = _id_of(handle)
    with _lock:
        if key not in _contexts:
            with driver.within(handle):  # asked of the null stream, which no graph is captured on
                is_green = bool(int(driver.call("cuStreamGetGreenCtx", 0)))
            _contexts[key] = Context(device, handle, is_green)
        return _contexts[key]


def _id_of(handle: Any) -> int:
    return int(driver.call("cuCtxGetId", handle))


@functools.cache
def _primary(device: int) -> Any:
    return driver.call("cuDevicePrimaryCtxRetain", device)
