"""`Pool`: processes that compile kernels into the cache, in parallel.

They are plain subprocesses. `multiprocessing` would import the user's script again, and the DSL
does not survive a fork.
"""

import contextlib
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from hopper_gemm.runtime import cache, locks, worker
from hopper_gemm.runtime.compiler import Kernel

_MAX_WORKERS = 16  # a container may see far more cores than its quota and its memory allow

# A bare package in the place of ours, whose `__init__` imports torch. The DSL and TVM FFI would
# import torch and JAX too, if they could, and that takes longer than a kernel.
_START = """
import os, sys, types
os.closerange(3, 1 << 16)
parent, folder, *sys.path[:] = sys.argv[1:]
package = types.ModuleType("hopper_gemm")
package.__path__ = [folder]
sys.modules.update(hopper_gemm=package, torch=None, jax=None)
from hopper_gemm.runtime import worker
worker.main(int(parent))
"""
# Unless it is told the architecture, the DSL starts the driver to ask. That can take seconds, and
# processes do it one after another.
_ENVIRONMENT = {"CUTE_DSL_ARCH": "sm_90a", "CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}


class Pool:
    """A queue of kernels, and its workers. One thread uses it, in a `with` block that ends them.

    Each worker takes a lock on a core, so the pools of all the ranks on a machine have no more
    workers than one would. One core is left to the program.
    """

    def __init__(self) -> None:
        self.total = 0  # of the kernels that were missing when they were added
        self._seen: set[Kernel] = set()
        self._pending: list[Path] = []
        self._workers: list[subprocess.Popen[bytes]] = []
        self._other_cores = sorted(os.sched_getaffinity(0))[1:][:_MAX_WORKERS]  # not ours yet
        self._held = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._queue = self._held.enter_context(tempfile.TemporaryFile())
        return self

    def __exit__(self, *exception: object) -> None:
        with self._held:
            for process in self._workers:
                process.kill()
            for process in self._workers:
                process.wait()
            for path in map(cache.lock_path, self._pending):  # a killed worker leaves its file
                if path.exists() and (lock := locks.acquire(path)):
                    lock.close()

    @property
    def done(self) -> int:
        """How many of `total` were in the cache at the last `poll`, whoever compiled them."""
        return self.total - len(self._pending)

    def add(self, kernels: Iterable[Kernel], is_urgent: bool = True) -> None:
        """Queues those that are missing. From the first that is not urgent, workers give way."""
        for kernel in kernels:
            if kernel not in self._seen:
                self._seen.add(kernel)
                if not cache.is_whole(path := cache.entry_path(kernel)):
                    self._queue.write(worker.queue_line(kernel, is_urgent))
                    self._pending.append(path)
                    self.total += 1
        self._queue.flush()

    def close(self) -> None:
        """Ends the queue. Each worker exits when it gets there."""
        self._queue.write(worker.END_OF_QUEUE)
        self._queue.flush()

    def poll(self) -> bool:
        """Starts workers on any cores that are free. Returns whether more kernels may yet come."""
        self._pending = [path for path in self._pending if not cache.is_whole(path)]
        for core in list(self._other_cores):
            if len(self._workers) >= len(self._pending):
                break
            if lock := locks.acquire(cache.folder() / f"{platform.node()}-core{core}.lock"):
                self._held.enter_context(lock)
                self._other_cores.remove(core)
                self._workers.append(self._start_worker())
        if not self._workers:
            return bool(self._pending and self._other_cores)
        return bool(self._pending) and any(process.poll() is None for process in self._workers)

    def _start_worker(self) -> "subprocess.Popen[bytes]":
        package = Path(__file__).parent.parent
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *map(str, [os.getpid(), package, *sys.path])],
            stdin=self._queue,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT,
            # Otherwise Popen waits on a pipe, which another thread's fork would hold open.
            close_fds=False,
        )
