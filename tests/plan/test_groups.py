"""The table of a grouped product and its schedule, run on plain integers."""

import dataclasses
import itertools
from collections import Counter
from typing import NamedTuple

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import hopper_gemm as hg
from hopper_gemm import epilogues as ep
from hopper_gemm.gemm import planning
from hopper_gemm.gemm.request import Operand, Request
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.gemm import groups, planner
from hopper_gemm.plan.gemm.groups import COLUMNS, DEPTH, MAX_LINES, ROWS
from hopper_gemm.plan.gemm.plan import UnsupportedError, make_plan
from hopper_gemm.plan.gemm.schedule import CtaCoord
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.layout import Layout
from tests.helpers import BF16, CARDS, E4M3, FP32
from tests.plan.strategies import configs

SIZES = st.lists(st.just(0) | st.integers(1, 9) | st.integers(1, 2500), min_size=1, max_size=12)
AXES = st.sampled_from([ROWS, DEPTH])


class Table(NamedTuple):
    entries: list

    def length(self):
        return len(self.entries)

    def entry(self, index):
        assert index >= 0
        return self.entries[index]


def table_of(plan, bounds):
    """As the kernel makes it: each group by itself."""
    sizes, axis, found = plan.groups, plan.table_spec.axis, {}
    for group, (begin, end) in enumerate(bounds):
        assert sizes.is_sound(begin, end)
        first = sum(
            sizes.entries(axis, stop - start)
            for other, (start, stop) in enumerate(bounds)
            if sizes.precedes(axis, other, stop - start, group, end - begin)
        )
        for index in range(sizes.entries(axis, end - begin)):
            assert first + index not in found
            found[first + index] = sizes.entry(axis, group, begin, end, first, index)
    assert len(found) <= groups.most_entries(axis, sizes.groups, sizes.lines, sizes.unit.value)
    return Table([found[index] for index in range(len(found))])


def problem_of(axis, count, lines, first, second, dtype=BF16, gathered="", epilogue=None):
    def new(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    if axis == ROWS:
        a, b = Operand(new(lines, first)), Operand(new(count, second, first).mT)
    else:
        a, b = Operand(new(lines, first).T), Operand(new(lines, second))
    if gathered:
        (a if gathered == "a" else b).index = new(lines, dtype=torch.int32)
    request = Request.with_epilogue(a, b, epilogue or ep.base.Chain(()))
    request.offs = new(count, dtype=torch.int32)
    return planning.problem_of(request)


def work_of(plan, table):
    """Each CTA's work tiles, with their tiles."""
    dense = plan.schedule
    schedule = groups.SCHEDULES[plan.spec.group_axis](dense, table)
    for launch in plan.launches:
        grid = map(range, (launch.workers, dense.block_m, dense.block_n))
        for worker, row, col in itertools.product(*grid):
            cta = CtaCoord(launch.first_worker + worker, row, col)
            work_range = schedule.work_range(cta.worker)
            for index in range(work_range.work_tiles):
                work = schedule.work_tile(work_range, index)
                assert not work.is_split
                yield work, schedule.tile(work.block, cta)


def assert_sound(plan, sizes):
    """Each line of each group meets each tile once, with all of the other axis."""
    spec, problem = plan.spec, plan.problem
    bounds = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))
    table, height, cols = table_of(plan, bounds), spec.tile_m, ceil_div(problem.n, spec.out_cols)
    if spec.group_axis == COLUMNS:
        height, cols = spec.tile_n, ceil_div(problem.m, spec.out_rows)
    got, records = Counter(), {}
    for work, tile in work_of(plan, table):
        if spec.group_axis == COLUMNS:
            tile = tile._replace(row=tile.col, col=tile.row)
        span, steps = tile.span, sorted(map(work.k_step, range(work.steps)))
        assert span.end == bounds[tile.inner_batch][1] and tile.outer_batch == 0
        if spec.group_axis == DEPTH:
            assert span.begin == bounds[tile.inner_batch][0]
            assert steps == list(range(ceil_div(span.end - span.begin, spec.tile_k)))
            top, bottom = tile.row * spec.tile_m, problem.m
        else:
            assert steps == list(range(plan.operands.k_steps(spec.tile_k)))
            top, bottom = span.begin + tile.row * height, span.end
            assert records.setdefault(span.a_records + tile.row, top) == top
            across = plan.schedule.blocks_n * plan.schedule.block_n
            assert span.b_records == tile.inner_batch * across or spec.group_axis == COLUMNS
        if top < bottom and tile.col < cols:
            got[tile.inner_batch, top, tile.col] += 1
    rows = bounds if spec.group_axis != DEPTH else [(0, problem.m)] * len(bounds)
    assert got == {
        (group, top, col): 1
        for group, (begin, end) in enumerate(rows)
        for top, col in itertools.product(range(begin, end, height), range(cols))
    }
    assert sorted(records) == list(range(len(records)))  # of block scales


