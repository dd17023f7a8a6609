"""The groups of experts' bars, at tiny sizes, on a made-up card where all calls take as long."""

import dataclasses
import sys
import types

import pytest
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import hopper_gemm as hg
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import WrongResultError
from perf import expert_bars
from perf.expert_steps import BlockScaled, TrainedLayer
from tests.bench import made_up

pytestmark = pytest.mark.cardless

LAYER = TrainedLayer("tiny", tokens=96, experts=8, top_k=2, width=64, hidden=32, device="cpu")


@pytest.fixture
def figures(monkeypatch):
    """Runs a group. A contender that fails, or fails its check, leaves a NaN."""
    made_up.install(monkeypatch)
    monkeypatch.setattr(expert_bars, "fill_cache", list)
    monkeypatch.setattr(expert_bars, "_PRODUCTS", [Shape(200, 256, 384, name="tiny", groups=3)])
    monkeypatch.setattr(expert_bars, "_QWEN", dataclasses.replace(LAYER, name="many", top_k=4))
    monkeypatch.setattr(expert_bars, "_MIXTRAL", LAYER)

    def run(group):
        with made_up.open_runner() as runner:
            return [bar.figure for bar in group(runner)]

    return run


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        (expert_bars.grouped, [1] * 7),
        (expert_bars.grouped_float8, [1]),
        (expert_bars.expert_layers, [1] * 4),
        (expert_bars.expert_decoding, [0.5] * 10),
        (expert_bars.expert_scaling, [0.1, 1]),
    ],
)
def test_every_contender_passes_its_check(figures, group, expected):
    assert figures(group) == pytest.approx(expected, rel=0.01)


def test_quack_gets_offsets_from_zero_for_the_right_axis(figures, monkeypatch):
    def gemm(a, b, out, config, cu_seqlens_m=None, cu_seqlens_k=None):
        offsets = cu_seqlens_m if b.dim() == 3 else cu_seqlens_k
        out.copy_(functional.grouped_mm(a, b, offs=offsets[1:]))

    quack = types.SimpleNamespace(gemm_tuned=types.SimpleNamespace(fn=gemm), GemmConfig=dict)
    for name in ("quack.gemm_interface", "quack.gemm_config"):
        monkeypatch.setitem(sys.modules, name, quack)
    assert figures(expert_bars.grouped_peers) == [1] * 3


def test_a_missing_quack_is_named_and_skipped(figures, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "quack.gemm_interface", None)
    assert figures(expert_bars.grouped_peers) == []
    assert "QuACK is skipped" in capsys.readouterr().err


def test_the_dense_gemms_have_the_layers_flops():
    with FlopCounterMode(display=False) as counter:
        LAYER.dense_gemms()()
    assert counter.get_total_flops() == LAYER.flops


def test_the_check_catches_one_lost_pair_in_every_result():
    tensors = LAYER.new_tensors()
    expected, ids = LAYER.expected(tensors), tensors[3].clone()
    ids.view(-1)[(expected[-1] * tensors[4]).argmax()] = -1  # one whose weight matters
    for result, right in zip(LAYER.ours(*tensors[:3], ids, *tensors[4:]), expected, strict=True):
        with pytest.raises(WrongResultError):
            LAYER.check(result, right)


def test_the_check_catches_another_groups_scales():
    gemm = BlockScaled(Shape(200, 256, 384, groups=3), device="cpu")
    tensors = gemm.new_tensors()
    with pytest.raises(WrongResultError):
        gemm.check(gemm.ours(*tensors[:-1], tensors[-1].flip(0)), *gemm.expected(tensors))


def test_a_further_saved_tensor_shows(monkeypatch):
    moe = hg.moe
    monkeypatch.setattr(hg, "moe", lambda *tensors: moe(*tensors).square())
    assert LAYER.saved_share() > 1.2
