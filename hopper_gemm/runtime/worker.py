"""A background compiler's process. `pool.py` starts it, without the package's `__init__` or torch.

Its standard input is the queue: a file that the parent adds a line to for each kernel, and ends
with an empty line. Every worker reads all of it, and compiles what no other process has taken. So
the work goes on while the parent is busy.
"""

import contextlib
import ctypes
import os
import pickle
import signal
import time
from collections.abc import Iterator

from hopper_gemm.runtime import cache
from hopper_gemm.runtime.compiler import Kernel

END_OF_QUEUE = b"\n"

_PR_SET_PDEATHSIG = 1
_NICENESS = 10  # of a worker that has passed the urgent kernels
_POLL_SECONDS = 0.02
_READ_BYTES = 1 << 16


def queue_line(kernel: Kernel, is_urgent: bool) -> bytes:
    return pickle.dumps((kernel, is_urgent)).hex().encode() + b"\n"


def main(parent: int) -> None:
    # Linux kills us when the thread that started us ends, however it ends.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # it has ended already
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent may catch Ctrl-C and carry on
    urgent: list[Kernel] = []
    for line in _lines():
        # A call that needs this kernel will compile it again, and meet the error itself.
        with contextlib.suppress(Exception):
            kernel, is_urgent = pickle.loads(bytes.fromhex(line.decode()))
            if is_urgent:
                urgent.append(kernel)
            else:
                # Niceness is not enough: cores may share their units, or a container's quota.
                while urgent:
                    cache.wait_for(urgent.pop())
                os.nice(max(0, _NICENESS - os.nice(0)))
            if cache.fill(kernel, waits=False) and not cache.has(kernel):
                return  # the disk is full


def _lines() -> Iterator[bytes]:
    offset, rest = 0, b""
    while True:
        added = os.pread(0, _READ_BYTES, offset)  # the file's own offset is the parent's
        offset += len(added)
        *lines, rest = (rest + added).split(b"\n")
        for line in lines:
            if not line:
                return
            yield line
        if not added:
            time.sleep(_POLL_SECONDS)
