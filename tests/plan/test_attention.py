"""Attention's schedules, run on `int` as the kernels trace them."""

import collections
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hopper_gemm.plan.attention import planner, spec
from hopper_gemm.plan.attention.mask import UNBOUNDED, Sequence, Window
from hopper_gemm.plan.attention.schedule import Order, first_slot
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.hardware import WGMMA_ROWS

SIDES = st.sampled_from([UNBOUNDED, 0]) | st.integers(0, 300)


def problem_of(sequences, kind, heads, size, window):
    queries, keys = ([getattr(x, name) for x in sequences] for name in ("queries", "keys"))
    total = sum if kind == spec.PACKED else max
    lengths = spec.Lengths(len(sequences), total(queries), total(keys), 0)
    known = "bfloat16", kind, lengths, (max(queries), max(keys)), *heads, *size, window
    return planner.Problem(*known, spec.Scale(1.0, 0.0), spec.Scores())


@st.composite
def cases(draw):
    """A problem, and its sequences."""
    kind, sequences = draw(st.sampled_from([spec.BOUNDED, spec.PACKED])), []
    queries, keys = draw(st.integers(1, 4) | st.integers(1, 1100)), draw(st.integers(1, 1100))
    begins = 0, 0
    for number in range(draw(st.integers(1, 3))):
        first, end = sorted(draw(st.sampled_from([0, keys]) | st.integers(0, keys)) for _ in "ab")
        diagonal = draw(st.sampled_from([0, keys - queries]) | st.integers(-300, 300))
        sequences.append(
            Sequence(number, begins[0], queries, begins[1], keys, first, end, diagonal)
        )
        if kind == spec.PACKED:
            begins = begins[0] + queries, begins[1] + keys
            queries, keys = draw(st.integers(0, 400)), draw(st.integers(0, 400))
    heads = draw(st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2), (4, 1)]))
    size, window = draw(st.sampled_from([64, 128, 256])), Window(draw(SIDES), draw(SIDES))
    return problem_of(sequences, kind, heads, (size, size), window), sequences


def locator(problem, sequences, size, field):
    def locate(entry, slot):
        if problem.sequences != spec.PACKED:
            return sequences[entry], slot * size.value
        firsts = [(first_slot(getattr(x, field), x.number, size), x) for x in sequences]
        first, sequence = max(pair for pair in firsts if pair[0] <= slot)
        return sequence, (slot - first) * size.value

    return locate


def seen(window, sequence):
    keys = np.arange(sequence.keys)
    ahead = keys - np.arange(sequence.queries)[:, None] - sequence.diagonal
    is_real = (sequence.first_key <= keys) & (keys < sequence.end_key)
    return (-window.left <= ahead) & (ahead <= window.right) & is_real


def counters(problem, sequences):
    return [np.zeros((problem.heads, x.queries, x.keys), np.int8) for x in sequences]


def assert_each_pair_once(problem, sequences, visits):
    for sequence, counts in zip(sequences, visits, strict=True):
        assert (counts[:, seen(problem.window, sequence)] == 1).all()


@given(st.integers(1, 20), st.integers(1, 40), st.integers(0, 50), st.booleans())
def test_tickets_name_each_place_once_and_a_units_slots_in_order(slots, units, section, is_banded):
    order, of_unit = Order.of(slots, units, section, is_banded), collections.defaultdict(list)
    for slot, unit in map(order.place, range(order.tickets)):
        of_unit[unit].append(slot)
    assert of_unit == {unit: list(range(slots)) for unit in range(units)}


@settings(max_examples=40)
@given(cases())
def test_the_intervals_are_the_mask(case):
    window, sequence = case[0].window, case[1][0]
    by_query, by_key = np.zeros((2, sequence.queries, sequence.keys), bool)
    for rows, interval in ((by_query, window.keys_of), (by_key.T, window.queries_of)):
        for index, row in enumerate(rows):
            row[list(range(*interval(sequence, index, index)))] = True
    assert (by_query == seen(window, sequence)).all() and (by_key == by_query).all()


@settings(max_examples=150)
@given(cases(), st.sampled_from([None, 16]))
def test_forward_visits_each_pair_once_and_stores_each_row_once(case, max_sms):
    problem, sequences = case
    kernel, sizes = planner.forward(problem, H100, max_sms)
    schedule, visits = sizes.schedule, counters(problem, sequences)
    assert schedule.rows.value * schedule.heads <= kernel.consumers * WGMMA_ROWS
    stores = [np.zeros((schedule.splits.value, problem.heads, x.queries), int) for x in sequences]
    locate = locator(problem, sequences, schedule.cluster_rows, "query_begin")
    for ticket in range(schedule.order.tickets):
        tiles = [schedule.tile(ticket, rank, locate) for rank in range(sizes.cluster)]
        heads = {(x.head + n) // problem.group for x in tiles for n in range(schedule.heads)}
        assert len(heads) == len({(x.steps, x.key, x.sequence) for x in tiles}) == 1
        for steps, head, query, key, split, sequence in tiles:
            own = np.s_[head : head + schedule.heads, query : query + schedule.rows.value]
            visits[sequence.number][own][..., key : key + steps * kernel.tile_keys] += 1
            stores[sequence.number][split][own] += steps > 0
    assert_each_pair_once(problem, sequences, visits)
    assert all((counts == 1).all() for counts in stores)


@settings(max_examples=150)
@given(cases(), st.sampled_from([None, 16]))
def test_backward_visits_each_pair_once_and_waits_only_for_earlier_tickets(case, max_sms):
    problem, sequences = case
    kernel, sizes = planner.backward(problem, H100, max_sms)
    schedule, visits, marks, stored = sizes.schedule, counters(problem, sequences), {}, []
    locate, rows = locator(problem, sequences, schedule.tile_keys, "key_begin"), kernel.step_queries
    for ticket in range(schedule.order.tickets):
        tile = schedule.tile(ticket, locate)
        number, keys = tile.sequence.number, slice(tile.key, tile.key + kernel.tile_keys)
        if tile.key >= tile.sequence.keys:
            assert tile.steps == 0
            continue
        stored.append((number, tile.head, tile.key))
        for query_tile, head in (schedule.step(tile, step) for step in range(tile.steps)):
            assert 0 <= query_tile * rows < tile.sequence.queries
            assert head // problem.group == schedule.parts.floor(tile.head)
            assert marks.get((number, head, query_tile), 0) == schedule.turn(tile, query_tile)
            marks[number, head, query_tile] = schedule.mark(tile)
            visits[number][head, query_tile * rows : (query_tile + 1) * rows, keys] += 1
    assert_each_pair_once(problem, sequences, visits)
    heads = range(schedule.heads.value)
    tiles = (
        itertools.product([x.number], heads, range(0, x.keys, kernel.tile_keys)) for x in sequences
    )
    assert sorted(stored) == list(itertools.chain(*tiles))


@pytest.mark.parametrize("queries", [1, 500])
@pytest.mark.parametrize("mask_dtype", ["", "bool"])
def test_every_head_size_leaves_room_for_two_stages(queries, mask_dtype):
    sequences = [Sequence(0, 0, queries, 0, 500, 0, 500, 0)]
    for sizes in itertools.product(range(64, 257, 64), repeat=2):
        problem = problem_of(sequences, spec.DENSE, (1, 1), sizes, Window())
        problem = problem._replace(scores=spec.Scores(mask_dtype=mask_dtype))
        assert planner.forward(problem, H100)[0].stages >= 2, sizes
