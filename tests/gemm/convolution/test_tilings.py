"""Each kernel that the planner may choose for a convolution, on each kind of grid."""

import dataclasses

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm.gemm import memo
from hopper_gemm.plan.gemm import planner, tilings
from tests.helpers import assert_same
from tests.ops.convolution.layers import Layer

pytestmark = pytest.mark.gpu

RAGGED = Layer((5, 168, 27, 23), 328, (3, 2), 1, (1, 2), (2, 1))
GRIDS = [
    {"cluster": (1, 1)},
    {"cluster": (2, 2), "stream_k": True},
    {"cluster": (4, 2)},
    {"cluster": (1, 8), "stream_k": True, "max_splits": 2},
    {"cluster": (4, 4), "persistent": False},
]


@pytest.fixture(autouse=True)
def fresh_plans():
    memo.forget()
    yield
    memo.forget()


def assert_exact_on_each_grid(monkeypatch, layer, tiling):
    tensors = layer.tensors("cuda")
    exact = layer.with_gradients(layer.theirs, [x.cpu() for x in tensors], torch.float32)
    for grid in GRIDS:
        config = dataclasses.replace(tiling, **grid)
        if 8 * max(config.cluster) > min(config.tile_n, config.tile_k):  # too few lines to share
            continue
        monkeypatch.setattr(planner, "choose", lambda *_, config=config: config)
        memo.forget()
        got = layer.with_gradients(layer.ours, tensors)
        assert_same([x.cpu() for x in got], [x.to(got[0].dtype) for x in exact])


@pytest.mark.parametrize("swap_ab", [False, True])
@pytest.mark.parametrize("tiling", tilings._CONVOLUTION_TILINGS, ids=str)
def test_each_tiling_is_exact(monkeypatch, tiling, swap_ab):
    assert_exact_on_each_grid(monkeypatch, RAGGED, dataclasses.replace(tiling, swap_ab=swap_ab))


@pytest.mark.parametrize(
    "layer",
    [
        RAGGED._replace(stride=(2, 3)),
        RAGGED._replace(stride=(2, 3), channels_last=False),
        Layer((3, 112, 6, 9, 11), 240, (2, 3, 2), (2, 1, 2), 1, groups=2),
    ],
)
def test_strided_layers_are_exact_on_each_grid(monkeypatch, layer):
    assert_exact_on_each_grid(monkeypatch, layer, hg.Config(tile_n=128, pingpong=True))


def test_short_steps_are_exact_on_each_grid(monkeypatch):
    layer = RAGGED._replace(input=(5, 72, 27, 23), filters=96)
    assert_exact_on_each_grid(monkeypatch, layer, hg.Config(tile_n=128, tile_k=32, pingpong=True))


def test_an_image_gets_the_same_bits_in_any_batch_if_that_is_asked_for():
    x, weight, bias = map(torch.randn_like, RAGGED.tensors("cuda"))
    with hg.options(batch_invariant=True):
        assert_same(RAGGED.ours(x[2:3], weight, bias), RAGGED.ours(x, weight, bias)[2:3])
