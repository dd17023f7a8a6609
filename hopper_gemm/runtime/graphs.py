"""Learning that a CUDA graph has been destroyed."""

import ctypes
import functools
from typing import Any

from hopper_gemm.runtime import driver

_SEMAPHORE_BYTES = 64  # more than any C library's `sem_t`


class GraphLifetime:
    """Ends once a graph and its executables have been destroyed, and their replays are over.

    The driver reports that by calling a C function on a thread of its own, perhaps as Python exits.
    So the function is the C library's `sem_post`, which needs neither the GIL nor Python's memory.
    """

    def __init__(self, graph: Any) -> None:
        libc, api = _libc(), driver.api()
        self._semaphore = ctypes.c_void_p(libc.malloc(_SEMAPHORE_BYTES))
        libc.sem_init(self._semaphore, 0, 0)
        post = ctypes.cast(libc.sem_post, ctypes.c_void_p).value
        unordered = api.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        token = driver.call("cuUserObjectCreate", self._semaphore.value, post, 1, unordered)
        move = api.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
        driver.call("cuGraphRetainUserObject", graph, token, 1, move)

    def has_ended(self) -> bool:
        """Once this has been true, it must not be asked again."""
        if _libc().sem_trywait(self._semaphore) != 0:
            return False
        _libc().free(self._semaphore)
        return True


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc
