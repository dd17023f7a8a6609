"""Elastic tiles: each call chooses their width, and none reaches past the matrix.

TMA fills rows that lie past a matrix with zeros several times more slowly than it loads real ones.
So a tile at the edge moves back until it ends there. It multiplies some of its neighbour's elements
again, and stores only its own. The kernel traces these functions, as it does the schedule's.
"""

from typing import NamedTuple

from hopper_gemm.plan.gemm.schedule import Tile
from hopper_gemm.plan.hardware import CORE_LINES
from hopper_gemm.plan.integers import Divisor, ceil_div, smaller
from hopper_gemm.plan.layout import Layout, Window


class Elastic(NamedTuple):
    """What an elastic kernel is told about its tiles."""

    width: int  # in columns
    stages: Divisor
    a_reach: int  # the lines of a tile of A that are loaded: fewer than all, of a short matrix
    b_reach: int
    last_top: int  # no tile starts further down, or
    last_left: int  # further right

    def corner(self, tile: Tile, height: int) -> tuple[int, int]:
        """The first row and column that a tile multiplies."""
        top, left = tile.row * height, tile.col * self.width
        return smaller(top, self.last_top), smaller(left, self.last_left)

    def window(self, tile: Tile, height: int, result: Layout) -> Window:
        """The part of the result that a tile stores."""
        top, left = tile.row * height, tile.col * self.width
        return Window(top, left, result.rows, smaller(left + self.width, result.cols))


def slice_lines(reach: int, ctas: int) -> int:
    """How many lines each CTA loads, so that the last of their slices can end at line `reach`.

    A slice starts on a whole swizzle pattern, so they may overlap.
    """
    patterns, rest = divmod(reach, CORE_LINES)
    return ceil_div(patterns, ctas) * CORE_LINES + rest


def slice_start(index: int, lines: int, reach: int) -> int:
    """The first line of one of those slices."""
    return smaller(index * (lines - lines % CORE_LINES), reach - lines)
