"""The meter: checks contenders, then times them in turn, as replays of CUDA graphs.

Sustained timing runs long windows on a card that has settled at its power limit. Burst timing runs
short ones, and rotates through enough inputs that none is still in L2 when its turn comes again.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hopper_gemm.bench.results import Measurement
from hopper_gemm.bench.telemetry import Reading, Telemetry
from hopper_gemm.bench.workloads import Tensors, Workload
from hopper_gemm.runtime import driver

Contender = Callable[..., Any]  # takes a workload's tensors; returns a tensor, or a tuple of them

_MAX_GRAPH_CALLS = 256
_L2_MULTIPLE = 4
_LEAD_IN = 0.15  # of each window is not timed: the clock is still that of the contender before
_SETTLE_WINDOW_SECONDS = 0.6
_SETTLE_WINDOWS = (5, 10)  # at least, at most
_SETTLED = 0.01
_COOLING_SECONDS = 3.0  # after a shorter pause the card is still hot, and two windows will do


@dataclass(frozen=True)
class Method:
    mode: str  # "sustained" or "burst"
    seconds: float  # for each contender, on each workload
    rounds: int
    graph_seconds: float = 0.004  # long enough to hide the gap between two replays

    @staticmethod
    def of(mode: str, seconds: float | None = None) -> "Method":
        if mode == "burst":
            return Method(mode, seconds or 0.5, 5)
        seconds = seconds or 11.0
        return Method(mode, seconds, max(3, round(seconds / 1.4)))


@dataclass(frozen=True)
class Unusual:
    """A contender that computes something of its own, or that a graph cannot capture."""

    run: Contender
    expected: Contender | None = None  # gives its right results, in place of the workload's
    is_captured: bool = True

    def __call__(self, *tensors: torch.Tensor) -> Any:
        return self.run(*tensors)


def refusing(contender: Contender) -> Contender:
    """Turns any failure of a peer into a ValueError, which the meter reports before it goes on."""

    def run(*tensors: torch.Tensor) -> Any:
        try:
            return contender(*tensors)
        except Exception as error:
            raise ValueError(f"refused: {error}") from error

    return run


class Window(NamedTuple):
    seconds: float  # of one call
    reading: Reading
    end: float  # in seconds since the meter was made, or began to watch


class _Graph(NamedTuple):
    replay: Callable[[], Any]
    calls: int
    seconds: float  # of one replay, roughly
    results: Tensors  # of its first call


class Meter:
    def __init__(self, telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self._stream = torch.cuda.Stream()
        self._events = [driver.call("cuEventCreate", 0) for _ in range(2)]
        self._hot_at, self._start = -math.inf, time.monotonic()

    def measure(
        self,
        workload: Workload,
        contenders: Mapping[str, Contender],
        method: Method,
        progress: Callable[[float], None] = lambda fraction: None,
    ) -> list[Measurement]:
        """Measures each contender. Ratios are over the first."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            sets = [workload.new_tensors() for _ in range(_rotation(workload, method))]
            expected = workload.expected(sets[0])
            graphs, errors = {}, {}
            for name, contender in contenders.items():
                try:
                    graphs[name] = self._checked(contender, workload, sets, expected, method)
                except (RuntimeError, ValueError) as error:
                    errors[name] = str(error)
                    torch.cuda.synchronize()  # raises if the failure has ruined the context
            windows = self._interleave(graphs, method, progress)
        baseline = windows.get(next(iter(contenders)))
        return [
            Measurement(name, error=errors[name])
            if name in errors
            else summary(name, workload, windows[name], baseline)
            for name in contenders
        ]

    def watch(self, workload: Workload, contender: Contender, seconds: float) -> Iterator[Window]:
        """Checks one contender, and then runs it for as long as its windows are asked for."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            sets = [workload.new_tensors()]
            expected = workload.expected(sets[0])
            graph = self._checked(contender, workload, sets, expected, Method.of("sustained"))
        self._start = time.monotonic()
        while True:
            window = self._window(graph, seconds)
            yield window
            graph = graph._replace(seconds=window.seconds * graph.calls)  # it may have throttled

    def _checked(
        self,
        contender: Contender,
        workload: Workload,
        sets: list[Tensors],
        expected: Tensors,
        method: Method,
    ) -> _Graph:
        contender = contender if isinstance(contender, Unusual) else Unusual(contender)
        if contender.is_captured:
            graph = self._capture(contender, sets, method.graph_seconds)
            for result in graph.results:
                result.fill_(math.nan)
        else:
            results = _as_tuple(contender(*sets[0]))
            graph = _Graph(lambda: [contender(*each) for each in sets], len(sets), 0, results)
        replay_seconds = self._time(graph, 1)
        expected = _as_tuple(contender.expected(*sets[0])) if contender.expected else expected
        for result, want in zip(graph.results, expected, strict=True):
            workload.check(result, want)
        return graph._replace(seconds=replay_seconds)

    def _capture(self, contender: Contender, sets: list[Tensors], seconds: float) -> _Graph:
        contender(*sets[0])  # compiles, and allocates what must outlive the graph
        once = self._timed(lambda: contender(*sets[0]))
        calls = min(_MAX_GRAPH_CALLS, math.ceil(seconds / once))
        calls = math.ceil(calls / len(sets)) * len(sets)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            results = contender(*sets[0])
            for call in range(1, calls):
                contender(*sets[call % len(sets)])
        finally:
            graph.capture_end()

        def replay() -> None:
            driver.call("cuGraphLaunch", graph.raw_cuda_graph_exec(), self._stream.cuda_stream)

        replay()  # the first also uploads the graph
        return _Graph(replay, calls, 0, _as_tuple(results))

    def _interleave(
        self, graphs: dict[str, _Graph], method: Method, progress: Callable[[float], None]
    ) -> dict[str, list[Window]]:
        names = list(graphs)
        windows: dict[str, list[Window]] = {name: [] for name in names}
        if names and method.mode == "sustained":
            self._settle(graphs[names[0]])
        elif names:  # an idle card lets its first window run up to a tenth faster
            self._window(graphs[names[-1]], method.seconds / method.rounds)
        for round_ in range(method.rounds):
            # Every other round runs backwards, so that a drift favours nobody.
            for turn, name in enumerate(names[:: -1 if round_ % 2 else 1]):
                windows[name].append(self._window(graphs[name], method.seconds / method.rounds))
                progress((round_ + (turn + 1) / len(names)) / method.rounds)
        if names and method.mode == "sustained":
            self._hot_at = time.monotonic()
        return windows

    def _settle(self, graph: _Graph) -> None:
        is_hot = time.monotonic() - self._hot_at < _COOLING_SECONDS
        least, most = (2, 2) if is_hot else _SETTLE_WINDOWS
        states = []
        for _ in range(most):
            seconds, reading, _ = self._window(graph, _SETTLE_WINDOW_SECONDS)
            states.append((seconds, reading.watts or 0, reading.clock_mhz or 0))
            if len(states) >= least and all(
                math.isclose(*pair, rel_tol=_SETTLED) for pair in zip(*states[-2:], strict=True)
            ):
                return

    def _window(self, graph: _Graph, seconds: float) -> Window:
        replays = max(1, round(seconds * (1 - _LEAD_IN) / graph.seconds))
        self._replay(graph, max(1, round(seconds * _LEAD_IN / graph.seconds)))
        elapsed = self._time(graph, replays)
        end = time.monotonic()
        reading = self._telemetry.between(end - elapsed, end)
        return Window(elapsed / replays / graph.calls, reading, end - self._start)

    def _time(self, graph: _Graph, replays: int) -> float:
        return self._timed(lambda: self._replay(graph, replays))

    def _replay(self, graph: _Graph, replays: int) -> None:
        for _ in range(replays):
            graph.replay()

    def _timed(self, work: Callable[[], Any]) -> float:
        start, end = self._events
        driver.call("cuEventRecord", start, self._stream.cuda_stream)
        work()
        driver.call("cuEventRecord", end, self._stream.cuda_stream)
        driver.call("cuEventSynchronize", end)
        return float(driver.call("cuEventElapsedTime", start, end)) / 1000


def _as_tuple(results: Any) -> Tensors:
    return results if isinstance(results, tuple) else (results,)


def _rotation(workload: Workload, method: Method) -> int:
    if method.mode == "sustained":
        return 1
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return min(_MAX_GRAPH_CALLS, math.ceil(_L2_MULTIPLE * l2_bytes / workload.bytes))


def summary(
    name: str, workload: Workload, windows: list[Window], baseline: list[Window] | None
) -> Measurement:
    seconds = statistics.median(window.seconds for window in windows)
    ratios = [theirs.seconds / ours.seconds for theirs, ours in zip(baseline or (), windows)]  # noqa: B905
    watts, clock_mhz, limited = map(
        _mean, zip(*(window.reading[:3] for window in windows), strict=True)
    )
    tflops = workload.flops / seconds / 1e12
    return Measurement(
        contender=name,
        seconds=seconds,
        tflops=tflops,
        ratio=statistics.median(ratios) if ratios else None,
        ratio_spread=statistics.stdev(ratios) if len(ratios) > 1 else None,
        watts=watts,
        tflop_per_joule=tflops / watts if watts else None,
        clock_mhz=clock_mhz,
        power_limited=None if limited is None else limited > 0.5,
        round_seconds=[window.seconds for window in windows],
        round_ends=[window.end for window in windows],
        round_watts=[window.reading.watts for window in windows],
        round_clock_mhz=[window.reading.clock_mhz for window in windows],
        round_throttles=[list(window.reading.throttles) for window in windows],
    )


def _mean(values: tuple[float | None, ...]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
