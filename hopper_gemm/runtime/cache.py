"""Compiled kernels, kept on disk.

An entry is an object file followed by its own SHA-256. It appears by an atomic rename, so readers
need no locks, and one that fails its checksum is compiled again.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import threading
import uuid
from collections.abc import Callable
from pathlib import Path

from hopper_gemm.runtime import compiler, files, locks
from hopper_gemm.runtime.compiler import Kernel

_PACKAGE = Path(__file__).parent.parent
_CALLERS = ("bench", "gemm", "nn", "ops")  # the layers above this one, which no kernel may import
_DIGEST_BYTES = hashlib.sha256().digest_size

# How long to wait for a kernel that another process is compiling. It may have been stopped.
_patience_seconds = 20.0

# Held by a thread while it starts workers on the kernels that the program will need first. A call
# that misses lets it finish: importing the DSL beside it would starve it of the GIL.
head_start = threading.Lock()
_HEAD_START_SECONDS = 2


def folder() -> Path:
    if chosen := os.environ.get("HOPPER_GEMM_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "hopper-gemm"


def entry_path(kernel: Kernel) -> Path:
    return folder() / f"{kernel.name}-{_key(kernel)}.o"


def lock_path(entry: Path) -> Path:
    """The lock of the process that is compiling an entry."""
    return entry.with_suffix(".lock")


@functools.cache
def launcher(kernel: Kernel) -> Callable[..., None]:
    """The function that launches `kernel`: from memory, from disk, or newly compiled."""
    path = entry_path(kernel)
    if function := _load(path):
        return function
    if head_start.acquire(timeout=_HEAD_START_SECONDS):
        head_start.release()
    compiler.dsl()  # now, rather than after a wait for a worker
    if is_writable():
        fill(kernel)
    return _load(path) or compiler.build(kernel, is_callable=True)


def has(kernel: Kernel) -> bool:
    return is_whole(entry_path(kernel))


def fill(kernel: Kernel, waits: bool = True) -> bool:
    """Compiles and stores a kernel. Returns False if another process has done that.

    Without `waits`, it is enough that another has begun.
    """
    global _patience_seconds
    path = entry_path(kernel)
    if is_whole(path):
        return False
    lock = locks.acquire(lock_path(path), _patience_seconds if waits else 0)
    if lock is None:
        if not waits:
            return False
        _patience_seconds = 0  # the compilers beside that one will have been stopped too
    with lock or contextlib.nullcontext():
        if is_whole(path):
            return False
        _store(compiler.build(kernel), path)
        return True


def wait_for(kernel: Kernel) -> None:
    """Returns when no other process is compiling a kernel, or one has taken too long."""
    path = entry_path(kernel)
    if not is_whole(path) and (lock := locks.acquire(lock_path(path), _patience_seconds)):
        lock.close()


def is_writable() -> bool:
    """Whether the folder takes entries, or could be made."""
    nearest = next(x for x in (folder(), *folder().absolute().parents) if os.path.exists(x))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def is_whole(path: Path) -> bool:
    try:
        entry = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(entry[:-_DIGEST_BYTES]).digest() == entry[-_DIGEST_BYTES:]


def write_list(subject: object, kernels: list[Kernel]) -> None:
    """Keeps a list of kernels that was slow to find, under the `repr` of what needs them."""
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        _write_entry(_list_path(subject), pickle.dumps(kernels))


def read_list(subject: object) -> list[Kernel] | None:
    path = _list_path(subject)
    return pickle.loads(path.read_bytes()[:-_DIGEST_BYTES]) if is_whole(path) else None


def traceable_sources() -> list[Path]:
    """Every module of the package, at any depth, but for the layers that only call kernels."""
    walk = os.walk(_PACKAGE, followlinks=True)
    paths = (Path(parent, name) for parent, _, names in walk for name in names)
    return sorted(
        path
        for path in paths
        if path.suffix == ".py"
        and path.is_file()  # an editor's lock is a link to nowhere
        and path.relative_to(_PACKAGE).parts[0] not in _CALLERS
    )


def _store(compiled: object, path: Path) -> None:
    """A read-only or full folder costs a compilation, and nothing more."""
    exported = path.parent / f".hopper-gemm-{uuid.uuid4().hex}.o"
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.check_writable(path)
        try:
            compiler.export(compiled, exported)
            code = exported.read_bytes()
        finally:
            exported.unlink()
        _write_entry(path, code)


def _write_entry(path: Path, data: bytes) -> None:
    files.write(path, data + hashlib.sha256(data).digest())


def _list_path(subject: object) -> Path:
    return folder() / f"kernels-{_key(subject)}.list"


def _key(subject: object) -> str:
    text = "\n".join([repr(subject), compiler.toolchain(), _sources()])
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _load(path: Path) -> Callable[..., None] | None:
    if not is_whole(path):
        return None
    try:
        return compiler.load(path)
    except compiler.dsl().DSLRuntimeError:  # deleted since the check
        return None


@functools.cache
def _sources() -> str:
    digest = hashlib.sha256()
    for path in traceable_sources():
        digest.update(bytes(path.relative_to(_PACKAGE)))
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
