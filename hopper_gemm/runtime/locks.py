"""Lock files, by which the processes that share a cache divide the work and the cores.

They only save work: two processes that compile the same kernel do no harm. So where a folder takes
no locks, every process gets every lock. The system frees those of a process that dies.
"""

import contextlib
from pathlib import Path

from filelock import FileLock, Timeout

_POLL_SECONDS = 0.02


def acquire(path: Path, seconds: float = 0) -> contextlib.ExitStack | None:
    """The lock, to be released by a `with` block; or None, if another holds it for that long."""
    held, lock = contextlib.ExitStack(), FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(seconds, poll_interval=_POLL_SECONDS)
    except Timeout:
        return None
    except (OSError, NotImplementedError):
        return held
    held.callback(_release, lock, path)
    return held


def _release(lock: FileLock, path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
    lock.release()
