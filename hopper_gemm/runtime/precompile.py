"""Compiling ahead of time, and reading what the compiler made."""

import importlib.util
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from multiprocessing import resource_tracker
from pathlib import Path
from typing import NamedTuple

from hopper_gemm.runtime import cache, compiler
from hopper_gemm.runtime.compiler import Kernel

_KERNELS_PER_PROCESS = 4  # starting a process costs about as much as compiling this many


class Resources(NamedTuple):
    registers: int  # of each thread at launch, before the producer gives some to the consumers
    spilled_bytes: int


def fill_cache(kernels: Iterable[Kernel]) -> int:
    """Compiles those that are not on disk yet, in parallel, and returns how many they were."""
    missing = [k for k in dict.fromkeys(kernels) if not cache.is_whole(cache.entry_path(k))]
    processes = min(len(os.sched_getaffinity(0)), len(missing) // _KERNELS_PER_PROCESS)
    for kernel in _fill_in_parallel(missing, processes) if processes > 1 else missing:
        _fill(kernel)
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


def _fill_in_parallel(kernels: list[Kernel], processes: int) -> list[Kernel]:
    """Returns the shares of the workers that failed, so that the caller meets the error itself."""
    context = multiprocessing.get_context("spawn")  # the DSL does not survive a fork
    shares = [kernels[first::processes] for first in range(processes)]
    workers = [context.Process(target=_fill_share, args=(share,)) for share in shares]
    resource_tracker.ensure_running()  # now, since starting it unblocks signals
    try:
        # A terminal sends Ctrl-C to the workers too. They inherit this mask, and so leave it to us.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            for worker in workers:
                worker.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for worker in workers:
            worker.join()
    finally:
        for worker in workers:
            if worker.is_alive():
                worker.kill()
    return [
        x for worker, share in zip(workers, shares, strict=True) if worker.exitcode for x in share
    ]


def _fill_share(kernels: list[Kernel]) -> None:
    try:
        for kernel in kernels:
            _fill(kernel)
    except Exception:
        sys.exit(1)


def _fill(kernel: Kernel) -> None:
    cache.launcher.__wrapped__(kernel)
