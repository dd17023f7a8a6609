"""A CTA's place in its cluster, whose shape is a run-time value.

Ranks run down the columns. The CTAs of a row multiply the same tile of A, and those of a column the
same tile of B: each loads one slice of such a tile and multicasts it to the others.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Uint32

from hopper_gemm.plan.gemm.schedule import Launch
from hopper_gemm.plan.hardware import CORE_LINES
from hopper_gemm.plan.integers import ceil_div


class Sharers(NamedTuple):
    """The CTAs that load one operand tile together."""

    size: Uint32
    mask: Uint32  # of their ranks
    lines: Uint32  # that each loads
    first_line: Uint32  # of this CTA's

    @staticmethod
    def of(size: Uint32, mask: Uint32, lines: Uint32, own: Uint32) -> "Sharers":
        return Sharers(size, mask, lines, own * ceil_div(lines, CORE_LINES) * CORE_LINES)


def sharers(launch: Launch) -> tuple[Sharers, Sharers]:
    """This CTA's row and column: who shares its A, and who shares its B."""
    _, row, col = map(Uint32, cute.arch.block_in_cluster_idx())
    height, width = launch.cluster_m, launch.cluster_n
    rank = Uint32(cute.arch.lane_idx())
    row_mask = cute.arch.vote_ballot_sync((rank < height * width) & ((rank & (height - 1)) == row))
    col_mask = ((Uint32(1) << height) - 1) << (col * height)
    return (
        Sharers.of(width, Uint32(row_mask), launch.a_lines, own=col),
        Sharers.of(height, col_mask, launch.b_lines, own=row),
    )
