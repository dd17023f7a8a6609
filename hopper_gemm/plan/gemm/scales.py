"""How block scales are packed for the GEMM, which takes those of a K step in two bulk copies.

For each operand and each block of K, every tile has a *record*: a scale for each run of its rows
that share one. Gathering them in the GEMM instead, by a warp of their own, cost it 5 to 8%.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.schedule import Schedule
from hopper_gemm.plan.gemm.spec import GemmSpec, PackedScales, ScaleGrid
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.layout import Layout

THREADS = 256


@dataclass(frozen=True)
class PackSpec:
    """All that the packing kernel is compiled for."""

    sources: int  # A, and each part of B
    is_grouped: bool = False  # a table says where each tile of A starts, and B has many matrices

    @property
    def name(self) -> str:
        return f"pack_scales_{self.sources}" + ("_grouped" if self.is_grouped else "")


class Source(NamedTuple):
    """One operand's scales, or one part's. Sizes count scales."""

    grid: ScaleGrid
    run: int  # rows that share one
    per_tile: int
    per_block: int  # of K
    record: int  # `per_tile` of each part, padded
    target: PackedScales


class GroupSizes(NamedTuple):
    """What else the kernel needs to pack the scales of groups of rows."""

    block_m: int  # tiles of A for each entry of the groups' table
    tiles_n: int  # of one group's B
    stride: int  # from the scales of one group's B to the next


class Packing(NamedTuple):
    """One launch of the packing kernel, and the bytes that it writes."""

    sources: Sequence[Source]
    ctas: int
    bytes: int
    groups: GroupSizes
    spec: PackSpec


def runs(problem: Problem) -> tuple[int, ...]:
    """For A and for B: how many rows, counted from the start of each part, share every scale."""
    found = []
    for grids in _by_operand(problem):
        heights = [1 << min(grid.line_shift, 8) for grid in grids]  # no tile is taller than 2^8
        found.append(math.gcd(*heights, *(grid.first_line for grid in grids)))
    if found and problem.grouping:  # a tile of A may start on any row
        found[0] = 1
    return tuple(found)


def plan_packing(problem: Problem, spec: GemmSpec, schedule: Schedule) -> Packing | None:
    """How the problem's block scales are packed for this kernel, or None if it has none."""
    if not problem.scales:
        return None
    # A cluster's tiles past the matrix load their scales too.
    blocks_m = schedule.matrix_blocks.value // schedule.blocks_n
    tiles = blocks_m * schedule.block_m, schedule.blocks_n * schedule.block_n
    sources, end = [], 0
    for side, grids in enumerate(_by_operand(problem)):
        run, record = spec.scale_lines[side], spec.scale_counts[side]
        extent = spec.tile_m if side == 0 else spec.out_cols
        groups = problem.batch if problem.grouping and side == 1 else 1
        per_tile, pitch = extent // run, groups * tiles[side] * record
        sizes = run, per_tile, groups * tiles[side] * per_tile, record
        for part, grid in enumerate(grids):
            target = PackedScales(end + part * per_tile, pitch, grid.depth_shift)
            one_matrix = grid._replace(layout=Layout(*grid.layout[:4]))
            sources.append(Source(one_matrix, *sizes, target))
        end += pitch * grids[0].layout.cols
    most = max(source.per_block * source.grid.layout.cols for source in sources)
    of_groups = GroupSizes(schedule.block_m, tiles[1], sum(problem.scales[1].layout.batch_strides))
    kernel = PackSpec(len(sources), is_grouped=bool(problem.grouping))
    return Packing(sources, ceil_div(most, THREADS), 4 * end, of_groups, kernel)


def _by_operand(problem: Problem) -> list[tuple[ScaleGrid, ...]]:
    """A's grid of scales, and then those of B's parts."""
    return [problem.scales[:1], problem.scales[1:]] if problem.scales else []
