"""A card that is made up, so that the real meter and runner can work on the CPU."""

import contextlib
import functools
import math
import types

import torch
from rich.progress import Progress

from hopper_gemm.bench import machine, meter, runner
from hopper_gemm.bench.telemetry import Reading
from hopper_gemm.plan.card import H100


class Meter(meter.Meter):
    """Calls contenders in the place of graphs. By its clock a call takes 0.1 s, at 500 W."""

    def __init__(self, telemetry):
        self._stream, self._hot_at = None, -math.inf

    def _capture(self, contender, sets, seconds):
        results = meter._as_tuple(contender(*sets[0]))

        def replay():
            for result, again in zip(results, meter._as_tuple(contender(*sets[0])), strict=True):
                result.copy_(again)

        return meter._Graph(replay, 1, 0, results)

    def _timed(self, work):
        work()
        return 0.1

    def _window(self, graph, seconds):
        return meter.Window(0.1, Reading(500.0, 1400.0, True), 1.0)


@contextlib.contextmanager
def open_runner():
    telemetry = types.SimpleNamespace(power_limit_watts=700.0, driver_version="1")
    yield runner.Runner(telemetry, Progress(disable=True))


def install(monkeypatch):
    """Random tensors and offsets that are asked for on the GPU are made on the CPU."""
    answers = {
        "memory_allocated": 5 << 30,
        "max_memory_allocated": 7 << 30,
        "mem_get_info": (70 << 30, 80 << 30),
        "get_device_properties": types.SimpleNamespace(L2_cache_size=1),
        **dict.fromkeys(("current_device", "reset_peak_memory_stats", "synchronize")),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    for name in ("randn", "empty", "tensor"):
        monkeypatch.setattr(torch, name, functools.partial(_on_the_cpu, getattr(torch, name)))
    monkeypatch.setattr(runner, "Meter", Meter)
    monkeypatch.setattr(machine, "has_hopper", lambda: True)
    monkeypatch.setattr(machine, "planning_card", lambda: H100)


def _on_the_cpu(factory, *arguments, device=None, **options):
    placed = {} if device in (None, "cuda") else {"device": device}
    return factory(*arguments, **placed, **options)
