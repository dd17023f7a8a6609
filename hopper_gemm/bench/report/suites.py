"""Each suite's speed against each peer."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from hopper_gemm.bench.results import Case, Measurement, Results

_LEAST_SWEEP = 3


class Speed(NamedTuple):
    case: Case
    ratio: float | None  # ours over the peer's
    failed: list[str]  # who is to blame if there is no ratio


@dataclass(frozen=True)
class Matchup:
    ours: str
    peer: str
    speeds: list[Speed] = field(default_factory=list)

    @property
    def ratios(self) -> list[float]:
        return [speed.ratio for speed in self.speeds if speed.ratio]

    @property
    def failed(self) -> list[str]:
        return list(dict.fromkeys(name for speed in self.speeds for name in speed.failed))

    @property
    def mean(self) -> float | None:
        return statistics.geometric_mean(self.ratios) if self.ratios else None

    @property
    def sweeps(self) -> dict[str, dict[int, float]]:
        """For each weight that was timed at several numbers of rows, the ratio at each."""
        weights: dict[str, dict[int, float]] = defaultdict(dict)
        for case, ratio, _ in sorted(self.speeds, key=lambda speed: speed.case.shape.m):
            shape = case.shape
            if ratio and shape.batch == 1 and case.model is None:
                weights[f"{shape.n}x{shape.k} {shape.layout}{shape.in_groups}"][shape.m] = ratio
        return {name: ratios for name, ratios in weights.items() if len(ratios) >= _LEAST_SWEEP}


class Suite(NamedTuple):
    name: str  # empty for shapes that belong to none
    op: str
    dtype: str
    mode: str


def matchups(results: Results) -> dict[Suite, list[Matchup]]:
    """Named suites come first. No mean mixes ops, dtypes or modes."""
    suites: dict[Suite, dict[tuple[str, str], Matchup]] = defaultdict(dict)
    for case in sorted(results.cases, key=lambda case: not case.shape.suite):
        suite = Suite(case.shape.suite, case.op, case.dtype, case.mode)
        for ours, peer in _pairs(case):
            names = ours.contender, peer.contender
            matchup = suites[suite].setdefault(names, Matchup(*names))
            failed = [result.contender for result in (ours, peer) if not result.seconds]
            matchup.speeds.append(Speed(case, _speed_over(ours, peer), failed))
    return {suite: list(found.values()) for suite, found in suites.items()}


def _pairs(case: Case) -> list[tuple[Measurement, Measurement]]:
    others = case.measurements[1:]
    ours = [x for x in others if x.contender in case.configs or x.contender.startswith("ours")]
    if not ours:  # all that is known is who the baseline is
        return [(other, case.measurements[0]) for other in others]
    return [(one, peer) for one in ours for peer in case.measurements if peer not in ours]


def _speed_over(ours: Measurement, peer: Measurement) -> float | None:
    if ours.ratio and peer.ratio:
        return ours.ratio / peer.ratio
    return peer.seconds / ours.seconds if ours.seconds and peer.seconds else None