@settings(max_examples=200)
@given(AXES, SIZES, st.integers(0, 300), st.integers(1, 900), configs(), st.sampled_from(CARDS))
def test_any_config_covers_each_group_once(axis, sizes, spare, width, config, card):
    assume(sum(sizes) + spare)
    dense_only = {"width": None, "stream_k": False, "persistent": True}
    config = dataclasses.replace(config, **dense_only, atomic=False, max_splits=None)
    try:
        plan = make_plan(problem_of(axis, len(sizes), sum(sizes) + spare, 200, width), config, card)
    except UnsupportedError:
        assume(False)
    assert_sound(plan, sizes)


@settings(max_examples=200)
@given(
    st.sampled_from(
        [
            *itertools.product([ROWS], [BF16, FP32, E4M3], [""]),
            *itertools.product([ROWS], [BF16, E4M3], "a"),
            *itertools.product([DEPTH], [BF16], ["", "a", "b"]),
            (DEPTH, FP32, ""),
        ]
    ),
    SIZES.filter(sum),
    st.tuples(st.integers(1, 60), st.integers(1, 60)),
    st.sampled_from(CARDS),
    st.none() | st.integers(1, 140),
)
def test_the_planners_choice_covers_each_group_once(kind, sizes, widths, card, max_sms):
    axis, dtype, gathered = kind
    problem = problem_of(axis, len(sizes), sum(sizes), *(16 * x for x in widths), dtype, gathered)
    config = dataclasses.replace(planner.choose(problem, card, max_sms), sms=max_sms)
    assert_sound(make_plan(problem, config, card), sizes)


def test_along_k_the_longest_groups_come_first():
    plan = make_plan(problem_of(DEPTH, 4, 900, 64, 64), hg.Config(), H100)
    table = table_of(plan, [(0, 100), (100, 700), (700, 700), (700, 800)])
    assert [entry.group for entry in table.entries] == [1, 0, 3, 2]


@pytest.mark.parametrize("bounds", [(5, 4), (0, 901), (0, 2**32 - 1)])
def test_offsets_that_fall_or_pass_the_end_are_unsound(bounds):
    plan = make_plan(problem_of(ROWS, 4, 900, 64, 64), hg.Config(), H100)
    assert plan.groups.is_sound(900, 900) and not plan.groups.is_sound(*bounds)


@given(st.integers(1, MAX_LINES), st.integers(-5000, 4095), st.integers(1, 2**26))
def test_a_clipped_map_has_each_row_in_its_place_and_none_past_the_end(end, distance, pitch):
    row, layout = max(0, end + distance), groups.clippable(Layout(end, 8, 8 * pitch, 1))
    line, batch = groups.clipped(row, end)
    assert 0 <= line < 2**31 and all(map(range.__contains__, map(range, layout.batches), batch))
    assert (line < layout.rows) == (row < end)
    strides = [layout.row_stride, *layout.batch_strides]
    assert all(0 < 4 * stride < 2**40 and stride % 8 == 0 for stride in strides)  # as TMA needs
    assert sum(map(int.__mul__, (line, *batch), strides)) % 2**64 == row * 8 * pitch


def test_decoding_gets_short_tiles_that_fill_the_card():
    problem = problem_of(ROWS, 128, 8, 2048, 1536, gathered="a", epilogue=ep.SwiGLU())
    config = planner.choose(problem, H100)
    assert config.tile_m == 64 and 8 * 1536 // config.tile_n > 0.9 * H100.sms


@pytest.mark.parametrize("cluster", [(1, 1), (2, 4)])
def test_the_packed_scales_have_a_record_for_every_tile_of_every_group(cluster):
    def new(*shape, dtype=FP32):
        return torch.empty(shape, dtype=dtype, device="meta")

    a, b = Operand(new(900, 256, dtype=E4M3), new(900, 2)), new(5, 384, 256, dtype=E4M3).mT
    request = Request(a, Operand(b, new(5, 3, 2).mT), offs=new(5, dtype=torch.int32))
    config = hg.Config(tile_n=128, tile_k=128, cluster=cluster)
    plan = make_plan(planning.problem_of(request), config, H100)
    (of_a, of_b), sizes = plan.packing.sources, plan.packing.groups
    assert (of_a.run, of_b.run, sizes.stride) == (1, 128, 6)
    table = table_of(plan, [(0, 1), (1, 258), (258, 258), (258, 771), (771, 900)])
    for _, tile in work_of(plan, table):
        row, col = tile.span.a_records + tile.row, tile.span.b_records + tile.col
        assert (row + 1) * of_a.record <= of_a.target.pitch
        assert (col + 1) * of_b.record <= of_b.target.pitch
        assert divmod(col, sizes.tiles_n) == (tile.inner_batch, tile.col)
        band = table.entry(row // sizes.block_m)
        assert (
            band.begin + (row - band.first * sizes.block_m) * 128
            == tile.span.begin + tile.row * 128
        )
