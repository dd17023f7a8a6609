"""Times many configs of one product, in a few milliseconds each.

The benchmarks' meter would take hours over a sweep. Here the host captures one config's graph while
the card replays the one before, and only those near the best are timed again.
"""

import dataclasses
import functools
import json
import lzma
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hopper_gemm.bench.meter import Contender, Method
from hopper_gemm.bench.runner import BASELINE, Runner, cublas, ours
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm, Tensors, WrongResultError
from hopper_gemm.plan.card import Card
from hopper_gemm.plan.config import Config

_VERSION = 1
_COLD_BYTES = 150e6  # of inputs in rotation, so that none is still in L2
_MOST_CALLS = 48
_MOST_RESERVED_BYTES = 20e9
_GRAPH_MICROSECONDS = 250
_FINALISTS, _FINAL_ROUNDS = 12, 4
_AT_THE_LIMIT = Method("burst", 0.4, 2)


class Contest(NamedTuple):
    """A product, and the microseconds of cuBLAS and of each config. The first is the planner's."""

    kind: str
    gemm: Gemm
    card: Card
    is_throttled: bool  # each config ran for long enough to set the card's clock
    cublas: float
    times: dict[str, float]

    def append_to(self, path: Path) -> None:
        gemm = [dataclasses.astuple(self.gemm.shape), self.gemm.dtype]
        with path.open("a") as file:
            print(json.dumps([_VERSION, *self._replace(gemm=gemm)]), file=file)  # type: ignore[arg-type]


def read(path: Path) -> Iterator[Contest]:
    data = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    for line in data.splitlines():
        version, kind, (shape, dtype), (name, clusters, *card), *rest = json.loads(line)
        if version != _VERSION:
            raise ValueError(f"{path} is of version {version}, not {_VERSION}. Sweep again.")
        yield Contest(kind, Gemm(Shape(*shape), dtype), Card(name, tuple(clusters), *card), *rest)


def time_at_the_limit(runner: Runner, gemm: Gemm, configs: Sequence[Config]) -> dict[str, float]:
    """Microseconds of cuBLAS and of each config, by the benchmarks' meter."""
    case = runner.gemm(gemm, {str(config): config for config in configs}, _AT_THE_LIMIT)
    return {x.contender: round(x.seconds * 1e6, 2) for x in case.measurements if x.seconds}


def time_quickly(gemm: Gemm, configs: Sequence[Config]) -> dict[str, float]:
    """The same, in windows too short for the clock to follow."""
    if torch.cuda.memory_reserved() > _MOST_RESERVED_BYTES:  # earlier graphs' pools
        torch.cuda.empty_cache()
    contenders = {BASELINE: cublas} | {str(config): ours(config) for config in configs}
    with gemm.precision(), torch.cuda.stream(_stream()):
        graphs, times = _heat(gemm, contenders)
        finalists = sorted(times, key=times.__getitem__)[:_FINALISTS]
        finalists = list(dict.fromkeys([*list(contenders)[:2], *finalists]))
        rounds = [
            {name: graphs[name].start_timing() for name in finalists[:: -1 if index % 2 else 1]}
            for index in range(_FINAL_ROUNDS)
        ]
        torch.cuda.synchronize()
    final = {name: statistics.median(x[name].microseconds() for x in rounds) for name in finalists}
    drift = statistics.median(final[name] / times[name] for name in finalists)
    return {name: round(final.get(name, time * drift), 2) for name, time in times.items()}


class _Timing(NamedTuple):
    start: torch.cuda.Event
    end: torch.cuda.Event
    calls: int

    def microseconds(self) -> float:
        return float(self.start.elapsed_time(self.end)) * 1000 / self.calls


class _Graph:
    def __init__(self, contender: Contender, calls: list[Tensors], pool: Any) -> None:
        self._graph, self._calls = torch.cuda.CUDAGraph(), calls
        contender(*calls[-1])  # loads its kernel
        self._graph.capture_begin(pool)
        try:
            for tensors in calls:
                contender(*tensors)
        finally:
            self._graph.capture_end()

    def start_timing(self, leads_in: bool = False) -> _Timing:
        """On an idle card, a replay must lead in, or the launch would be timed too."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if leads_in:
            self._graph.replay()
        start.record()
        self._graph.replay()
        end.record()
        return _Timing(start, end, len(self._calls))


def _heat(
    gemm: Gemm, contenders: Mapping[str, Contender]
) -> tuple[dict[str, _Graph], dict[str, float]]:
    """Captures, checks and times each contender once."""
    sets = [
        gemm.new_tensors() for _ in range(min(_MOST_CALLS, math.ceil(_COLD_BYTES / gemm.bytes)))
    ]
    microseconds = 3 + max(gemm.flops / 7e8, gemm.bytes / 3e6)  # roughly
    calls = sets * math.ceil(min(_MOST_CALLS, _GRAPH_MICROSECONDS / microseconds) / len(sets))
    out, pool = sets[0][-1], torch.cuda.graph_pool_handle()
    expected = cublas(*sets[0]).clone()
    graphs, timings, errors = {}, {}, {}
    for name, contender in contenders.items():
        graphs[name] = _Graph(contender, calls, pool)
        out.fill_(math.nan)
        timings[name] = graphs[name].start_timing(leads_in=True)
        errors[name] = torch.dist(out, expected, math.inf)
    rounding = 2**-15 if gemm.dtype == "fp32" else 2**-6
    slack = rounding * float(expected.abs().max())
    if wrong := [name for name, error in errors.items() if not float(error) <= slack]:
        raise WrongResultError(f"{gemm.shape} {gemm.dtype} is wrong under {wrong}")
    return graphs, {name: timing.microseconds() for name, timing in timings.items()}


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
