"""A figure that a change must keep, and the ways to measure one."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from hopper_gemm.bench.meter import Contender, Method
from hopper_gemm.bench.results import Case
from hopper_gemm.bench.runner import Runner
from hopper_gemm.bench.shapes import Shape
from perf.steps import Step

OURS, COMPILED = "ours", "torch.compile"
LONG, SHORT = Method("sustained", 2.4, 4), Method("sustained", 1.4, 2)


class Bar(NamedTuple):
    """A figure, which is NaN where a contender failed, and the range that it must lie in."""

    name: str
    figure: float
    least: float = -math.inf
    most: float = math.inf

    @property
    def holds(self) -> bool:
        return self.least <= self.figure <= self.most


def ratio(case: Case, contender: str = OURS) -> float:
    ratios = {result.contender: result.ratio for result in case.measurements}
    return ratios.get(contender) or math.nan


def measure(
    runner: Runner,
    op: str,
    shape: Shape,
    step: Step,
    contenders: Mapping[str, Contender],
    method: Method = SHORT,
    dtype: str = "bf16",
) -> Case:
    return runner.run(Case(shape, dtype, method.mode, [], op=op), step, contenders, method)
