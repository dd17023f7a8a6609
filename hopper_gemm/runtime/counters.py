"""Stream-K's arrival counters.

A kernel finds its counters at zero and leaves them so, which saves a memset before each call. Calls
that may run at the same time must not share them, so every stream has a set, and so has every
stream of every graph. They live outside PyTorch's allocator, whose graph pools take back or refuse
memory that outlasts a capture.
"""

import threading

from hopper_gemm.plan.gemm.spec import MAX_SPLIT_TILES, MAX_TILE_WARPS
from hopper_gemm.runtime import driver

_SET_BYTES = MAX_SPLIT_TILES * MAX_TILE_WARPS * 4
_SLAB_BYTES = 2 << 20  # the driver's smallest allocation

_sets: dict[tuple[int, int, int], int] = {}
_spare: dict[int, list[int]] = {}
_lock = threading.Lock()


def address(device: int, stream: int) -> int:
    """The set for the next launch on `stream`. The device must be current."""
    status, capture, *_ = driver.call("cuStreamGetCaptureInfo", stream)
    owner = (device, stream, int(capture) if status else -1)
    if owner not in _sets:
        with _lock:
            if not _spare.get(device):
                _spare[device] = _new_slab()
            _sets.setdefault(owner, _spare[device].pop())
    return _sets[owner]


def _new_slab() -> list[int]:
    with driver.outside_capture():
        slab = driver.call("cuMemAlloc", _SLAB_BYTES)
        # A stream of its own neither waits for the user's work nor joins their graph.
        stream = driver.call("cuStreamCreate", driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING)
        driver.call("cuMemsetD8Async", slab, 0, _SLAB_BYTES, stream)
        driver.call("cuStreamSynchronize", stream)
        driver.call("cuStreamDestroy", stream)
    return [int(slab) + index * _SET_BYTES for index in range(_SLAB_BYTES // _SET_BYTES)]
