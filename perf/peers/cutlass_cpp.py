"""CUTLASS's C++ GEMM, for contiguous bf16 `x @ w.T`, called through ctypes."""

import ctypes
import functools
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from hopper_gemm.bench.meter import Contender
from perf.peers.cutlass_build import build, find_toolchain
from perf.peers.variant import Variant

# For each kernel, the raster orders and swizzles to try it with.
_ORDERS = {
    Variant(128, 256, 2, 1, pingpong=False): [("N", 1), ("N", 4), ("N", 8), ("M", 8)],
    Variant(128, 256, 1, 2, pingpong=False): [("N", 8), ("M", 4)],
    Variant(64, 256, 2, 1, pingpong=True): [("N", 8)],
    Variant(128, 208, 2, 1, pingpong=True): [("N", 4), ("N", 8)],
}


def candidates() -> dict[str, Contender]:
    """Builds the kernels. One that did not build raises when it is called."""
    toolchain = find_toolchain()
    with ThreadPoolExecutor() as pool:
        builds = {variant: pool.submit(build, toolchain, variant) for variant in _ORDERS}
    return {
        f"{variant}, along {axis}, swizzle {swizzle}": _contender(builds[variant], axis, swizzle)
        for variant, orders in _ORDERS.items()
        for axis, swizzle in orders
    }


def _contender(library: Future[Path], axis: str, swizzle: int) -> Contender:
    def run(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        launch = _entry_point(library.result())
        (m, k), n, matrices = a.shape, b.shape[1], (a, b.mT, out)
        fits = b.shape == (k, n) and out.shape == (m, n)
        if not (fits and all(x.is_contiguous() and x.dtype == torch.bfloat16 for x in matrices)):
            raise ValueError("it is built for x @ w.T, with contiguous bf16 matrices")
        pointers = (x.data_ptr() for x in matrices)
        sms = torch.cuda.get_device_properties(a.device).multi_processor_count
        stream = torch.cuda.current_stream(a.device).cuda_stream
        if error := launch(*pointers, m, n, k, axis == "M", swizzle, a.device.index, sms, stream):
            raise RuntimeError(error.decode())
        return out

    return run


@functools.cache
def _entry_point(library: Path) -> Any:
    launch = ctypes.CDLL(str(library)).launch
    launch.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_int] * 7, ctypes.c_void_p]
    launch.restype = ctypes.c_char_p
    return launch
