"""A figure that a change must keep, and the ways to measure one."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from hopper_gemm.bench.meter import Contender, Method
from hopper_gemm.bench.results import Case
from hopper_gemm.bench.runner import Runner
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm, Workload
from perf.planner.draws import HEAVY_FLOPS

OURS, COMPILED = "ours", "torch.compile"
PLANNED = {OURS: None}
LONG, SHORT = Method("sustained", 2.4, 4), Method("sustained", 1.4, 2)
# A bar holds on an H100 and on an H200. These allow for the differences between runs, and between
# cards of one kind.
SPEED_MARGIN = 0.02
ENERGY_MARGIN = 0.03  # the energy counter steps only ten times a second
HOST_MARGIN = 0.15


class Bar(NamedTuple):
    """A figure, which is NaN where a contender failed, and the range that it must lie in."""

    name: str
    figure: float
    least: float = -math.inf
    most: float = math.inf
    margin: float = 0.0  # the fraction by which noise may take it past a limit

    @property
    def holds(self) -> bool:
        return self.least * (1 - self.margin) <= self.figure <= self.most * (1 + self.margin)


def speed(name: str, figure: float, least: float, margin: float = SPEED_MARGIN) -> Bar:
    """A bar on a ratio of two speeds on the card."""
    return Bar(name, figure, least, margin=margin)


def host_time(name: str, figure: float, most: float) -> Bar:
    """A bar on the CPU's time."""
    return Bar(name, figure, most=most, margin=HOST_MARGIN)


def burst(gemm: Gemm) -> Method:
    """A heavy product moves the clock, and needs windows long enough for it to follow."""
    return Method("burst", 0.5, 2) if gemm.flops > HEAVY_FLOPS else Method("burst", 0.06, 4)


def ratio(case: Case, contender: str = OURS) -> float:
    ratios = {result.contender: result.ratio for result in case.measurements}
    return ratios.get(contender) or math.nan


def worst(figures: list[float]) -> float:
    return math.nan if any(map(math.isnan, figures)) else min(figures)


def measure(
    runner: Runner,
    op: str,
    shape: Shape,
    step: Workload,
    contenders: Mapping[str, Contender],
    method: Method = SHORT,
    dtype: str = "bf16",
) -> Case:
    return runner.run(Case(shape, dtype, method.mode, [], op=op), step, contenders, method)
