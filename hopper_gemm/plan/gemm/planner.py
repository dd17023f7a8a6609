"""Chooses a config: the candidate that the cost model expects to be fastest."""

import dataclasses
import functools
import math

from hopper_gemm.plan.card import CLUSTER_SIZES, Card
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.gemm import cost
from hopper_gemm.plan.gemm.grid import most_cluster_splits, resident_workers
from hopper_gemm.plan.gemm.plan import UnsupportedError, spec_maker
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.staging import stage
from hopper_gemm.plan.gemm.tilings import TILINGS, adapted, models
from hopper_gemm.plan.integers import ceil_div

_STREAM_K_WAVES = 6  # past that, idle SMs in the last wave save as much energy as they cost time
_LONG_WAVES = 16  # past that, a partial last wave hardly counts
_LONG_CALL = 60  # microseconds of multiplying. In less, clusters of 16 cost more than they save.
_SNUG = 1.09  # time that a grid takes, over that with no tile or SM wasted
_STREAM_K_MARGIN = 1.01  # it takes a workspace, so it has to win clearly
_MOST_MODELS = 5  # that are searched for grids, to keep planning quick
_SHORTLIST = 5  # grids of each that the full model is asked about
_VARIETY = 0.02  # `ranked` marks each further grid of one tiling down by this much


# How a kernel is launched: the cluster's shape, real clusters, workers, and the most splits of K.
Grid = tuple[tuple[int, int], int, int, int]


def choose(
    problem: Problem, card: Card, max_sms: int | None = None, whole_k: bool = False
) -> Config:
    """The best config. `whole_k` rules Stream-K out."""
    widest = TILINGS[0]
    if (
        problem.program.block
        and 2 * problem.m * problem.n > card.sms * widest.tile_m * widest.tile_n
    ):
        return _for_blocks(problem, card, max_sms)
    best_time, best = math.inf, None
    promising = sorted(models(problem, card), key=lambda pair: pair[0].floor)
    for model, tiling in promising[:_MOST_MODELS]:
        if model.floor >= best_time:
            break
        for guess, grid in _grids(model, card, max_sms, whole_k)[:_SHORTLIST]:
            if guess < 1.05 * best_time and (time := _time(model, grid)) < best_time:
                best_time, best = time, (tiling, model.width, grid)
    if best is None:
        raise UnsupportedError(
            f"epilogue: its pieces together need runs of {problem.run} columns, which no tile "
            "holds. Use runs that divide one another."
        )
    return _config(*best)


def ranked(problem: Problem, card: Card, count: int) -> list[Config]:
    """The most promising configs."""
    scored = []
    for model, tiling in models(problem, card):
        times = sorted((_time(model, grid), grid) for _, grid in _grids(model, card))
        scored += [
            (time * (1 + _VARIETY * place), _config(tiling, model.width, grid))
            for place, (time, grid) in enumerate(times[:count])
        ]
    return [config for _, config in sorted(scored, key=lambda pair: pair[0])[:count]]


def tilings(problem: Problem, card: Card) -> list[Config]:
    """One config for each kernel that `choose` considers."""
    found = dict.fromkeys(tiling for _, tiling in models(problem, card))
    return [dataclasses.replace(tiling, cluster=None) for tiling in found]


def runs_in_a_tile(is_gated: bool, of_partners: bool) -> list[int]:
    """The runs of columns that an epilogue may tie together: every dtype has a tiling for them.

    A lane holds a pair of columns out of every 8, and must hold both of two partners.
    """
    tiles, step = (128, 48) if is_gated else (256, 96), 16 if of_partners else 8
    runs = [run for run in range(step, 257, step) if any(tile % run == 0 for tile in tiles)]
    return [2, *runs] if of_partners else runs


def _for_blocks(problem: Problem, card: Card, max_sms: int | None) -> Config:
    """The config for a quantised result: the widest tile, with K whole; for tall blocks, pairs."""
    operands = stage(problem)
    tiling = adapted(TILINGS[0], False, problem.dtype, problem.promotes)
    model = cost.Model(cost.Job.of(problem, operands), spec_maker(problem, operands)(tiling), card)
    least_rows = 2 if model.spec.epilogue.exchanges else 1
    grids = [grid for _, grid in _grids(model, card, max_sms, True, least_rows)]
    if not grids:  # a single row of tiles
        return dataclasses.replace(tiling, cluster=2)
    return _config(tiling, model.width, min(grids, key=functools.partial(_time, model)))


