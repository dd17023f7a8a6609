"""Stream-K's arrival counters.

A kernel finds its counters at zero and leaves them so, which saves a memset before each call. Calls
that may run at the same time must not share them, so every stream borrows a set, and so does every
stream of every graph. They live outside PyTorch's allocator, whose graph pools take back or refuse
memory that outlasts a capture.
"""

import threading
from collections.abc import Callable
from typing import Any

from hopper_gemm.plan.gemm.spec import MAX_SPLIT_TILES, MAX_TILE_WARPS
from hopper_gemm.runtime import driver

_SET_BYTES = MAX_SPLIT_TILES * MAX_TILE_WARPS * 4
_SLAB_BYTES = 2 << 20  # the driver's smallest allocation


class CounterPool:
    """The sets of counters in one context's memory."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._spare: list[int] = []
        self._lent: dict[int, Callable[[], bool]] = {}
        self._lock = threading.Lock()

    def lend(self, gives_up: Callable[[], bool]) -> int:
        """A set's address. When sets run short, it is taken back if `gives_up()` is true."""
        with self._lock:
            if not self._spare:
                with driver.within(self._context):
                    self._spare = self._take_back() or _new_slab()
            address = self._spare.pop()
            self._lent[address] = gives_up
            return address

    def _take_back(self) -> list[int]:
        addresses = [address for address, gives_up in self._lent.items() if gives_up()]
        for address in addresses:
            del self._lent[address]
        return addresses


def _new_slab() -> list[int]:
    slab = driver.call("cuMemAlloc", _SLAB_BYTES)
    # A stream of its own neither waits for the user's work nor joins their graph.
    stream = driver.call("cuStreamCreate", driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING)
    driver.call("cuMemsetD8Async", slab, 0, _SLAB_BYTES, stream)
    driver.call("cuStreamSynchronize", stream)
    driver.call("cuStreamDestroy", stream)
    return [int(slab) + index * _SET_BYTES for index in range(_SLAB_BYTES // _SET_BYTES)]
