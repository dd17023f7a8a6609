"""A case's rounds as series over time."""

from typing import NamedTuple

from hopper_gemm.bench.results import Case, Measurement


class Round(NamedTuple):
    end: float
    speed: float  # in the unit of its timeline
    watts: float | None
    clock_mhz: float | None
    throttles: list[str]


class Timeline(NamedTuple):
    case: Case
    speed_unit: str
    series: list[tuple[str, list[Round]]]  # for each contender

    @property
    def throttles(self) -> list[str]:
        return sorted({name for _, rounds in self.series for x in rounds for name in x.throttles})


def timeline(case: Case) -> Timeline | None:
    """None for a burst, which is over before the card reacts, and for rounds without times."""
    timed = [result for result in case.measurements if result.round_ends and result.seconds]
    if case.mode == "burst" or not timed:
        return None
    has_flops = all(result.tflops for result in timed)
    series = [(result.contender, _rounds(result, has_flops)) for result in timed]
    return Timeline(case, "TFLOP/s" if has_flops else "calls/s", series)


def _rounds(result: Measurement, has_flops: bool) -> list[Round]:
    work = (result.tflops or 0) * (result.seconds or 0) if has_flops else 1
    count = len(result.round_ends)
    columns = (
        result.round_ends,
        [work / seconds for seconds in result.round_seconds],
        result.round_watts or [None] * count,
        result.round_clock_mhz or [None] * count,
        result.round_throttles or [[]] * count,
    )
    return [Round(*values) for values in zip(*columns, strict=True)]
