"""A convolution's launches, run on an emulated card."""

import math

import pytest
import torch

from hopper_gemm.gemm import memo
from tests.gemm.convolution import emulation
from tests.helpers import BF16, assert_same, integers, with_gradients
from tests.ops.convolution.layers import LAYERS, VIEWS, random_layer


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    yield emulation.install(monkeypatch)
    memo.forget()


@pytest.mark.parametrize("layer", [*LAYERS, *range(120)])
def test_the_launches_give_exact_results(layer, launched):
    layer = LAYERS[layer] if layer in LAYERS else random_layer(layer)
    layer.assert_exact(layer.tensors("cpu"))
    assert launched


@pytest.mark.parametrize("name", ["3x3", "pointwise", "groups", "odd sizes, contiguous"])
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides_are_exact(name, view):
    x, weight, bias = LAYERS[name].tensors("cpu")
    residual = LAYERS[name].ours(x, weight).sign()
    LAYERS[name].assert_exact([*map(VIEWS[view], (x, weight)), bias, VIEWS[view](residual)])


@pytest.mark.parametrize("shape", [(3, 128, 1, 1), (14, 1), (3, 1, 1, 15), ()])
def test_a_residual_broadcasts(shape):
    layer = LAYERS["3x3"]
    layer.assert_exact([*layer.tensors("cpu"), integers(*shape, device="cpu")])


@pytest.mark.parametrize("name", ["groups", "narrow groups", "depthwise", "3 channels"])
def test_a_nan_stays_in_its_group_and_its_windows(name):
    layer = LAYERS[name]
    x, weight, _ = layer.tensors("cpu")
    x[0, -1, 0, 0] = math.nan
    want = with_gradients(layer.theirs, [x, weight], torch.float64)
    assert_same(with_gradients(layer.ours, [x, weight]), [each.to(BF16) for each in want])


@pytest.mark.parametrize(
    ("name", "unfolds"),
    [
        ("3x3", [True] * 3),
        ("strided", [True] * 6),
        ("groups", [True] * 3),
        ("3x3x3", [True] * 3),
        ("pointwise", [False] * 3),
    ],
)
def test_the_fast_path_launches_only_products(name, unfolds, launched):
    LAYERS[name].with_gradients(LAYERS[name].ours, LAYERS[name].tensors("cpu"))
    assert [kernel.unfolding is not None for kernel in launched] == unfolds


@pytest.mark.parametrize("name", ["patches", "tubes"])
def test_a_patch_embedding_is_a_plain_product(name, launched):
    LAYERS[name].ours(*LAYERS[name].tensors("cpu"))
    assert [x.unfolding for x in launched if x.name.startswith("gemm")] == [None]
