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
    meta,
    operands,
)
from tests.plan.strategies import CLUSTERS

either_way = pytest.mark.parametrize("swap_ab", [False, True], ids=["upright", "swapped"])


@pytest.mark.gpu
@pytest.mark.quick
@either_way
def test_every_width(swap_ab):
    a, b = operands(520, 776, 200)
    for width in range(8, 257, 8):
        assert_exact(a, b, BF16, Config(width=width, swap_ab=swap_ab, cluster=(2, 2)))


@pytest.mark.gpu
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


@pytest.mark.gpu
@either_way
def test_a_result_whose_rows_are_not_whole_vectors(swap_ab):
    assert_exact(*operands(301, 203, 136), BF16, Config(width=72, swap_ab=swap_ab, cluster=2))


@pytest.mark.gpu
@pytest.mark.parametrize("out_dtype", [BF16, FP32], ids=str)
def test_a_swapped_tile_of_fixed_width_is_stored_by_columns(out_dtype):
    a, b = operands(333, 1000, 136)
    config = Config(tile_n=96, swap_ab=True, cluster=2)
    assert "columnstore" in hg.explain(a, b, out_dtype=out_dtype, config=config).kernel_name
    assert_exact(a, b, out_dtype, config)


@pytest.mark.gpu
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


@pytest.mark.gpu
@either_way
def test_fp8_is_promoted_at_any_width(swap_ab):
    a, b = operands(333, 1000, 1040)
    for width in (8, 72, 136, 192):
        config = Config(tile_n=192, tile_k=128, width=width, swap_ab=swap_ab, cluster=2)
        assert_same(hg.scaled_mm(a.to(E4M3), b.to(E4M3), config=config), exact(a, b))


def test_every_width_is_one_kernel_and_narrow_ones_get_more_stages():
    plans = [hg.explain(*meta(999, 4096, 4096), config=Config(width=x)) for x in (8, 136, 256)]
    assert len({plan.kernel_name for plan in plans}) == 1
    for plan, stages in zip(plans, (12, 6, 4), strict=True):
        assert f"with {stages} stages" in str(plan)


@pytest.mark.parametrize("epilogue", [ep.SwiGLU(), ep.RowMax()], ids=str)
def test_what_needs_a_whole_tile_is_refused(epilogue):
    support = hg.supports(*meta(512, 512, 512), epilogue=epilogue, config=Config(width=136))
    assert not support and "Drop width" in support.reason


def test_a_width_is_refused_where_it_cannot_run():
    a, b = meta(512, 512, 512)
    assert "change swap_ab" in hg.supports(a, b.contiguous(), config=Config(width=136)).reason
    assert hg.supports(a, b.contiguous(), config=Config(width=136, swap_ab=True))
    atomic = Config(width=136, stream_k=True, atomic=True)
    assert "Drop atomic" in hg.supports(a, b, config=atomic).reason
    assert (
        "smaller tile_n" in hg.supports(*meta(512, 512, 512, FP32), config=Config(width=8)).reason
    )
    with pytest.raises(ValueError, match="at most tile_n, which is 128"):
        Config(tile_n=128, width=136)
