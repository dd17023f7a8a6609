"""The group `packed_error`, shrunk, on the CPU."""

import pytest
import torch

import hopper_gemm as hg
from perf import packed_bars, regression
from tests.bench import made_up


@pytest.fixture
def shrunk(monkeypatch):
    made_up.install(monkeypatch)
    monkeypatch.setattr(packed_bars, "fill_cache", list)
    monkeypatch.setattr(packed_bars, "_ERROR_WEIGHT", (256, 256))
    monkeypatch.setattr(packed_bars, "_ERROR_ROWS", (1, 16, 40))
    return lambda: list(regression.GROUPS["packed_error"](None))


def test_every_format_is_as_accurate_as_a_dense_product(shrunk):
    bars = shrunk()
    assert len(bars) == 5 and all(bar.holds and bar.figure > 0.5 for bar in bars)


@pytest.mark.parametrize("factor", [1.02, torch.nan])
def test_a_wrong_result_at_one_size_misses_every_bar(shrunk, monkeypatch, factor):
    right = hg.linear
    monkeypatch.setattr(hg, "linear", lambda x, w: right(x, w) * (factor if len(x) == 16 else 1))
    assert [bar.holds for bar in shrunk()] == [False] * 5


def test_its_kernels_are_known_ahead():
    names = " ".join(kernel.name for kernel in packed_bars.error_kernels())
    assert all(form in names for form in ("int4", "int8", "fp8", "mxfp4"))
