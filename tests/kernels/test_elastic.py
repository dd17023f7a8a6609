"""Elastic tiles, and the stores by vectors that they use. Exact on small integers."""

import dataclasses
import math
import random

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import Config
from hopper_gemm import epilogues as ep
from tests.helpers import (
    BF16,
    E4M3,
    FP16,
    FP32,
    assert_exact,
    assert_same,
    exact,
    integers,
    operands,
)
from tests.plan.strategies import CLUSTERS

pytestmark = pytest.mark.gpu
either_way = pytest.mark.parametrize("swap_ab", [False, True], ids=["upright", "swapped"])


@pytest.mark.quick
@either_way
def test_every_width(swap_ab):
    a, b = operands(520, 776, 200)
    for width in range(8, 257, 8):
        assert_exact(a, b, BF16, Config(width=width, swap_ab=swap_ab, cluster=(2, 2)))


@either_way
@pytest.mark.parametrize(
    ("tile", "dtype", "out_dtype"),
    [
        ({"tile_m": 128, "tile_n": 256}, BF16, BF16),
        ({"tile_m": 64, "tile_n": 128, "tile_k": 128}, BF16, FP32),
        ({"tile_m": 256, "tile_n": 192}, BF16, BF16),
        ({"tile_m": 192, "tile_n": 48, "tile_k": 32, "stages": 2}, FP16, FP16),
        ({"tile_m": 128, "tile_n": 192, "pingpong": True}, BF16, BF16),
        ({"tile_m": 128, "tile_n": 128}, FP32, FP32),
    ],
    ids=str,
)
def test_random_shapes_widths_and_schedules(tile, dtype, out_dtype, swap_ab):
    draw = random.Random(0)
    for _ in range(30):
        m, n, k = (math.ceil(2 ** draw.uniform(0, 11.3)) for _ in range(3))
        batch, stream_k = draw.choice([(), (), (3,)]), draw.random() < 0.6
        a = integers(*batch, m, 8 * math.ceil(k / 8), dtype=dtype)
        b = integers(*batch, a.shape[-1], 8 * math.ceil(n / 8), layout="t", dtype=dtype)
        config = Config(
            **tile,
            width=draw.randrange(8, tile["tile_n"] + 1, 8),
            swap_ab=swap_ab,
            cluster=draw.choice(CLUSTERS),
            stream_k=stream_k,
            max_splits=draw.choice([None, 2, 3, 7]) if stream_k else None,
        )
        if not hg.supports(a, b, config=config, out_dtype=out_dtype):
            config = dataclasses.replace(config, cluster=2)
        assert_exact(a, b, out_dtype, config)


@pytest.mark.parametrize(("layout", "swap_ab"), [("tt", False), ("nn", True)])
def test_the_operand_along_m_may_be_transposed(layout, swap_ab):
    for m, n in [(40, 48), (328, 1000), (1000, 328)]:
        config = Config(width=72, swap_ab=swap_ab, cluster=(2, 2))
        assert_exact(*operands(m, n, 200, layout), BF16, config)


@either_way
def test_a_result_whose_rows_are_not_whole_vectors(swap_ab):
    assert_exact(*operands(301, 203, 136), BF16, Config(width=72, swap_ab=swap_ab, cluster=2))


@pytest.mark.parametrize("out_dtype", [BF16, FP32], ids=str)
def test_a_swapped_tile_of_fixed_width_is_stored_by_columns(out_dtype):
    a, b = operands(333, 1000, 136)
    config = Config(tile_n=96, swap_ab=True, cluster=2)
    assert "columnstore" in hg.explain(a, b, out_dtype=out_dtype, config=config).kernel_name
    assert_exact(a, b, out_dtype, config)


@either_way
@pytest.mark.parametrize("tile_m", [128, 256])
def test_an_epilogue_in_place_reads_and_writes_each_element_once(tile_m, swap_ab):
    a, b = operands(333, 1000, 264)
    bias = integers(1000)
    for width, stream_k in [(8, False), (40, True), (104, False), (136, True), (192, False)]:
        stream = integers(333, 1000)
        want = (exact(a, b, torch.float64) + bias + stream).to(BF16)
        config = Config(
            tile_m=tile_m, tile_n=192, width=width, swap_ab=swap_ab, cluster=2, stream_k=stream_k
        )
        hg.matmul(a, b, epilogue=ep.Bias(bias) >> ep.Residual(stream), out=stream, config=config)
        assert_same(stream, want)


@pytest.mark.parametrize("tile", [{"tile_m": 128, "pingpong": True}, {"tile_m": 256}], ids=str)
def test_a_gate_pairs_the_two_slabs_of_a_swapped_tile(tile):
    draw = random.Random(0)
    for _ in range(20):
        m, n, k = (math.ceil(2 ** draw.uniform(0, top)) for top in (9.5, 8, 7))
        a, b = operands(m, 16 * n, 8 * k)
        bias, stream_k = integers(16 * n), draw.random() < 0.5
        config = Config(
            **tile,
            tile_n=192,
            width=draw.randrange(8, 193, 8),
            swap_ab=True,
            cluster=draw.choice(CLUSTERS),
            stream_k=stream_k,
        )
        epilogue = ep.Bias(bias) >> ep.Keep() >> ep.SwiGLU()
        got = hg.matmul(a, b, epilogue=epilogue, config=config)
        want = hg.matmul(a, b, epilogue=epilogue, config=Config(tile_n=128, cluster=None))
        assert_same(got, want)
        assert_same(got[1], (exact(a, b, torch.float64) + bias).to(BF16))


@either_way
def test_fp8_is_promoted_at_any_width(swap_ab):
    a, b = operands(333, 1000, 1040)
    for width in (8, 72, 136, 192):
        config = Config(tile_n=192, tile_k=128, width=width, swap_ab=swap_ab, cluster=2)
        assert_same(hg.scaled_mm(a.to(E4M3), b.to(E4M3), config=config), exact(a, b))
