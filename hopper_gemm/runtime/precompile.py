"""Compiling ahead of time, and reading what the compiler made."""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hopper_gemm.runtime import cache, compiler
from hopper_gemm.runtime.compiler import Kernel
from hopper_gemm.runtime.pool import Pool


class Resources(NamedTuple):
    registers: int  # of each thread at launch, before the producer gives some to the consumers
    spilled_bytes: int


def fill_cache(kernels: Iterable[Kernel]) -> int:
    """Compiles those that are not on disk yet, in parallel, and returns how many they were."""
    missing = [k for k in dict.fromkeys(kernels) if not cache.has(k)]
    with Pool() as pool:
        # This process works too, from the other end. So it meets any error itself, and finishes
        # whatever becomes of the workers.
        pool.add(missing[:-1] if cache.is_writable() else [])
        pool.close()
        for waits in (False, True):
            for kernel in reversed(missing):
                pool.poll()
                if cache.fill(kernel, waits) and not cache.has(kernel):
                    return len(missing)  # the folder takes no entry
    return len(missing)


def disassemble(kernel: Kernel, sass: bool = False) -> str:
    """cuobjdump's report of the kernel's resources and, on request, its machine code."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = [
        f"{folder}/cu13/bin" for folder in (nvidia and nvidia.submodule_search_locations) or ()
    ]
    path = os.pathsep.join([*folders, os.environ.get("PATH", "")])
    tool = shutil.which("cuobjdump", path=path)
    if tool is None:
        raise RuntimeError("cuobjdump is missing. Run: pip install nvidia-cuda-cuobjdump")
    with tempfile.TemporaryDirectory() as folder:
        compiler.build(kernel, keep_cubin_in=Path(folder))
        command = [tool, "-res-usage", *["-sass"] * sass, *map(str, Path(folder).glob("*.cubin"))]
        return subprocess.check_output(command, text=True, env=os.environ | {"PATH": path})


def resources(report: str) -> Resources:
    usage = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}
    return Resources(usage["REG"], usage["STACK"] + usage["LOCAL"])
