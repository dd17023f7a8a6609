"""Chooses a config: the candidate that the cost model expects to be fastest."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from hopper_gemm.plan.card import CLUSTER_SIZES, Card
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.dtypes import FLOAT8_MAX, ITEM_BYTES
from hopper_gemm.plan.gemm import cost
from hopper_gemm.plan.gemm.outputs import epilogue_spec
from hopper_gemm.plan.gemm.plan import UnsupportedError, check_sizes, resident_workers, spec_maker
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.gemm.staging import Operands, stage
from hopper_gemm.plan.hardware import CORE_LINES
from hopper_gemm.plan.integers import ceil_div, round_up
from hopper_gemm.plan.program import PLAIN

# Each is one kernel to compile, so the list is short.
_TILINGS = [
    Config(tile_m=128, tile_n=256),
    Config(tile_m=128, tile_n=192, pingpong=True),
    Config(tile_m=256, tile_n=192),
    Config(tile_m=64, tile_n=64, tile_k=128),
]
# For a server's rows, which seldom fill whole tiles and waves. Each serves every width.
_ELASTIC_ROWS = range(17, 2561)
_ELASTIC_TILINGS = [
    Config(tile_m=128, tile_n=192, width=192, pingpong=True),
    Config(tile_m=64, tile_n=128, width=128, tile_k=128),
]
_FILLING_TILINGS = [  # in their place, for the other problems
    Config(tile_m=128, tile_n=128, pingpong=True),
    Config(tile_m=192, tile_n=192),
    Config(tile_m=128, tile_n=224),
    Config(tile_m=128, tile_n=96),
    Config(tile_m=64, tile_n=128),
]
_LARGEST_TILING = Config(tile_m=256, tile_n=208)  # it loads the least, and fits powers of two
# For decode. Its stages take under half of an SM, so the next call can start beside them.
_NARROW_TILING = Config(tile_m=64, tile_n=16, tile_k=128, stages=5)
_HEAVY_EPILOGUES_SUMS = 128  # the most that a thread can hold beside one
_STREAM_K_WAVES = 6  # past that, idle SMs in the last wave save as much energy as they cost time
_LONG_WAVES = 16  # past that, a partial last wave hardly counts
_LONG_CALL = 60  # microseconds of multiplying. In less, clusters of 16 cost more than they save.
_SNUG = 1.09  # time that a grid takes, over that with no tile or SM wasted
_STREAM_K_MARGIN = 1.01  # it takes a workspace, so it has to win clearly
_THRIFTY_MARGIN = 1.05  # the same, for a problem that saves memory
_MOST_MODELS = 5  # that are searched for grids, to keep planning quick
_SHORTLIST = 5  # grids of each that the full model is asked about
_VARIETY = 0.02  # `ranked` marks each further grid of one tiling down by this much


# How a kernel is launched: the cluster's shape, real clusters, workers, and the most splits of K.
Grid = tuple[tuple[int, int], int, int, int]


def choose(
    problem: Problem, card: Card, max_sms: int | None = None, whole_k: bool = False
) -> Config:
    """The best config. `whole_k` rules Stream-K out."""
    widest = _TILINGS[0]
    if (
        problem.program.block
        and 2 * problem.m * problem.n > card.sms * widest.tile_m * widest.tile_n
    ):
        return _for_blocks(problem, card, max_sms)
    best_time, best = math.inf, None
    margin = _THRIFTY_MARGIN if problem.saves_memory else _STREAM_K_MARGIN
    models = sorted(_models(problem, card), key=lambda pair: pair[0].floor)
    for model, tiling in models[:_MOST_MODELS]:
        if model.floor >= best_time:
            break
        for guess, grid in _grids(model, card, max_sms, whole_k)[:_SHORTLIST]:
            if guess < 1.05 * best_time and (time := _time(model, grid, margin)) < best_time:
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
    for model, tiling in _models(problem, card):
        times = sorted((_time(model, grid), grid) for _, grid in _grids(model, card))
        scored += [
            (time * (1 + _VARIETY * place), _config(tiling, model.width, grid))
            for place, (time, grid) in enumerate(times[:count])
        ]
    return [config for _, config in sorted(scored, key=lambda pair: pair[0])[:count]]


def tilings(problem: Problem, card: Card) -> list[Config]:
    """One config for each kernel that `choose` considers."""
    found = dict.fromkeys(tiling for _, tiling in _models(problem, card))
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
    tiling = _adapted(_TILINGS[0], False, problem.dtype, problem.promotes)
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


def _models(problem: Problem, card: Card) -> Iterator[tuple[cost.Model, Config]]:
    """Each tiling that can run the problem, with a cost model for each width that is worth one."""
    operands = stage(problem)
    check_sizes(problem)
    run = problem.run
    for swaps, group in _groups(problem, operands).items():
        oriented = problem.swapped() if swaps else problem
        staged = (
            Operands(problem.b_dtype or operands.dtype, operands.b[0], (operands.a,))
            if swaps
            else operands
        )
        job, spec_for = cost.Job.of(oriented, staged), spec_maker(oriented, staged)
        for tiling in group:
            if tiling is _LARGEST_TILING and not _suits_largest_tiling(problem, staged):
                continue
            tiling = _adapted(tiling, swaps, problem.dtype, problem.promotes)
            spec = spec_for(tiling)
            if spec.epilogue.is_heavy and spec.sums > _HEAVY_EPILOGUES_SUMS:
                continue
            if spec.accumulator_registers > spec.max_accumulator_registers or spec.stages < 2:
                continue
            widths = _widths(job, spec, run, card) if spec.is_elastic else [spec.tile_n]
            for width in widths:
                if (run == 1 and not problem.stack) or problem.fits_tiles(width // len(problem.b)):
                    yield cost.Model(job, spec, card, width), tiling


def _groups(problem: Problem, operands: Operands) -> dict[bool, list[Config]]:
    """The tilings to try, by whether they swap the operands."""
    groups: dict[bool, list[Config]] = {False: [], True: []}
    epilogue = epilogue_spec(problem)
    if problem.m in _ELASTIC_ROWS and problem.can_be_elastic and ITEM_BYTES[problem.dtype] == 2:
        groups[False] += _ELASTIC_TILINGS if operands.b[0].k_major else []
        # Swapped, an epilogue would read its matrices an item at a time.
        if problem.can_swap and operands.a.k_major and not epilogue.matrix_inputs:
            groups[True] += _ELASTIC_TILINGS
    # A stack rules out most widths, and a heavy epilogue the larger elastic tile.
    needs_filling = problem.stack or epilogue.is_heavy or not any(groups.values())
    fixed = [*_TILINGS, *(_FILLING_TILINGS if needs_filling else [])]
    if not problem.can_swap:
        return {False: fixed + groups[False]}
    # Wide tiles lie so that the output's rows are contiguous, and narrow ones along its short side.
    layout, shortest = problem.out.layout, min(problem.m, problem.n)
    groups[layout.row_stride < layout.col_stride and shortest > 1] += [*fixed, _LARGEST_TILING]
    if shortest <= _NARROW_TILING.tile_n:
        groups[problem.m < problem.n].append(_NARROW_TILING)
    return {swaps: group for swaps, group in groups.items() if group}


def _widths(job: cost.Job, spec: GemmSpec, run: int, card: Card) -> list[int]:
    """Widths that part N evenly: into the fewest tiles, or into as many as fill whole waves."""
    down, step = ceil_div(job.m, spec.tile_m) * job.batch, math.lcm(CORE_LINES, run)
    fewest = ceil_div(job.n, max(step, spec.tile_n // step * step))
    most = ceil_div(down * fewest, card.sms) * card.sms // down
    # Clusters need a multiple of their own width, and Stream-K can halve each tile of half a wave.
    counts = {fewest, most, most // 2 * 2, most // 4 * 4, card.sms // (2 * down)}
    widths = {round_up(ceil_div(job.n, count), step) for count in counts if count >= fewest}
    return sorted(width for width in widths if width <= spec.tile_n)


def _suits_largest_tiling(problem: Problem, operands: Operands) -> bool:
    """Whether the largest tiling is worth a model.

    It has no registers for an epilogue or a wider result, and would load a B that is not K-major 32
    bytes at a time.
    """
    is_16_bit = ITEM_BYTES[problem.dtype] == ITEM_BYTES[problem.out_dtype] == 2
    return is_16_bit and problem.program == PLAIN and operands.b[0].k_major


@functools.cache
def _adapted(tiling: Config, swaps: bool, dtype: str, promotes: bool) -> Config:
    """A tiling for 16-bit types, adapted to this dtype and orientation."""
    if dtype in FLOAT8_MAX:
        # One consumer's additions hide behind the other's WGMMAs, which taking turns would spoil.
        stages = None if tiling.stages is None else 2 * tiling.stages
        pingpong = tiling.pingpong and not promotes
        return dataclasses.replace(
            tiling, swap_ab=swaps, tile_k=128, stages=stages, pingpong=pingpong
        )
    # Split fp32 rounds once a K step. With one step size, its bits do not depend on the tiling.
    depths = {"float32": 64, "tfloat32": tiling.tile_k // 2}
    return dataclasses.replace(tiling, swap_ab=swaps, tile_k=depths.get(dtype, tiling.tile_k))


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
