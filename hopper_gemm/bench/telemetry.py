"""Energy, clock and throttling, read from NVML. Nothing here changes a setting."""

import itertools
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_POLL_SECONDS = 0.01
_KEPT_SAMPLES = 60_000  # ten minutes: a soak may run for days
_POWER_CAP = "power cap"
_THROTTLES = {  # among NVML's clock event reasons
    0x4: _POWER_CAP,
    0x8: "hardware slowdown",
    0x20: "temperature",
    0x40: "temperature, in hardware",
    0x80: "power brake",
}
_SM_CLOCK = 1  # cuda-python releases disagree on its name


class Sample(NamedTuple):
    time: float
    millijoules: int | None
    clock_mhz: int | None
    reasons: int | None


class Reading(NamedTuple):
    """Over one window. None stands for a query that the card refuses, or too short a window."""

    watts: float | None
    clock_mhz: float | None
    power_limited: bool | None
    throttles: tuple[str, ...] = ()  # that any sample showed


class Telemetry:
    """Samples the current GPU from a thread, for as long as it is entered."""

    def __init__(self) -> None:
        from cuda.bindings import nvml

        self._nvml: Any = nvml
        self._samples: list[Sample] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)
        # By UUID, since NVML's indices ignore CUDA_VISIBLE_DEVICES.
        uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
        self._ask(nvml.init_v2)
        self._device = self._ask(nvml.device_get_handle_by_uuid, f"GPU-{uuid}")

    def __enter__(self) -> "Telemetry":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()

    @property
    def driver_version(self) -> str | None:
        version: str | None = self._ask(self._nvml.system_get_driver_version)
        return version

    @property
    def power_limit_watts(self) -> float | None:
        milliwatts = self._ask_card(self._nvml.device_get_enforced_power_limit)
        return None if milliwatts is None else milliwatts / 1000

    def between(self, start: float, end: float) -> Reading:
        recent = itertools.takewhile(lambda s: s.time >= start, reversed(self._samples))
        return summarise([sample for sample in recent if sample.time <= end][::-1])

    def _poll(self) -> None:
        nvml = self._nvml
        while not self._stop.wait(_POLL_SECONDS):
            energy = self._ask_card(nvml.device_get_total_energy_consumption)
            now = time.monotonic()
            clock = self._ask_card(nvml.device_get_clock_info, _SM_CLOCK)
            reasons = self._ask_card(nvml.device_get_current_clocks_event_reasons)
            self._samples.append(Sample(now, energy, clock, reasons))
            if len(self._samples) > 2 * _KEPT_SAMPLES:
                self._samples = self._samples[-_KEPT_SAMPLES:]

    def _ask_card(self, query: Callable[..., Any], *arguments: Any) -> Any:
        return None if self._device is None else self._ask(query, self._device, *arguments)

    def _ask(self, query: Callable[..., Any], *arguments: Any) -> Any:
        # MIG and some containers refuse queries, or lack the library. Timing goes on without them.
        try:
            return query(*arguments)
        except (self._nvml.NvmlError, RuntimeError):
            return None


def summarise(samples: list[Sample]) -> Reading:
    # The energy counter steps every 100 ms, so power is taken from one step to a later one.
    steps = [
        (after.time, after.millijoules)
        for before, after in itertools.pairwise(samples)
        if after.millijoules and before.millijoules and after.millijoules != before.millijoules
    ]
    watts = None
    if len(steps) > 2:
        watts = (steps[-1][1] - steps[0][1]) / (steps[-1][0] - steps[0][0]) / 1000
    clocks = [sample.clock_mhz for sample in samples if sample.clock_mhz is not None]
    reasons = [sample.reasons for sample in samples if sample.reasons is not None]
    counts = {name: sum(bool(each & bit) for each in reasons) for bit, name in _THROTTLES.items()}
    return Reading(
        watts,
        statistics.fmean(clocks) if clocks else None,
        2 * counts[_POWER_CAP] > len(reasons) if reasons else None,
        tuple(name for name, count in counts.items() if count),
    )
