"""Chooses a config: the candidate that the cost model expects to be fastest.

Asking the model about every candidate would take milliseconds. So each tiling and width gets a
quick guess, with K whole and with K split, and only the most promising are tried on a few grids.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hopper_gemm.plan.card import Card
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.gemm import cost, group_planner
from hopper_gemm.plan.gemm.grid import Grid, most_cluster_splits, resident_workers
from hopper_gemm.plan.gemm.plan import UnsupportedError, spec_maker
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.staging import stage
from hopper_gemm.plan.gemm.tilings import TILINGS, adapted, models
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.packed import planner as packed_planner

# Those of one size stand together, and the first wins a tie.
_CLUSTERS = [(1, 1), (1, 2), (2, 1), (1, 4), (2, 2), (4, 1), (2, 4), (4, 2), (1, 8), (8, 1)]
_LONG_CLUSTERS = [(4, 4), (2, 8), (8, 2), (1, 16), (16, 1), (4, 2), (2, 4)]  # at the power limit
_LONG_CLUSTERS += [(2, 2), (1, 4), (4, 1), (2, 1), (1, 2), (1, 1)]
_LONG_CALL = 60  # microseconds of multiplying. In less, clusters of 16 cost more than they save.
_UNEVEN_CALL = 15  # and in less than this, so do splits of unequal length
_STREAM_K_WAVES = 6  # past that, idle SMs in the last wave save as much energy as they cost time
_WASTE = 1.15  # a cluster that takes so many times the waves of lone CTAs is not tried
_MOST_GRIDS = 24  # that the model is asked about, to keep planning quick
_VARIETY = 0.02  # `ranked` marks each further grid of one tiling and width down by this much


class _Option(NamedTuple):
    """A tiling at one width, with K whole or split."""

    guess: float
    model: cost.Model
    tiling: Config
    splits: int  # the most


class _Cover(NamedTuple):
    """How clusters of one shape cover the tiles, and how many of them the card runs at once."""

    cluster: tuple[int, int]
    clusters: int  # real ones
    workers: int
    blocks: int


def choose(
    problem: Problem, card: Card, max_sms: int | None = None, whole_k: bool = False
) -> Config:
    """The best config. `whole_k` rules out all that would change the order of a sum."""
    if problem.packed:
        return packed_planner.ranked(problem, card, max_sms, whole_k)[0]
    if problem.grouping:
        return _first(group_planner.ranked(problem, card, max_sms), problem)
    widest = TILINGS[0]
    if (
        problem.program.block
        and 2 * problem.m * problem.n > card.sms * widest.tile_m * widest.tile_n
    ):
        return _for_blocks(problem, card, max_sms)
    best_time, best, tried = math.inf, None, 0
    options = _options(problem, card, max_sms, whole_k)
    for guess, model, tiling, splits in sorted(options, key=operator.itemgetter(0)):
        if guess >= best_time or tried >= _MOST_GRIDS:
            break
        covers = _shortlist(model, splits, _covers(model, splits, card, max_sms))
        for grid in _grids(model, splits, card, covers):
            tried += 1
            if (time := model.time(grid)) < best_time:
                best_time, best = time, (tiling, model.width, grid)
    return _first([_config(*best, card.sms)] if best else [], problem)


def ranked(problem: Problem, card: Card, count: int) -> list[Config]:
    """The most promising configs."""
    if problem.packed:
        return packed_planner.ranked(problem, card)[:count]
    if problem.grouping:
        return group_planner.ranked(problem, card)[:count]
    scored = []
    for _, model, tiling, splits in _options(problem, card):
        grids = _grids(model, splits, card, _covers(model, splits, card))
        times = sorted((model.time(grid), grid) for grid in grids)
        scored += [
            (time * (1 + _VARIETY * place), _config(tiling, model.width, grid, card.sms))
            for place, (time, grid) in enumerate(times[:count])
        ]
    scored.sort(key=operator.itemgetter(0))
    return list(dict.fromkeys(config for _, config in scored))[:count]


def tilings(problem: Problem, card: Card) -> list[Config]:
    """One config for each kernel that `choose` considers, at its widest."""
    if problem.packed:
        return list(packed_planner.tilings(problem.swapped()))
    if problem.grouping:
        found = group_planner.ranked(problem, card)
    else:
        found = [tiling for _, tiling in models(problem, card)]
    return list(dict.fromkeys(dataclasses.replace(tiling, cluster=None) for tiling in found))


def runs_in_a_tile(is_gated: bool, of_partners: bool) -> list[int]:
    """The runs of columns that an epilogue may tie together: every dtype has a tiling for them.

    A lane holds a pair of columns out of every 8, and must hold both of two partners.
    """
    tiles, step = (128, 48) if is_gated else (256, 96), 16 if of_partners else 8
    runs = [run for run in range(step, 257, step) if any(tile % run == 0 for tile in tiles)]
    return [2, *runs] if of_partners else runs


def _first(configs: list[Config], problem: Problem) -> Config:
    if not configs:
        raise UnsupportedError(
            f"epilogue: its pieces together need runs of {problem.run} columns, which no tile "
            "holds. Use runs that divide one another."
        )
    return configs[0]


def _for_blocks(problem: Problem, card: Card, max_sms: int | None) -> Config:
    """The config for a quantised result: the widest tile, with K whole; for tall blocks, pairs."""
    operands = stage(problem)
    tiling = adapted(TILINGS[0], False, problem.dtype, problem.promotes)
    model = cost.Model(cost.Job.of(problem, operands), spec_maker(problem, operands)(tiling), card)
    covers = _covers(model, 1, card, max_sms, 2 if model.spec.epilogue.exchanges else 1)
    grids = list(_grids(model, 1, card, covers))
    if not grids:  # a single row of tiles
        return dataclasses.replace(tiling, cluster=2)
    return _config(tiling, model.width, min(grids, key=model.time), card.sms)


def _options(
    problem: Problem, card: Card, max_sms: int | None = None, whole_k: bool = False
) -> Iterator[_Option]:
    sms = min(max_sms or card.sms, card.sms)
    for model, tiling in models(problem, card, whole_k):
        yield _Option(model.guess(sms, 1), model, tiling, 1)
        waves, remainder = divmod(model.tiles, sms)
        if whole_k or not remainder or waves >= _STREAM_K_WAVES or model.k_steps < 2:
            continue
        most = min(sms / remainder, model.k_steps)
        if most < 2 and model.tensor_time < _UNEVEN_CALL:
            continue
        # The fixup grows with the splits, so fewer may do better; above all, within a cluster.
        few = math.isqrt(model.k_steps // 2) + 2
        in_cluster = max(2, most_cluster_splits(model.spec, card, 1, model.tiles))
        counts = {min(most, x) for x in (most, few, in_cluster)}
        guess, splits = min((model.guess(sms, x), x) for x in counts)
        yield _Option(guess, model, tiling, math.ceil(splits))


def _covers(
    model: cost.Model, splits: int, card: Card, max_sms: int | None = None, least_rows: int = 1
) -> Iterator[_Cover]:
    """The clusters that are worth trying: with K whole, or else in up to so many `splits`."""
    spec, tiles_m, tiles_n = model.spec, model.tiles_m, model.tiles_n
    sms, is_long = min(max_sms or card.sms, card.sms), model.tensor_time > _LONG_CALL
    most_rows = tiles_m if spec.is_elastic else min(tiles_m, spec.b.max_multicast)
    most_cols = tiles_n if spec.is_elastic else min(tiles_n, spec.a.max_multicast)
    most_waves = _WASTE * (ceil_div(model.tiles, sms) if splits == 1 else max(1, model.tiles / sms))
    for (rows, cols), clusters, workers in _launches(card, max_sms, is_long):
        if least_rows <= rows <= most_rows and cols <= most_cols:
            blocks = ceil_div(tiles_m, rows) * ceil_div(tiles_n, cols) * model.job.batch
            if blocks <= most_waves * workers or rows * cols <= least_rows:
                yield _Cover((rows, cols), clusters, workers, blocks)
    if splits == 1 and model.doubles_up(sms) and sms == card.sms:
        yield _Cover((1, 1), 2 * sms, 2 * sms, model.tiles)


def _shortlist(model: cost.Model, splits: int, covers: Iterable[_Cover]) -> Iterator[_Cover]:
    """One shape for each size of cluster: that which takes the fewest waves, and then loads least.

    Each cluster can split K in several ways, so a long call tries those in its two largest sizes.
    """

    def burden(cover: _Cover) -> tuple[int, float]:
        (rows, cols), _, workers, blocks = cover
        work = ceil_div(blocks, workers) if splits == 1 else blocks
        return work, model.spec.tile_m / cols + model.width / rows

    sizes = itertools.groupby(covers, lambda cover: (math.prod(cover.cluster), cover.workers))
    count = 2 if splits > 1 and model.tensor_time > _LONG_CALL else None
    return (min(shapes, key=burden) for _, shapes in itertools.islice(sizes, count))


def _grids(model: cost.Model, splits: int, card: Card, covers: Iterable[_Cover]) -> Iterator[Grid]:
    """The grids of these clusters: with K whole, or else in up to so many `splits`."""
    for cluster, clusters, workers, blocks in covers:
        if splits == 1:
            yield cluster, clusters, workers, 1
        elif remainder := blocks % workers:
            # Equal splits share operands in L2; one split more puts every worker to use.
            even = min(workers // remainder, splits)
            in_cluster = most_cluster_splits(model.spec, card, math.prod(cluster), blocks)
            counts = {even, min(even, in_cluster)}
            if even == 1 or (even < splits and model.tensor_time > _UNEVEN_CALL):
                counts.add(even + 1)
            yield from ((cluster, clusters, workers, x) for x in counts if x > 1)


@functools.cache
def _launches(
    card: Card, max_sms: int | None, is_long: bool
) -> list[tuple[tuple[int, int], int, int]]:
    """Each shape of cluster that fits the card, with its real clusters and its workers."""
    shapes = _LONG_CLUSTERS if is_long else _CLUSTERS
    counts = [resident_workers(card, max_sms, math.prod(x), hybrid=True) for x in shapes]
    return [(shape, *count) for shape, count in zip(shapes, counts, strict=True) if count[0]]


@functools.lru_cache(maxsize=1024)
def _config(tiling: Config, width: int, grid: Grid, sms: int) -> Config:
    """The config of this tiling on this grid, and at this width if it is elastic."""
    cluster, _, workers, max_splits = grid
    return dataclasses.replace(
        tiling,
        width=tiling.width and width,
        cluster=cluster,
        stream_k=max_splits > 1,
        max_splits=max_splits if max_splits > 1 else None,
        workers=workers if workers > sms else None,
    )
