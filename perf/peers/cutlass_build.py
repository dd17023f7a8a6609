"""Builds cutlass_gemm.cu into shared objects, which are kept beside our own kernels."""

import functools
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from hopper_gemm.runtime import cache
from perf.peers.optional import MissingPeerError
from perf.peers.variant import Variant

HEADERS_VARIABLE = "HOPPER_GEMM_CUTLASS_INCLUDE"
_SOURCE = Path(__file__).with_name("cutlass_gemm.cu")
_FLAGS = [
    "-std=c++17",
    "-O3",
    "-DNDEBUG",  # an assertion in the main loop makes ptxas serialise the WGMMAs
    "-gencode=arch=compute_90a,code=sm_90a",
    "--expt-relaxed-constexpr",
    "-shared",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-Xptxas=-v",
]


class Toolchain(NamedTuple):
    nvcc: str
    headers: Path
    digest: str  # of contents and not of paths, so that what was built can move between hosts


def find_toolchain() -> Toolchain:
    headers = _find_headers()
    if not (nvcc := shutil.which("nvcc")):
        raise MissingPeerError("nvcc is not on PATH. Install the CUDA toolkit.")
    return Toolchain(nvcc, headers, _digest(nvcc, headers))


def build(toolchain: Toolchain, variant: Variant) -> Path:
    """Compiles it unless it is on disk. What ptxas said of it lies beside it, as a .log."""
    flags = _FLAGS + [f"-D{name.upper()}={value:d}" for name, value in variant._asdict().items()]
    if variant.tile_n % 64:  # or else CUTLASS covers the tile with many narrow WGMMAs
        flags.append("-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED")
    key = "\n".join([toolchain.digest, platform.machine(), _SOURCE.read_text(), *flags])
    library = cache.folder() / f"peers/cutlass-{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        draft, log = Path(folder, library.name), library.with_suffix(".log")
        command = [toolchain.nvcc, *flags, f"-I{toolchain.headers}", str(_SOURCE), "-o", str(draft)]
        with log.open("w") as output:
            if subprocess.call(command, stdout=output, stderr=output):
                raise RuntimeError(f"nvcc failed. Its output is in {log}")
        draft.replace(library)
    return library


def _find_headers() -> Path:
    if chosen := os.environ.get(HEADERS_VARIABLE):
        folder = Path(chosen).expanduser()
    elif (package := importlib.util.find_spec("cutlass_library")) and package.origin:
        folder = Path(package.origin).parent / "source/include"
    else:
        cure = f"Run: pip install nvidia-cutlass, or set {HEADERS_VARIABLE}."
        raise MissingPeerError(f"its headers are not installed. {cure}")
    if not (folder / "cutlass/cutlass.h").is_file():
        cure = f"Set {HEADERS_VARIABLE} to CUTLASS's include folder."
        raise MissingPeerError(f"{folder} has no cutlass/cutlass.h. {cure}")
    return folder


@functools.cache
def _digest(nvcc: str, headers: Path) -> str:
    digest = hashlib.sha256(subprocess.check_output([nvcc, "--version"]))
    for path in sorted(headers.glob("cut*/**/*")):
        if path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()
