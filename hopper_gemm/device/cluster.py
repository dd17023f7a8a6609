"""A CTA's place in its cluster, whose shape is a run-time value.

Ranks run down the columns. The CTAs of a row multiply the same tile of A, and those of a column the
same tile of B: each loads one slice of such a tile and multicasts it to the others.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Uint32

from hopper_gemm.plan.schedule import Launch


class Sharers(NamedTuple):
    """The CTAs that load one operand tile together."""

    size: Uint32
    own: Uint32  # this CTA's slice
    mask: Uint32  # of their ranks

    def first_line(self, lines: int) -> Uint32:
        return lines * self.own >> cute.arch.popc(self.size - 1)  # sizes are powers of two


def sharers(launch: Launch) -> tuple[Sharers, Sharers]:
    """This CTA's row and column: who shares its A, and who shares its B."""
    _, row, col = map(Uint32, cute.arch.block_in_cluster_idx())
    height, width = launch.cluster_m, launch.cluster_n
    rank = Uint32(cute.arch.lane_idx())
    row_mask = cute.arch.vote_ballot_sync((rank < height * width) & (rank & height - 1 == row))
    col_mask = (Uint32(1) << height) - 1 << col * height
    return Sharers(width, col, Uint32(row_mask)), Sharers(height, row, col_mask)
