"""Compiling in the background: a thread that feeds a `Pool`, and says how far it has come."""

import atexit
import contextlib
import logging
import os
import platform
import sys
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from hopper_gemm.runtime import cache, locks
from hopper_gemm.runtime.compiler import Kernel
from hopper_gemm.runtime.pool import Pool

_POLL_SECONDS = 0.1

_logger = logging.getLogger("hopper_gemm")
_threads: list[threading.Thread] = []
_is_exiting = False


class Batch(NamedTuple):
    kernels: Iterable[Kernel] = ()
    is_urgent: bool = False  # the program will soon be waiting for them


def start(batches: Iterable[Batch]) -> threading.Thread:
    """Starts a thread that reads `batches` and has them compiled. Exit waits for one batch only."""
    thread = threading.Thread(target=_run, args=(batches,), name="hopper-gemm", daemon=True)
    thread.start()
    _threads[:] = [*filter(threading.Thread.is_alive, _threads), thread]
    return thread


def wait() -> None:
    """Returns once nothing is being compiled or rehearsed, which would slow the host down."""
    for thread in list(_threads):
        thread.join()


def _run(batches: Iterable[Batch]) -> None:
    try:
        with Pool() as pool, contextlib.closing(_Progress(pool)) as progress:
            for batch in batches:
                pool.add(*batch)
                pool.poll()
                progress.update()
                if _is_exiting:
                    return
            pool.close()
            while not _is_exiting and pool.poll():
                progress.update()
                time.sleep(_POLL_SECONDS)
    except Exception:  # each call can still compile what it needs
        _logger.debug("hopper-gemm: compiling in the background has stopped", exc_info=True)


class _Progress:
    """A line on stderr that counts kernels. Of the ranks on a machine, the first to ask shows it.

    In a log, which cannot rewrite a line, there is one at the start and one at the end.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool, self._start = pool, time.monotonic()
        self._counts = (0, 0)
        self._lock: contextlib.ExitStack | None = None
        self._is_terminal = sys.stderr is not None and sys.stderr.isatty()

    def update(self) -> None:
        previous, self._counts = self._counts, (self._pool.done, self._pool.total)
        if self._counts == previous:
            return
        if previous == (0, 0):
            self._start = time.monotonic()
            self._lock = locks.acquire(cache.folder() / f"{platform.node()}-progress.lock")
        if self._is_terminal:
            self._show("compiling kernels in the background: {} of {}".format(*self._counts), "")
        elif previous == (0, 0):
            self._show("compiling kernels in the background", "\n")

    def close(self) -> None:
        with self._lock or contextlib.nullcontext():
            count, seconds = self._pool.done, time.monotonic() - self._start
            kernels = "kernel" if count == 1 else "kernels"
            self._show(f"compiled {count} {kernels} in {seconds:.0f} s", "\n")

    def _show(self, text: str, end: str) -> None:
        if self._lock is None or sys.stderr is None:
            return
        line = f"hopper-gemm: {text}"
        with contextlib.suppress(OSError, ValueError):  # stderr has been closed
            sys.stderr.write((f"\r{line}\x1b[K" if self._is_terminal else line) + end)
            sys.stderr.flush()


@atexit.register
def _stop() -> None:
    """Python would otherwise end the thread inside PyTorch's C++, which aborts the process."""
    global _is_exiting
    _is_exiting = True
    wait()


os.register_at_fork(after_in_child=_threads.clear)
