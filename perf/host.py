"""Time that the CPU spends: on a warm call, and on planning a new one."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

from hopper_gemm.bench.machine import planning_card
from hopper_gemm.bench.meter import Contender
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.gemm import planning
from hopper_gemm.gemm.request import Operand, Request

_CALLS = 100  # few enough that the launch queue never fills
_ROUNDS = 31


def call_ratio(ours: Contender, theirs: Contender, *tensors: torch.Tensor) -> float:
    """Our host time over theirs: the median of interleaved rounds."""
    torch.testing.assert_close(ours(*tensors), theirs(*tensors), rtol=0.02, atol=0.2)
    calls = [functools.partial(contender, *tensors) for contender in (ours, theirs)]
    rounds = ([_host_seconds(call) for call in calls] for _ in range(_ROUNDS))
    return statistics.median(own / other for own, other in rounds)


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
