"""Where elastic tiles lie, by the very functions that the kernel traces."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hopper_gemm as hg
from hopper_gemm import Config
from hopper_gemm import epilogues as ep
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.gemm.elastic import slice_lines, slice_start
from hopper_gemm.plan.gemm.plan import make_plan
from hopper_gemm.plan.gemm.schedule import Tile
from hopper_gemm.plan.gemm.spec import BY_COLUMNS, BY_ROWS
from hopper_gemm.plan.integers import ceil_div
from tests.helpers import E4M3, FP32, meta, problem_for

sizes = st.integers(1, 700) | st.integers(1, 90).map(lambda count: 8 * count)


@settings(max_examples=200)
@given(sizes, sizes, st.sampled_from([64, 128, 192]), st.integers(1, 24), st.booleans())
def test_one_tile_stores_each_element_and_has_multiplied_it(m, n, height, eights, swap_ab):
    config = Config(tile_m=height, tile_n=192, width=8 * eights, swap_ab=swap_ab, cluster=None)
    plan = make_plan(problem_for(*meta(m, n, 64)), config, H100)
    elastic, result = plan.arguments().elastic, plan.problem.out.layout
    stores = torch.zeros(result.rows, result.cols)
    for row in range(ceil_div(result.rows, height) + 1):  # a cluster's tiles may lie outside
        for col in range(ceil_div(result.cols, elastic.width) + 1):
            tile = Tile(row, col, 0, 0)
            (top, left), window = elastic.corner(tile, height), elastic.window(tile, height, result)
            rows = slice(max(top, window.top), min(top + elastic.a_reach, window.bottom))
            cols = slice(max(left, window.left), min(left + elastic.b_reach, window.right))
            stores[rows, cols] += 1
            assert (
                top + elastic.a_reach <= result.rows and left + elastic.b_reach <= result.cols + 1
            )
            assert {BY_ROWS: left, BY_COLUMNS: top}.get(plan.spec.store, 0) % 8 == left % 2 == 0
    assert (stores == 1).all()


@pytest.mark.parametrize("ctas", [1, 2, 4, 8, 16])
def test_slices_start_on_swizzle_patterns_and_cover_just_the_lines_in_reach(ctas):
    for reach in range(1, 257):
        lines = slice_lines(reach, ctas)
        starts = [slice_start(index, lines, reach) for index in range(ctas)]
        assert all(start % 8 == 0 for start in starts)
        assert {start + line for start in starts for line in range(lines)} == set(range(reach))


def test_every_width_is_one_kernel_and_narrow_ones_get_more_stages():
    plans = [hg.explain(*meta(999, 4096, 4096), config=Config(width=x)) for x in (8, 136, 256)]
    assert len({plan.kernel_name for plan in plans}) == 1
    for plan, stages in zip(plans, (12, 6, 4), strict=True):
        assert f"with {stages} stages" in str(plan)


@pytest.mark.parametrize("shape", [(272, 7168, 2048), (272, 8192, 28672), (520, 5120, 5120)])
def test_the_planner_fits_tiles_to_the_rows_and_to_one_wave(shape):
    plan = hg.explain(*meta(*shape))
    tiles = ceil_div(shape[0], plan.config.width) * ceil_div(shape[1], plan.config.tile_m)
    assert plan.config.swap_ab and 110 <= tiles <= H100.sms
    assert -shape[0] % plan.config.width <= 8


@pytest.mark.parametrize("epilogue", [ep.SwiGLU(), ep.RowMax()], ids=str)
def test_what_needs_a_whole_tile_is_refused(epilogue):
    support = hg.supports(*meta(512, 512, 512), epilogue=epilogue, config=Config(width=136))
    assert not support and "Drop width" in support.reason


def test_gates_and_fp8_get_elastic_tiles():
    gated = hg.explain(*meta(272, 14336, 4096), epilogue=ep.SwiGLU()).config
    assert gated.swap_ab and gated.width
    assert hg.explain(*meta(272, 7168, 4096, E4M3)).config.width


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
