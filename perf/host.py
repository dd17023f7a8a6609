"""Time that the CPU spends: on a warm call, and on planning a new one."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm.bench.machine import planning_card
from hopper_gemm.bench.meter import Contender
from hopper_gemm.bench.runner import Runner, plan_of
from hopper_gemm.bench.shapes import Shape, suite, suite_names
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.gemm import planning
from hopper_gemm.gemm.request import Operand, Request
from perf.bar import Bar, host_time

_CALLS = 100  # few enough that the launch queue never fills
_ROUNDS = 31


def overheads(runner: Runner) -> Iterator[Bar]:
    """What a new shape costs, and the host time of warm calls."""
    # Planning comes first, since `convert` starts compilers that would run beside it.
    shipped = [shape for name in suite_names() for shape in suite(name)]
    larger = [Shape(10 * s.m, 10 * s.n, 10 * s.k, s.layout) for s in shipped]
    gemms = list(map(Gemm, shipped + larger))
    yield host_time("planning, worst, in ms", 1e3 * max(map(planning_seconds, gemms)), most=1.0)
    workspace = max(plan_of(gemm, None).workspace_bytes for gemm in gemms)
    yield Bar("Stream-K's workspace, largest, in MiB", workspace / 2**20, most=64)

    for name, size in {"one launch": 512, "a hybrid pair": 4096}.items():
        a, b, _ = Gemm(Shape(size, size, size)).new_tensors()
        yield from _beside(f"matmul, {name}", hg.matmul, torch.mm, [a, b], most=1.25)

    x = torch.randn(512, 512, device="cuda", dtype=torch.bfloat16)
    layer = torch.nn.Linear(512, 512, device="cuda", dtype=torch.bfloat16)
    tensors = [x, layer.weight, layer.bias]
    with torch.no_grad():
        yield from _beside("linear", hg.linear, functional.linear, tensors, most=1.2)
    yield from _beside("linear with gradients", hg.linear, functional.linear, tensors, most=1.4)

    x8, one = x.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    theirs = functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16)
    yield from _beside("scaled_mm", hg.scaled_mm, theirs, [x8, x8.T, one, one], most=1.2)
    float8_layer = hg.nn.convert(copy.deepcopy(layer), float8=True)
    microseconds, _ = _microseconds(float8_layer, layer, [x])
    yield host_time("host time of Float8Linear, in us", microseconds, most=70)


def _beside(
    name: str, ours: Contender, theirs: Contender, tensors: Sequence[torch.Tensor], most: float
) -> Iterator[Bar]:
    own, other = _microseconds(ours, theirs, tensors)
    yield Bar(f"host time of {name}, in us", own)
    yield host_time(f"host time of {name}, over PyTorch's", own / other, most)


def _microseconds(
    ours: Contender, theirs: Contender, tensors: Sequence[torch.Tensor]
) -> tuple[float, float]:
    """The host time of a call of each: the medians of interleaved rounds."""
    torch.testing.assert_close(ours(*tensors), theirs(*tensors), rtol=0.02, atol=0.2)
    calls = [functools.partial(contender, *tensors) for contender in (ours, theirs)]
    rounds = [[_host_seconds(call) for call in calls] for _ in range(_ROUNDS)]
    own, other = (statistics.median(times) * 1e6 / _CALLS for times in zip(*rounds, strict=True))
    return own, other


def planning_seconds(gemm: Gemm) -> float:
    """Plans are not remembered at this level, so each try does all the work."""
    a, b, _ = gemm.stand_ins()
    card, request = planning_card(), Request(Operand(a), Operand(b))
    return min(
        _seconds(lambda: planning.plan_for(planning.problem_of(request), None, card))
        for _ in range(9)
    )


def _host_seconds(call: Callable[[], torch.Tensor]) -> float:
    torch.cuda.synchronize()
    return _seconds(call, _CALLS)


def _seconds(call: Callable[[], object], times: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(times):
        call()
    return time.perf_counter() - start
