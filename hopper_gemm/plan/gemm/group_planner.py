"""Chooses the config of a grouped product, whose groups' sizes the host never sees.

It asks the cost model about a batch of equal matrices with as much work as uneven groups have.
"""

import dataclasses
import math
import operator
from collections.abc import Iterator

from hopper_gemm.plan.card import Card
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.gemm import cost
from hopper_gemm.plan.gemm.grid import resident_workers
from hopper_gemm.plan.gemm.groups import DEPTH, used_groups
from hopper_gemm.plan.gemm.plan import check_sizes, spec_maker
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.gemm.staging import stage
from hopper_gemm.plan.gemm.tilings import adapted, has_room
from hopper_gemm.plan.integers import ceil_div

_TILINGS = [
    Config(tile_m=128, tile_n=256),
    Config(tile_m=128, tile_n=192, pingpong=True),
    Config(tile_m=128, tile_n=128, pingpong=True),
]
# For decoding, where the weights' bytes are all that counts, and their tiles must fill one wave.
_FEW_ROWS_TILINGS = [Config(tile_m=64, tile_n=width, tile_k=128) for width in (128, 96, 64)]
_TALL_TILING = Config(tile_m=256, tile_n=128)  # a gathered B is not multicast, so it is narrow
_SPLITTING_TILINGS = [  # split ahead, fp32's terms would lie one after another along K
    Config(tile_m=128, tile_n=128, tile_k=32, presplit=False),
    Config(tile_m=128, tile_n=96, tile_k=32, presplit=False),
]

_FEW_ROWS = 256  # of an average group
_ROW_CLUSTERS = [(2, 8), (2, 4), (2, 2), (1, 4), (2, 1), (1, 2), (1, 1)]
# A group ends half a block short, on average, so it must have several. Beside a gathered A, only a
# taller block can share anything.
_FEWEST_BLOCKS, _FEWEST_GATHERED_BLOCKS = 16, 3
_DEPTH_CLUSTERS = [(4, 4), (2, 8), (8, 2), (4, 2), (2, 4), (2, 2), (4, 1), (1, 4)]
_DEPTH_CLUSTERS += [(2, 1), (1, 2), (1, 1)]


def ranked(problem: Problem, card: Card, max_sms: int | None = None) -> list[Config]:
    """Every candidate, the most promising first."""
    check_sizes(problem)
    timed = sorted(_timed(problem, card, max_sms), key=operator.itemgetter(0))
    return [dataclasses.replace(tiling, cluster=cluster) for _, tiling, cluster in timed]


def _timed(
    problem: Problem, card: Card, max_sms: int | None
) -> Iterator[tuple[float, Config, tuple[int, int]]]:
    for tiling in _tilings(problem):
        problem = problem._replace(presplit=tiling.presplit)
        operands = stage(problem)
        spec = spec_maker(problem, operands)(tiling)
        if not (has_room(spec) and problem.fits_tiles(spec.out_cols)):
            continue
        whole, models = cost.Job.of(problem, operands), {}
        for rows, cols in _clusters(problem, spec):
            if rows not in models:
                models[rows] = cost.Model(_typical(problem, whole, spec, rows), spec, card)
            clusters, workers = resident_workers(card, max_sms, rows * cols, hybrid=True)
            if clusters and cols <= models[rows].tiles_n:
                time = models[rows].time(((rows, cols), clusters, workers, 1))
                yield time, tiling, (rows, cols)


def _tilings(problem: Problem) -> list[Config]:
    assert problem.grouping is not None
    axis, gathered = problem.grouping
    if axis == DEPTH and problem.dtype == "float32":
        return _SPLITTING_TILINGS
    tilings = [_TALL_TILING, _TILINGS[-1]] if gathered == "b" else list(_TILINGS)
    if problem.scales and problem.n % _TILINGS[0].tile_n == 0:  # the model overrates that one
        tilings.remove(_TILINGS[1])
    if gathered == "a" and problem.n > _TILINGS[-1].tile_n:  # gathering would hold that one up
        tilings.pop()
    if axis != DEPTH and problem.m <= _FEW_ROWS * problem.batch:
        tilings += _FEW_ROWS_TILINGS
    elif problem.promotes:  # one consumer, whose registers hold any run of columns
        tilings.append(Config(tile_m=128, tile_n=96))
    return [adapted(tiling, False, problem.dtype, problem.promotes) for tiling in tilings]


def _clusters(problem: Problem, spec: GemmSpec) -> list[tuple[int, int]]:
    """The shapes whose CTAs can share what TMA loads."""
    assert problem.grouping is not None
    axis, gathered = problem.grouping
    tiles_m = ceil_div(problem.m, spec.tile_m * (1 if axis == DEPTH else problem.batch))
    if axis != DEPTH:
        tiles_m = max(1, tiles_m // (_FEWEST_GATHERED_BLOCKS if gathered else _FEWEST_BLOCKS))
    most_rows = 1 if gathered == "b" else min(spec.b.max_multicast, tiles_m)
    most_cols = 1 if gathered == "a" else spec.a.max_multicast
    shapes = _DEPTH_CLUSTERS if axis == DEPTH else _ROW_CLUSTERS
    return [(rows, cols) for rows, cols in shapes if rows <= most_rows and cols <= most_cols]


def _typical(problem: Problem, whole: cost.Job, spec: GemmSpec, block_m: int) -> cost.Job:
    """A batch like the groups, which each end half a block or half a step short, on average."""
    assert problem.grouping is not None
    if problem.grouping.axis == DEPTH:
        return whole._replace(k=whole.k // whole.batch + spec.tile_k // 2)
    used = used_groups(whole.batch, whole.m)
    rows, height = whole.m / used, spec.tile_m * block_m
    blocks = max(1, rows / height + 0.5)
    m = min(round(blocks) * height, math.ceil(2 * rows), whole.m)
    return whole._replace(m=m, batch=math.ceil(used * blocks / round(blocks)))
