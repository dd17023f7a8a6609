"""Writes our files. Whatever stops a write, the file is the old one or the new one, whole.

A draft beside the file takes its place by a rename. A symbolic link is followed, and the file's
mode stays. A pipe or a device has nothing to lose, and is written directly.
"""

import contextlib
import errno
import os
import stat
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path


class WriteError(OSError):
    """A file cannot be written. The message names it, the reason and the cure."""


def write(path: Path, data: bytes) -> None:
    write_all({path: data})


def write_all(contents: Mapping[Path, bytes]) -> None:
    """No file is replaced until there is a whole draft of each."""
    drafts: dict[Path, Path] = {}
    try:
        for path, data in contents.items():
            check_writable(path)
            if not is_stream(path):
                drafts[path] = target_of(path).with_name(f".hopper-gemm-{uuid.uuid4().hex}.part")
                with _named_errors(path):
                    _write_draft(drafts[path], data, _status(path))
        for path, data in contents.items():
            with _named_errors(path):
                if path in drafts:
                    drafts[path].replace(target_of(path))
                else:
                    _write_stream(path, data)
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def check_writable(path: Path) -> None:
    """Raises what `write` would, as far as that can be known ahead."""
    with _named_errors(path):
        old = _status(path)
        if old and stat.S_ISDIR(old.st_mode):
            raise OSError(errno.EISDIR, "it is a folder")
        if old and _standard_descriptor(old):
            return
        if old and not os.access(path, os.W_OK):  # a rename would replace it without complaint
            raise OSError(errno.EACCES, "it is read-only")
        if not is_stream(path) and not os.access(target_of(path).parent, os.W_OK):
            raise OSError(errno.EACCES, "its folder is missing or read-only")


def check_distinct(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuses an output that is also an input, or another output."""
    taken = set(map(target_of, inputs))
    for path in outputs:
        if target_of(path) in taken:
            raise ValueError(f"{path} is named twice, and would be overwritten. Name another file.")
        taken.add(target_of(path))


def is_stream(path: Path) -> bool:
    """Whether writes to it add up, as on a pipe, a device or this process's own output."""
    old = _status(path)
    return old is not None and (not stat.S_ISREG(old.st_mode) or bool(_standard_descriptor(old)))


def target_of(path: Path) -> Path:
    """Where its symbolic links lead, whether or not a file is there yet."""
    return Path(os.path.realpath(path))


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _standard_descriptor(status: os.stat_result) -> int | None:
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                return descriptor
    return None


def _write_draft(draft: Path, data: bytes, old: os.stat_result | None) -> None:
    with draft.open("xb") as file:
        if old:
            for owner in ((-1, old.st_gid), (old.st_uid, -1)):
                with contextlib.suppress(OSError):  # only root may give a file away
                    os.chown(draft, *owner)
            draft.chmod(stat.S_IMODE(old.st_mode))
        file.write(data)
        file.flush()
        os.fsync(file.fileno())  # or a crash could keep the rename and lose the data


def _write_stream(path: Path, data: bytes) -> None:
    # Opening /dev/stdout again would empty the file that it is redirected to.
    descriptor = _standard_descriptor(path.stat())
    if descriptor and sys.stdout:
        sys.stdout.flush()
    with open(descriptor or path, "wb", closefd=descriptor is None) as stream:
        stream.write(data)


@contextlib.contextmanager
def _named_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise WriteError(
            f"cannot write {path}: {error.strerror}. "
            "Name a file in a folder that exists, has room and is yours."
        ) from error
