"""What a cap on SMs costs the GEMM, and what it gives a kernel on another stream."""

from collections.abc import Iterator

import torch

import hopper_gemm as hg
from hopper_gemm.bench.runner import Runner
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm
from perf.bar import OURS, SHORT, Bar, host_time, measure, ratio, speed

_CAP = 116
_QUEUED = 40  # products


def sharing(runner: Runner) -> Iterator[Bar]:
    def whole(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = hg.matmul(a, b, out=out)
        return result

    def capped(*tensors: torch.Tensor) -> torch.Tensor:
        with hg.options(max_sms=_CAP):
            return whole(*tensors)

    gemm = Gemm(Shape(8192, 8192, 8192))
    case = measure(runner, "capped", gemm.shape, gemm, {"every SM": whole, OURS: capped}, SHORT)
    yield speed(f"8192 cubed on {_CAP} SMs, over all of them", ratio(case), 0.91)

    tensors, small, other = gemm.new_tensors(), torch.zeros(1, device="cuda"), torch.cuda.Stream()
    start, end, beside = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    small.add_(1)  # loads its kernel
    torch.cuda.synchronize()
    start.record()
    for _ in range(_QUEUED):
        capped(*tensors)
    end.record()
    with torch.cuda.stream(other):
        submitted = torch.cuda.Event(enable_timing=True)
        submitted.record()
        small.add_(1)
        beside.record()
    torch.cuda.synchronize()
    if submitted.elapsed_time(end) < start.elapsed_time(end) / 2:
        raise RuntimeError("the host was too slow to queue the products ahead of the small kernel")
    # Most of it is the host's time for the launch. Behind a product it would wait for up to 1,500.
    wait = 1e3 * submitted.elapsed_time(beside)
    yield host_time("a small kernel beside them ends after, in us", wait, most=150)
