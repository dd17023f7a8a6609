"""Attention's groups, shrunk, on a made-up card."""

import dataclasses
import math

import pytest

from hopper_gemm.bench.attention import commands, contenders
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.runtime import precompile
from perf import attention_bars, regression
from tests.bench import attention_peers, made_up

WORKS = attention_bars.WORKS


def shrunk(work):
    queries, keys = (min(length, 24 + length // 8192) for length in (work.shape.m, work.shape.n))
    return dataclasses.replace(
        work,
        shape=Shape(queries, keys, 16, batch=2),
        heads=2,
        key_heads=1,
        window=work.window and 5,
        shortest=work.shortest and 3,
    )


@pytest.fixture
def bars_of(monkeypatch):
    made_up.install(monkeypatch)
    attention_peers.install(monkeypatch)
    monkeypatch.setattr(precompile, "fill_cache", list)
    monkeypatch.setattr(
        attention_bars, "WORKS", {k: list(map(shrunk, v)) for k, v in WORKS.items()}
    )

    def run(group):
        with made_up.open_runner() as runner:
            return list(regression.GROUPS[group](runner))

    return run


@pytest.mark.parametrize("group", WORKS)
def test_a_group_gives_a_figure_for_each_bar(bars_of, group):
    bars = bars_of(group)
    assert len(bars) >= len(WORKS[group]) and all(0 < bar.figure < math.inf for bar in bars)


def test_every_group_can_be_planned_at_its_full_size():
    assert all(commands.kernels_of(works) for works in WORKS.values())


def test_the_other_peer_keeps_its_figure_when_the_baseline_fails(bars_of, monkeypatch):
    monkeypatch.setattr(contenders, "sdpa_kernel", None)
    figures = {bar.name.rpartition("over ")[2]: bar.figure for bar in bars_of("attention_256")}
    assert math.isnan(figures[contenders.CUDNN]) and figures[contenders.FLASH] == 1


@pytest.mark.parametrize("group", ["attention_memory", "attention_error"])
def test_a_wrong_result_misses_the_bars(bars_of, monkeypatch, group):
    right = contenders.ours
    monkeypatch.setattr(
        contenders, "ours", lambda work: lambda *x: [1.05 * y for y in right(work)(*x)]
    )
    assert not any(bar.holds for bar in bars_of(group))
