"""The very functions that the kernel traces, run on plain integers."""

import dataclasses
import itertools
from collections import defaultdict

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hopper_gemm import Config
from hopper_gemm.epilogues import SwiGLU
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.gemm import planner
from hopper_gemm.plan.gemm.plan import MAX_WORKSPACE_BYTES, UnsupportedError, make_plan
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.schedule import CtaCoord, Launch
from hopper_gemm.plan.gemm.spec import MAX_SPLIT_TILES
from hopper_gemm.plan.integers import Divisor, ceil_div
from hopper_gemm.plan.layout import View
from tests.helpers import CARDS, meta, problem_for
from tests.plan.strategies import CLUSTERS, configs

CLUSTERS += [(4, 4), (2, 8), (16, 1), (1, 16)]


def problem_of(m, n, k, a_batch=(), b_batch=(), dtype="bfloat16"):
    a, b = View.contiguous((*a_batch, m, k)), View.contiguous((*b_batch, k, n))
    return Problem.of(dtype, dtype, a, [b])


@st.composite
def problems(draw):
    sizes = st.integers(1, 300) | st.integers(300, 5000)
    batches = draw(st.sampled_from([((), ()), ((), ()), ((3,), (3,)), ((2, 1), (3,))]))
    dtype = draw(st.sampled_from(["bfloat16", "bfloat16", "float32"]))
    return problem_of(draw(sizes), draw(sizes), draw(st.integers(1, 2500)), *batches, dtype=dtype)


def assert_sound(plan):
    """Each tile's K steps are taken once, and the splits of a tile are summed where they should."""
    schedule, spec, problem = plan.schedule, plan.spec, plan.problem
    steps, fixups = defaultdict(list), defaultdict(list)
    for launch in plan.launches:
        assert schedule.block_m % launch.cluster_m == schedule.block_n % launch.cluster_n == 0
        size = launch.cluster_m * launch.cluster_n * launch.cluster_k.value
        assert size <= 16 and launch.workers % launch.cluster_k.value == 0
        grid = map(range, (launch.workers, schedule.block_m, schedule.block_n))
        for worker, row, col in itertools.product(*grid):
            cta = CtaCoord(launch.first_worker + worker, row, col)
            work_range = schedule.work_range(cta.worker)
            for index in range(work_range.work_tiles):
                work = schedule.work_tile(work_range, index)
                tile = schedule.tile(work.block, cta)
                assert min(*work_range, *work, *tile[:-1]) >= 0
                walked = [work.k_step(step) for step in range(work.steps)]
                steps[tile] += walked
                if spec.promotes:
                    early = [step for step in walked if step < schedule.first_promoted]
                    assert walked[: work.unpromoted] == early
                if (
                    launch.cluster_k.value > 1
                ):  # a cluster's layers have one tile's splits, in order
                    split = schedule.fixup(work_range, work.block, cta)
                    assert work_range.work_tiles == 1 and split.splits == launch.cluster_k.value
                    assert (work.block, split.own) == divmod(worker, split.splits)
                    assert spec.sums_fit_stages and plan.workspace_bytes == 0
                elif work.is_split:
                    fixups[tile].append(schedule.fixup(work_range, work.block, cta))

    rows, cols = ceil_div(problem.m, spec.out_rows), ceil_div(problem.n, plan.out_cols)
    inside = {tile[:-1] for tile in steps if tile.row < rows and tile.col < cols}
    assert inside == set(
        itertools.product(*map(range, (rows, cols, *plan.arguments().matrices[0].batches)))
    )
    every_step = list(range(ceil_div(plan.operands.k, spec.tile_k)))
    assert all(sorted(taken) == every_step for taken in steps.values())

    slots, counters = [], []
    for splits in fixups.values():
        assert len({split._replace(own=0) for split in splits}) == 1
        assert sorted(split.own for split in splits) == list(range(splits[0].splits))
        counters.append(splits[0].counter)
        ordered = [split.first_slot + split.own * split.slot_stride for split in splits]
        slots += [splits[0].counter] if spec.atomic else ordered
    assert len(set(slots)) == len(slots) and len(set(counters)) == len(counters)
    assert max(counters, default=0) < MAX_SPLIT_TILES
    needed = (max(slots, default=-1) + 1) * spec.tile_m * spec.tile_n * 4
    assert needed <= plan.workspace_bytes <= MAX_WORKSPACE_BYTES


def ctas(plan):
    return sum(x.workers for x in plan.launches) * plan.schedule.block_m * plan.schedule.block_n


