"""A long run of one GEMM, which shows throttling as it comes and checks every result's bits."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from hopper_gemm.bench import machine
from hopper_gemm.bench.meter import Contender, Meter, Window, summary
from hopper_gemm.bench.results import Case, Measurement, Results
from hopper_gemm.bench.runner import ours, plan_of
from hopper_gemm.bench.table import number
from hopper_gemm.bench.telemetry import Telemetry
from hopper_gemm.bench.text import print_line
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.plan.config import Config

_WINDOW_SECONDS = 1.0
_MOST_WINDOWS = 3600  # a longer soak has longer windows, so that its file stays small


class Repeatable:
    """A contender that counts, on the device, the calls whose bits differ from the first's."""

    def __init__(self, contender: Contender) -> None:
        self._contender = contender
        self._first: torch.Tensor | None = None
        self.calls = self.changes = torch.zeros(())

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = self._contender(*tensors)
        bits = out.flatten().view(torch.int64 if out.nbytes % 8 == 0 else torch.uint8)
        if self._first is None:
            self._first = bits.clone()
            self.calls, self.changes = bits.new_zeros(2, dtype=torch.int64)
        self.calls += 1
        self.changes += (bits != self._first).any()
        return out


def run_soak(gemm: Gemm, config: Config | None, seconds: float, output: Path) -> int:
    """Returns the exit status. An interrupted run keeps what it has."""
    plan = plan_of(gemm, config)
    if plan.config.atomic:
        raise ValueError("--config: atomic sums do not repeat bit for bit. Drop atomic.")
    contender, windows = Repeatable(ours(config)), []
    with Telemetry() as telemetry, gemm.precision():
        results = Results(machine.describe(telemetry))
        length = min(seconds, max(_WINDOW_SECONDS, seconds / _MOST_WINDOWS))
        watched = Meter(telemetry).watch(gemm, contender, length)
        try:
            for window in lasting(watched, seconds):
                windows.append(window)
                print(_line(gemm, window, int(contender.changes)), flush=True)
        finally:
            if windows:
                measurement = _measurement(gemm, windows, contender)
                configs = {"ours": str(plan.config)}
                results.cases.append(Case(gemm.shape, gemm.dtype, "soak", [measurement], configs))
                results.save(output)
    print(measurement.error or f"All {int(contender.calls):,} results had the same bits.")
    print_line(f"Results are in {output}.")
    return measurement.error is not None


def lasting(windows: Iterable[Window], seconds: float) -> Iterator[Window]:
    """By the clock, since a card that throttles stretches its windows."""
    for window in windows:
        yield window
        if window.end >= seconds:
            return


def _measurement(gemm: Gemm, windows: list[Window], contender: Repeatable) -> Measurement:
    measurement = summary("ours", gemm, windows, None)
    if changes := int(contender.changes):
        error = f"{changes:,} of {int(contender.calls):,} results differed from the first"
        return Measurement("ours", error=error)
    return measurement


def _line(gemm: Gemm, window: Window, changes: int) -> str:
    watts, clock_mhz, _, throttles = window.reading
    figures = [
        f"{window.end:6.0f} s",
        f"{gemm.flops / window.seconds / 1e12:7.1f} TFLOP/s",
        f"{number(watts, '.0f'):>4} W",
        f"{number(clock_mhz, '.0f'):>4} MHz",
        "throttled by " + " and ".join(throttles) if throttles else "not throttled",
    ]
    return "  ".join(figures) + (f"  BITS CHANGED in {changes:,} calls" if changes else "")
