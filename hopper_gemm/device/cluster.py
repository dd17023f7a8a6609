"""A CTA's place in its cluster, whose shape is a run-time value.

A cluster is launched as `(1, height, width)`, so cluster ranks run down its columns.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Uint32


class Peers(NamedTuple):
    """Some CTAs of a cluster, this one among them."""

    size: Uint32
    mask: Uint32  # a bit for each one's cluster rank

    @staticmethod
    def union(groups: Sequence["Peers"]) -> "Peers":
        """All of some groups that have only this CTA in common, as a row has with a column."""
        size, mask = groups[0]
        for group in groups[1:]:
            size, mask = size + group.size - 1, mask | group.mask
        return Peers(size, mask)


class Multicast(NamedTuple):
    """The CTAs that need the same tile. Each loads a slice, and multicasts it to all of them."""

    peers: Peers
    index: Uint32  # of this CTA among them


def row_and_column(height: Uint32, width: Uint32) -> tuple[Multicast, Multicast]:
    """This CTA's row of the cluster, and its column. `height` is a power of two."""
    _, row, col = map(Uint32, cute.arch.block_in_cluster_idx())
    rank = Uint32(cute.arch.lane_idx())  # lane r says whether rank r is in the row
    row_mask = cute.arch.vote_ballot_sync((rank < height * width) & ((rank & (height - 1)) == row))
    col_mask = ((Uint32(1) << height) - 1) << (col * height)
    return Multicast(Peers(width, Uint32(row_mask)), col), Multicast(Peers(height, col_mask), row)


def publish_barriers() -> None:
    """Waits until every CTA of the cluster has initialised its barriers. All threads call this."""
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()
