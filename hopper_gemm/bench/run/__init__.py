"""`hopper-gemm run`: a Python program under `accelerate`, with no edit to it.

The command replaces itself with `python script.py`, so arguments, tracebacks, signals and the exit
status are Python's own. A `sitecustomize` on `PYTHONPATH` does the rest, there and in every Python
that the program starts: a spawned worker, or a rank of `torchrun`.
"""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from hopper_gemm.runtime import files

_STARTUP = Path(__file__).with_name("startup")
_PACKAGE_PARENT = Path(__file__).parents[3]


def become_python(arguments: Sequence[str], record: Path | None) -> NoReturn:
    """Runs `python *arguments` in this process's place."""
    if record is not None:
        files.check_distinct([record], map(Path, arguments))
        files.check_writable(record)
    settings = {
        "pid": os.getpid(),
        "prefix": sys.prefix,
        "package_parent": str(_PACKAGE_PARENT),
        "folder": tempfile.mkdtemp(prefix="hopper-gemm-run-"),  # for each process's counts
        "record": record and str(record.absolute()),  # the program may change its directory
    }
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HOPPER_GEMM_RUN": json.dumps(settings)}
    os.execve(sys.executable, [sys.executable, *arguments], environment)
