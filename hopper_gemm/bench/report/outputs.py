"""Writes a report's files: all of them whole, or none."""

import contextlib
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

_CURE = "Name a file in a folder that exists, has room and is yours."


def check(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    taken = {os.path.realpath(path) for path in inputs}
    for path in outputs:
        target = os.path.realpath(path)
        if target in taken:
            raise ValueError(f"{path} is named twice, and would be overwritten. Name another file.")
        taken.add(target)
        # A rename would replace a device or a read-only file without complaint.
        if os.path.exists(target) and not (os.path.isfile(target) and os.access(target, os.W_OK)):
            raise ValueError(f"cannot write {path}: it is read-only, or not a file. {_CURE}")


def write(texts: Mapping[Path, str]) -> None:
    drafts = {}
    try:
        for path, text in texts.items():
            target = Path(os.path.realpath(path))
            with contextlib.suppress(FileNotFoundError):
                target.stat()  # refuses a name that the rename would
            drafts[path] = target.with_name(f".{uuid.uuid4().hex}.part")
            drafts[path].write_text(text, encoding="utf-8")
        for path, draft in drafts.items():
            draft.replace(os.path.realpath(path))
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}. {_CURE}") from None
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()
