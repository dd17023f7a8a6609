"""A CTA's place in its cluster, whose shape is a run-time value.

A cluster is launched as `(depth, height, width)`, so cluster ranks run through its layers first,
and then down its columns. Only the CTAs of one layer share operands.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.plan.integers import Divisor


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


def alone() -> Multicast:
    """A CTA that is the whole of its cluster."""
    return Multicast(Peers(Uint32(1), Uint32(1)), Uint32(0))


def row_and_column(
    height: Uint32, width: Uint32, depth: Divisor | None = None
) -> tuple[Multicast, Multicast]:
    """This CTA's row of its layer of the cluster, and its column. Both sizes are powers of two."""
    # `block_in_cluster_idx` would take three divisions.
    x, y, z = map(Uint32, cute.arch.block_idx())
    row, col = y & (height - 1), z & (width - 1)
    rank = Uint32(cute.arch.lane_idx())  # lane r says whether rank r is in the row, or the column
    place, is_beside = rank, rank < height * width
    if depth is not None:
        place, layer = depth.divmod(rank)
        is_beside = (place < height * width) & (layer == depth.divmod(x)[1])
    in_row, in_column = (place & (height - 1)) == row, place - col * height < height
    row_mask, col_mask = (
        cute.arch.vote_ballot_sync(is_beside & each) for each in (in_row, in_column)
    )
    return (
        Multicast(Peers(width, Uint32(row_mask)), col),
        Multicast(Peers(height, Uint32(col_mask)), row),
    )


def address_in(rank: Uint32, address: Int32) -> Int64:
    """The generic address of this shared memory, in the CTA of that rank."""
    mapped = ptx.compute("mapa.shared::cluster", address, rank, result=Uint32, kind="u32")
    return ptx.compute("cvta.shared::cluster", Int64(mapped), result=Int64, kind="u64")


def sync() -> None:
    """Waits for the cluster's warps that have not exited, and orders shared memory among them."""
    # The barrier's own release would wait for all of global memory too.
    ptx.emit("fence.release.sync_restrict::shared::cta.cluster;")
    ptx.emit("barrier.cluster.arrive.relaxed;")
    ptx.emit("barrier.cluster.wait;")


def publish_barriers() -> None:
    """Waits until every CTA of the cluster has initialised its barriers. All threads call this."""
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()
