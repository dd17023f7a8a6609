"""Stream-K whose splits meet in a cluster's shared memory."""

import dataclasses
import math
import random

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import Config
from hopper_gemm import epilogues as ep
from tests.helpers import BF16, E4M3, FP32, assert_exact, assert_same, exact, integers, operands

pytestmark = pytest.mark.gpu


def is_in_cluster(a, b, config):
    explanation = hg.explain(a, b, config=config)
    return explanation.workspace_bytes == 0 and "Stream-K" in str(explanation)


@pytest.mark.parametrize(
    ("tiling", "dtype"),
    [
        (Config(tile_m=128, tile_n=256), BF16),
        (Config(tile_m=128, tile_n=192, width=72, pingpong=True, swap_ab=True), BF16),
        (Config(tile_m=192, tile_n=192, width=136, swap_ab=True), BF16),
        (Config(tile_m=64, tile_n=128, width=40, tile_k=128), BF16),
        (Config(tile_m=64, tile_n=16, tile_k=128, stages=5, swap_ab=True), BF16),
        (Config(tile_m=64, tile_n=32, tile_k=32, presplit=False), FP32),
    ],
    ids=str,
)
def test_random_shapes_clusters_and_splits(tiling, dtype):
    draw, runs = random.Random(0), 0
    for _ in range(2000):
        m, n, k = (math.ceil(2 ** draw.uniform(0, top)) for top in (9, 7, 9))
        a, b = operands(m, 8 * n, 8 * k, dtype=dtype)
        cluster = draw.choice([(1, 1), (1, 1), (2, 1), (1, 2), (2, 2), (4, 2)])
        config = dataclasses.replace(
            tiling, cluster=cluster, stream_k=True, max_splits=draw.randint(2, 8)
        )
        if hg.supports(a, b, config=config) and is_in_cluster(a, b, config):
            assert_exact(a, b, config=config)
            runs += 1
        if runs == 25:
            break
    assert runs == 25


@pytest.mark.quick
@pytest.mark.parametrize("splits", [2, 3, 5, 8])
def test_the_bits_are_those_of_the_workspace(splits):
    a, b = (torch.randn(*shape, device="cuda").to(BF16) for shape in [(192, 8192), (8192, 256)])
    near, far = (
        Config(tile_m=64, tile_n=64, cluster=cluster, stream_k=True, max_splits=splits)
        for cluster in (None, 16)
    )
    assert is_in_cluster(a, b, near) and not is_in_cluster(a, b, far)
    want = hg.matmul(a, b, out_dtype=FP32, config=far)
    for _ in range(20):
        assert_same(hg.matmul(a, b, out_dtype=FP32, config=near), want)


def test_an_epilogue_and_fp8_see_the_whole_sum():
    a, b = operands(100, 520, 4112)
    bias, stream = integers(520), integers(100, 520)
    config = Config(tile_n=128, tile_k=128, width=104, cluster=(1, 2), stream_k=True, max_splits=4)
    assert is_in_cluster(a, b, config)
    want = (exact(a, b, torch.float64) + bias + stream).to(BF16)
    hg.matmul(a, b, epilogue=ep.Bias(bias) >> ep.Residual(stream), out=stream, config=config)
    assert_same(stream, want)
    assert_same(hg.scaled_mm(a.to(E4M3), b.to(E4M3), config=config), exact(a, b))
