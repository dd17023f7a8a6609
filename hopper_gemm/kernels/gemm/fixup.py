"""Stream-K's fixup: the sum of a tile's splits, in the order of K, by each warp for its own rows.

In the workspace nobody waits. Each warp leaves its rows there and bumps a counter; the last to
arrive adds them up, and resets the counter. So a CTA that has not been given an SM blocks no one.

Where a cluster has all of a tile's splits and no other work, they meet in shared memory, which
saves three trips to L2. Each warp leaves its rows in its CTA's stages, and the CTAs share the
adding out among them, by warps.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import cluster, ptx
from hopper_gemm.device.elementwise import either
from hopper_gemm.plan.gemm.schedule import Fixup
from hopper_gemm.plan.gemm.spec import MAX_TILE_WARPS, GemmSpec
from hopper_gemm.plan.hardware import WARP
from hopper_gemm.plan.integers import Divisor

_QUAD = 4  # floats in a 16-byte access
_GENERIC = ""  # the state space, since a slot may lie in global or in shared memory


class Workspace(NamedTuple):
    """The addresses of Stream-K's memory."""

    partials: Int64  # zeros for the atomic reduction, anything for the ordered one
    counters: Int64  # zeros, before and after


class Meeting(NamedTuple):
    """Where splits can meet."""

    workspace: Workspace
    stages: Int32  # their address
    cluster_k: Divisor  # above 1, they meet there


class _Slots(NamedTuple):
    """One thread's part of each split's slot, interleaved so that a warp's accesses coalesce."""

    in_cluster: Boolean
    first_rank: Uint32  # of the CTAs that have the splits
    in_stages: Int32  # of each of them
    in_workspace: Int64  # the first split's
    stride: Uint32  # from one split's to the next, in the workspace

    @staticmethod
    def find(spec: GemmSpec, meeting: Meeting, fixup: Fixup, warp: Int32) -> "_Slots":
        tile_bytes = 4 * spec.tile_m * spec.tile_n
        offset = 4 * Uint32(warp * WARP * spec.sums + cute.arch.lane_idx() * _QUAD)
        first_slot = fixup.counter if spec.atomic else fixup.first_slot
        return _Slots(
            meeting.cluster_k.value > 1 if spec.sums_fit_stages else Boolean(False),
            Uint32(cute.arch.block_idx_in_cluster()) - fixup.own,
            meeting.stages + Int32(offset),
            meeting.workspace.partials + Int64(first_slot * tile_bytes + offset),
            fixup.slot_stride * tile_bytes,
        )

    def of(self, split: Uint32, quads: cute.Tensor) -> cute.Tensor:
        shared = cluster.address_in(self.first_rank + split, self.in_stages)
        address = either(self.in_cluster, shared, self.in_workspace + Int64(split * self.stride))
        return cute.make_tensor(
            cute.make_ptr(Float32, address, AddressSpace.generic, assumed_align=16),
            cute.make_layout(quads.shape, stride=(1, WARP * _QUAD)),
        )