@settings(max_examples=300)
@given(problems(), configs(), st.sampled_from(CARDS))
def test_any_config_covers_each_step_once(problem, config, card):
    try:
        plan = make_plan(problem, config, card)
    except UnsupportedError:
        assume(False)
    assert_sound(plan)
    if config.persistent and not config.workers:
        assert ctas(plan) <= min(card.sms, config.sms or card.sms)


@settings(max_examples=200)
@given(problems(), st.sampled_from(CARDS), st.none() | st.integers(1, 140))
def test_the_planners_choice_covers_each_step_once(problem, card, max_sms):
    config = planner.choose(problem, card, max_sms)
    plan = make_plan(problem, dataclasses.replace(config, sms=max_sms), card)
    assert_sound(plan)
    is_capped = max_sms is not None and max_sms < card.sms
    assert ctas(plan) <= (max_sms if is_capped else card.sms * plan.spec.ctas_per_sm)


@pytest.mark.parametrize(
    ("n", "cluster", "splits", "cluster_k"),
    [
        (4096, None, 2, 2),
        (1024, (1, 2), 7, 1),  # 8 clusters of 14 would not fit
        (1024, None, 4, 4),
        (896, (1, 2), 7, 7),
        (2048, None, 4, 1),  # nor would 32 of 4
        (1920, None, 3, 3),
    ],
)
def test_equal_splits_meet_in_a_cluster_where_all_clusters_fit(n, cluster, splits, cluster_k):
    config = Config(tile_m=64, tile_n=64, cluster=cluster, stream_k=True, max_splits=splits)
    plan = make_plan(problem_of(64, n, 4096), config, H100)
    assert plan.launches[0].cluster_k.value == cluster_k
    assert (plan.workspace_bytes == 0) == (cluster_k > 1)
    assert_sound(plan)


@settings(max_examples=60)
@given(st.integers(1, 700), st.integers(1, 400), st.integers(1, 24), st.booleans())
def test_a_swapped_gate_covers_each_step_once(m, eights, width_eights, stream_k):
    problem = problem_for(*meta(m, 16 * eights, 1000), SwiGLU())
    tiling = Config(tile_n=192, width=8 * width_eights, pingpong=True, swap_ab=True)
    assert_sound(make_plan(problem, dataclasses.replace(tiling, stream_k=stream_k), H100))


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
@pytest.mark.parametrize("stream_k", [False, True])
def test_the_hybrid_launch_fits_each_card(card, stream_k):
    plan = make_plan(problem_of(5000, 4200, 700), Config(stream_k=stream_k), card)
    assert_sound(plan)
    assert card.sms - 8 < ctas(plan) <= card.sms
    eights = [
        launch.workers for launch in plan.launches if launch.cluster_m * launch.cluster_n == 8
    ]
    assert sum(eights) == card.capacity(8)


@pytest.mark.parametrize("config", [Config(sms=116), Config(sms=128), Config(sms=116, cluster=2)])
def test_under_a_cap_only_a_pairs_own_second_launch_starts_early(config):
    *firsts, last = make_plan(problem_of(8192, 8192, 8192), config, H100).launches
    assert all(launch.lets_next_start for launch in firsts)
    assert not last.lets_next_start


def test_both_launches_of_the_hybrid_share_one_supertile():
    plan = make_plan(problem_of(8192, 8192, 8192), Config(), H100)
    one = Divisor.of(1)
    eights, pairs = Launch(0, 15, 4, 2, one, 64, 16, 1), Launch(15, 1, 2, 1, one, 128, 32, 1)
    assert plan.launches == (eights, pairs)
    assert plan.workspace_bytes == 0
    corners = []
    for wave in range(16):
        blocks = [
            plan.schedule.work_tile(plan.schedule.work_range(w), wave).block for w in range(16)
        ]
        tiles = [plan.schedule.tile(block, CtaCoord(0, 0, 0)) for block in blocks]
        [corner] = {(tile.row * 128 // 2048, tile.col * 256 // 2048) for tile in tiles}
        corners.append(corner)
    assert corners[:6] == [(0, 0), (0, 1), (0, 2), (0, 3), (1, 3), (1, 2)]


def test_a_config_forces_the_number_of_workers():
    config = Config(cluster=None, stream_k=True, workers=7)
    plan = make_plan(problem_of(1024, 512, 4096), config, H100)
    assert (ctas(plan), plan.schedule.whole_blocks, plan.schedule.split_blocks) == (7, 14, 2)


@given(st.integers(0, 2**31 - 1) | st.just(2**31 - 1), st.integers(1, 2**31 - 1))
def test_division_by_multiplication_is_exact_and_fits_64_bits(numerator, value):
    divisor = Divisor.of(value)
    for n in (numerator, max(0, numerator // value * value - 1)):
        assert divisor.divmod(n) == divmod(n, value)
    assert divisor.multiplier * numerator < 2**63
