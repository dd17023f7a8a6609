"""The bars of ours over each peer in its best configuration."""

import math
from collections.abc import Iterator

from hopper_gemm.bench.meter import Method
from hopper_gemm.bench.runner import BASELINE, Runner, plan_of
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.runtime.precompile import fill_cache
from perf.bar import OURS, Bar, ratio, speed
from perf.peers import TUNABLE, heat

_CUBES = [Gemm(Shape(size, size, size)) for size in (4096, 8192, 16384)]
_FINAL = Method("sustained", 2.0, 4)


def peers(runner: Runner) -> Iterator[Bar]:
    # Ours come first, since QuACK patches the DSL as it is imported.
    fill_cache(kernel for gemm in _CUBES for kernel in plan_of(gemm, None).kernels())
    field = heat.entrants(TUNABLE)
    for gemm in _CUBES:
        best = heat.winners(runner, gemm, field)
        # A winner's name holds its configuration: in the case's `configs` it would count as ours.
        finalists = {name: field[peer][name] for peer, name in best.items()}
        case = runner.gemm(gemm, {OURS: None}, _FINAL, finalists)
        yield speed(f"{gemm.shape.m} cubed, over {BASELINE}", ratio(case), 1.0)
        for peer in field:
            figure = ratio(case) / ratio(case, best[peer]) if peer in best else math.nan
            yield speed(f"{gemm.shape.m} cubed, over {peer} at its best", figure, 1.0)