@cute.jit
def gather(
    spec: Constexpr[GemmSpec],
    meeting: Meeting,
    fixup: Fixup,
    warp: Int32,
    acc: cute.Tensor,
    width: Uint32 | None,
) -> Boolean:
    """Hands in this warp's split. For one of them, returns true with the whole sum in `acc`.

    Of an elastic tile, only `width` columns are moved.
    """
    quads = cute.make_tensor(acc.iterator, (_QUAD, cute.size(acc) // _QUAD))
    slots = _Slots.find(spec, meeting, fixup, warp)
    if cutlass.const_expr(spec.atomic):
        total = slots.of(Uint32(0), quads)
        _add_atomically(quads, total)
        finishes = _arrive(meeting.workspace, fixup, warp)
        if finishes:
            cute.autovec_copy(total, quads)
    else:
        if slots.in_cluster:
            cluster.sync()  # the other consumers may still be reading the stages
        _save(spec, quads, slots.of(fixup.own, quads), width)
        finishes = meeting.cluster_k.divmod(Uint32(warp))[1] == fixup.own
        if slots.in_cluster:
            cluster.sync()
        else:
            finishes = _arrive(meeting.workspace, fixup, warp)
        if finishes:
            # The first addition commutes, so either of the first two splits can stay in registers.
            kept = fixup.own
            if fixup.own > 1:
                kept = Uint32(0)
                _fetch(spec, slots.of(kept, quads), quads, width)
            for first in cutlass.range(0, fixup.splits - 1, spec.splits_in_flight, unroll=1):
                _add_others(spec, slots, fixup.splits, quads, width, Uint32(first), kept)
        if slots.in_cluster:
            cluster.sync()  # no CTA may exit while another reads its stages
    return finishes


def _add_others(
    spec: GemmSpec,
    slots: _Slots,
    splits: Uint32,
    quads: cute.Tensor,
    width: Uint32 | None,
    first: Uint32,
    kept: Uint32,
) -> None:
    """Adds a few of the splits other than `kept`. Their loads wait for L2 together."""
    for other in range(spec.splits_in_flight):
        split, cols = first + other + (first + other >= kept), width
        if other > 0:  # past the last split, no column is read
            cols = (spec.tile_n if width is None else width) * Uint32(split < splits)
        _fetch(spec, slots.of(split, quads), quads, cols, adds=True)


@cute.jit
def _arrive(workspace: Workspace, fixup: Fixup, warp: Int32) -> Boolean:
    """Counts this warp's split, and returns whether it was the last."""
    address = workspace.counters + Int64(fixup.counter * MAX_TILE_WARPS + warp) * 4
    counter = cute.make_ptr(Uint32, address, AddressSpace.gmem, assumed_align=4)
    # The warp's barriers extend lane 0's release and acquire to the other lanes.
    cute.arch.sync_warp()
    is_last = Boolean(False)
    if cute.arch.lane_idx() == 0:
        earlier = cute.arch.atomic_add(counter, Uint32(1), sem="acq_rel", scope="gpu")
        is_last = earlier + 1 == fixup.splits
        if is_last:
            cute.arch.store(counter, Uint32(0))
    cute.arch.sync_warp()
    return Boolean(cute.arch.vote_any_sync(is_last))


def _save(spec: GemmSpec, quads: cute.Tensor, split: cute.Tensor, width: Uint32 | None) -> None:
    """Leaves the sums in a slot."""
    if width is None:
        cute.autovec_copy(quads, split)
        return
    for index in range(quads.shape[1]):
        sums = [quads[item, index] for item in range(_QUAD)]
        is_used = _first_col(spec, index) < width
        ptx.store_vector_if(is_used, _address(split, index), sums, _GENERIC)


def _fetch(
    spec: GemmSpec, split: cute.Tensor, quads: cute.Tensor, width: Uint32 | None, adds: bool = False
) -> None:
    """Reads a split from its slot into the sums in registers, or adds it to them."""
    for index in range(quads.shape[1]):
        if width is None:
            values = split[None, index].load()
        else:
            address = _address(split, index)
            words = ptx.load_if(_first_col(spec, index), Int32(width), address, 16, _GENERIC)
            values = [word.bitcast(Float32) for word in words]
        for item in range(_QUAD):
            quads[item, index] = quads[item, index] + values[item] if adds else values[item]


def _first_col(spec: GemmSpec, quad: int) -> int:
    """The first of the 8 columns that a quad lies in."""
    return 8 * quad % spec.tile_n


def _address(slot: cute.Tensor, quad: int) -> Int64:
    return Int64(slot[None, quad].iterator.toint())


def _add_atomically(quads: cute.Tensor, total: cute.Tensor) -> None:
    """Adds the sums in registers to a tile's total in the workspace."""
    for index in range(quads.shape[1]):
        ptx.emit(
            f"red.global.add.v4.f32 [$0], {ptx.vector(1, _QUAD)};",
            _address(total, index),
            *(quads[lane, index] for lane in range(_QUAD)),
        )