def _time(model: cost.Model, grid: Grid, margin: float = _STREAM_K_MARGIN) -> float:
    """The model's time for a grid, with a margin against Stream-K."""
    *_, max_splits = grid
    return model.time(*grid) * (margin if max_splits > 1 else 1)


@functools.lru_cache(maxsize=1024)
def _config(tiling: Config, width: int, grid: Grid) -> Config:
    """The config of this tiling on this grid, and at this width if it is elastic."""
    cluster, *_, max_splits = grid
    splits = max_splits if max_splits > 1 else None
    return dataclasses.replace(
        tiling,
        width=tiling.width and width,
        cluster=cluster,
        stream_k=splits is not None,
        max_splits=splits,
    )


def _grids(
    model: cost.Model,
    card: Card,
    max_sms: int | None = None,
    whole_k: bool = False,
    least_rows: int = 1,
) -> list[tuple[float, Grid]]:
    """The grids that could run the model's tiles, each with a guess at its time."""
    most_splits = 1 if whole_k else ceil_div(model.k_steps, 2)
    few_splits = math.isqrt(most_splits) + 1
    spec, grids, sms = model.spec, [], min(max_sms or card.sms, card.sms)
    is_long = model.multiplying > _LONG_CALL
    sizes = CLUSTER_SIZES if is_long else CLUSTER_SIZES[:-1]
    limits = least_rows, spec.b.max_multicast, spec.a.max_multicast
    for shapes, clusters, workers in _cluster_options(
        card, max_sms, sizes, spec.tile_m, model.width, *limits
    ):
        # Of the shapes of one size, the first that wastes the fewest tiles.
        counts = list(map(model.blocks, shapes))
        blocks = min(counts)
        cluster = shapes[counts.index(blocks)]
        if cluster[0] > model.tiles_m or cluster[1] > model.tiles_n:
            continue
        waves, remainder = divmod(blocks, workers)
        split_counts = {1}
        if remainder and waves < _STREAM_K_WAVES:
            # Equal splits share operands in L2; one split more puts every worker to use. The fixup
            # grows with the splits, so fewer may do better.
            even = min(workers // remainder, most_splits)
            split_counts = {1, even, min(even + 1, most_splits), min(even, few_splits)}
            in_cluster = most_cluster_splits(spec, card, cluster[0] * cluster[1], blocks)
            split_counts.add(min(even, in_cluster))
        for max_splits in split_counts:
            splits = min(max_splits, workers / remainder) if remainder else 0
            guess = model.guess(cluster, waves, splits)
            grids.append((guess, (cluster, clusters, workers, max_splits)))
        # Smaller clusters need more energy, and gain little time once few tiles and SMs are wasted.
        size, smallest = cluster[0] * cluster[1], 8 if waves >= _LONG_WAVES else 2
        if is_long and size <= smallest and blocks * sms < _SNUG * model.tiles * workers:
            break
    return sorted(grids)


@functools.cache
def _cluster_options(
    card: Card,
    max_sms: int | None,
    sizes: tuple[int, ...],
    tile_m: int,
    tile_n: int,
    least_rows: int,
    most_rows: int,
    most_cols: int,
) -> list[tuple[list[tuple[int, int]], int, int]]:
    """Each size of cluster that fits, largest first: its shapes, by L2 traffic, and workers."""
    options = []
    for size in reversed(sizes):
        shapes = [
            (rows, size // rows)
            for rows in sizes
            if least_rows <= rows <= min(size, most_rows) and size // rows <= most_cols
        ]
        shapes.sort(key=lambda shape: tile_m * shape[0] + tile_n * shape[1])
        clusters, workers = resident_workers(card, max_sms, size, hybrid=True)
        if shapes and clusters:
            options.append((shapes, clusters, workers))
    return options
