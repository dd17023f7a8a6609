"""Compiled kernels, kept on disk.

An entry is an object file followed by its own SHA-256. It appears by an atomic rename, so processes
need no locks, and one that fails its checksum is compiled again.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from hopper_gemm.runtime import compiler, files
from hopper_gemm.runtime.compiler import Kernel

_PACKAGE = Path(__file__).parent.parent
_CALLERS = ("bench", "gemm", "nn", "ops")  # the layers above this one, which no kernel may import
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("HOPPER_GEMM_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "hopper-gemm"


def entry_path(kernel: Kernel) -> Path:
    key = "\n".join([repr(kernel), compiler.toolchain(), _sources()])
    return folder() / f"{kernel.name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.o"


@functools.cache
def launcher(kernel: Kernel) -> Callable[..., None]:
    """The function that launches `kernel`: from memory, from disk, or newly compiled."""
    path = entry_path(kernel)
    if function := _load(path):
        return function
    compiled: Callable[..., None] = compiler.build(kernel)
    # A read-only or full folder costs the next process a compilation, and nothing more.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            exported = Path(scratch) / path.name
            compiler.export(compiled, exported)
            code = exported.read_bytes()
        files.write(path, code + hashlib.sha256(code).digest())
    return _load(path) or compiled


def is_whole(path: Path) -> bool:
    try:
        entry = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(entry[:-_DIGEST_BYTES]).digest() == entry[-_DIGEST_BYTES:]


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
