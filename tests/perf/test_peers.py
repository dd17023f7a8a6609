"""The choice of each peer's best configuration, with a stand-in for the card and for the peers."""

import math
import sys

import pytest

from hopper_gemm.bench.results import Case, Measurement, Results
from hopper_gemm.bench.runner import BASELINE
from perf import peer_bars, peers
from perf.bar import OURS
from perf.peers import cutlass_build, heat
from perf.peers.optional import MissingPeerError
from perf.peers.variant import Variant


class StatedTimes:
    """A runner whose contenders return their own time, and may raise what the meter catches."""

    def __init__(self):
        self.results = Results({})

    def run(self, case, workload, contenders, method):
        for name, contender in contenders.items():
            try:
                seconds = contender()
                result = Measurement(name, seconds=seconds, tflops=1 / seconds, ratio=1 / seconds)
            except ValueError as error:
                result = Measurement(name, error=str(error))
            case.measurements.append(result)
        self.results.cases.append(case)
        return case

    def gemm(self, gemm, configs, method, rivals):
        contenders = {BASELINE: lambda: 1.0, OURS: lambda: 0.5, **rivals}
        return self.run(Case(gemm.shape, gemm.dtype, method.mode, []), gemm, contenders, method)


def fails():
    raise KeyError("no such tile")


def missing():
    raise MissingPeerError("install it")


def test_missing_peers_are_named_and_skipped(monkeypatch, tmp_path, capsys):
    for name in ("quack.gemm_interface", "triton"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setenv(cutlass_build.HEADERS_VARIABLE, str(tmp_path))
    assert heat.entrants(peers.TUNABLE) == {}
    assert peers.installed.__wrapped__() == {}
    said = capsys.readouterr().err
    assert all(f"{peer} is skipped" in said for peer in ("CUTLASS", "QuACK", "Triton"))
    assert "pip install quack-kernels" in said


def test_each_peers_fastest_meets_ours_and_failures_are_survived(monkeypatch, capsys):
    field = {
        "Mixed": lambda: {"slow": lambda: 3.0, "bad": fails, "fast": lambda: 2.0},
        "Ahead": lambda: {"only": lambda: 0.25},
        "Failing": lambda: {"bad": fails},
        "Broken": fails,
        "Absent": missing,
    }
    monkeypatch.setattr(peer_bars, "TUNABLE", field)
    monkeypatch.setattr(peer_bars, "fill_cache", lambda kernels: 0)
    runner = StatedTimes()
    bars = list(peer_bars.peers(runner))
    assert [bar.figure for bar in bars] == pytest.approx(
        [2, 4, 0.5, math.nan, math.nan] * 3, nan_ok=True
    )
    assert [bar.holds for bar in bars] == [True, True, False, False, False] * 3
    kept = [[result.contender for result in case.measurements] for case in runner.results.cases]
    assert kept == [[BASELINE, OURS, "Mixed (fast)", "Ahead (only)"]] * 3
    said = capsys.readouterr().err
    assert "Mixed (bad): failed: refused: 'no such tile'" in said
    assert "Broken failed" in said
    assert "Absent is skipped: install it" in said


def test_cutlass_is_built_once_and_a_failed_build_is_not_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("HOPPER_GEMM_CACHE_DIR", str(tmp_path))
    nvcc = tmp_path / "nvcc"
    nvcc.write_text('#!/bin/sh\nfor last; do :; done\necho "$@" > "$last"\n')
    nvcc.chmod(0o755)
    toolchain = cutlass_build.Toolchain(str(nvcc), tmp_path, "one")
    variant = Variant(64, 256, 2, 1, pingpong=True)
    library = cutlass_build.build(toolchain, variant)
    assert (
        "-DTILE_M=64 -DTILE_N=256 -DCLUSTER_M=2 -DCLUSTER_N=1 -DPINGPONG=1" in library.read_text()
    )
    nvcc.write_text(nvcc.read_text() + "exit 1\n")
    assert cutlass_build.build(toolchain, variant) == library
    with pytest.raises(RuntimeError, match="nvcc failed"):
        cutlass_build.build(toolchain._replace(digest="two"), variant)
    assert list(tmp_path.rglob("*.so")) == [library]
