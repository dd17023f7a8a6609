"""Stream-K's fixup: the sum of a tile's splits.

Nobody waits. Each warp leaves its rows in the workspace and bumps a counter; the last to arrive
adds them up, in the order of K, and resets the counter. So the result is the same whoever is last,
and a CTA that has not been given an SM yet blocks no one.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.plan.gemm.schedule import Fixup
from hopper_gemm.plan.gemm.spec import MAX_TILE_WARPS, GemmSpec
from hopper_gemm.plan.hardware import WARP

_QUAD = 4  # floats in a 16-byte access


class Workspace(NamedTuple):
    """The addresses of Stream-K's memory."""

    partials: Int64  # zeros for the atomic reduction, anything for the ordered one
    counters: Int64  # zeros, before and after


@cute.jit
def gather(
    spec: Constexpr[GemmSpec],
    workspace: Workspace,
    fixup: Fixup,
    warp: Int32,
    acc: cute.Tensor,
    width: Uint32 | None,
) -> Boolean:
    """Hands in this warp's split. For the last one, returns true with the whole sum in `acc`.

    Of an elastic tile, only `width` columns are moved.
    """
    quads = cute.make_tensor(acc.iterator, (_QUAD, cute.size(acc) // _QUAD))
    if cutlass.const_expr(spec.atomic):
        total = _slot(spec, workspace, fixup.counter, warp, quads)
        _add_atomically(quads, total)
        is_last = _arrive(workspace, fixup, warp)
        if is_last:
            cute.autovec_copy(total, quads)
    else:
        own_slot = fixup.first_slot + fixup.own * fixup.slot_stride
        _save(spec, quads, _slot(spec, workspace, own_slot, warp, quads), width)
        is_last = _arrive(workspace, fixup, warp)
        if is_last:
            # The first addition commutes, so either of the first two splits can stay in registers.
            kept = fixup.own
            if fixup.own > 1:
                kept = Uint32(0)
                _fetch(spec, _slot(spec, workspace, fixup.first_slot, warp, quads), quads, width)
            for first in cutlass.range(0, fixup.splits - 1, spec.splits_in_flight, unroll=1):
                _add_others(spec, workspace, fixup, warp, quads, width, Uint32(first), kept)
    return is_last


def _add_others(
    spec: GemmSpec,
    workspace: Workspace,
    fixup: Fixup,
    warp: Int32,
    quads: cute.Tensor,
    width: Uint32 | None,
    first: Uint32,
    kept: Uint32,
) -> None:
    """Adds a few of the splits other than `kept`. Their loads wait for L2 together."""
    for other in range(spec.splits_in_flight):
        split = first + other + (first + other >= kept)
        slot = _slot(spec, workspace, fixup.first_slot + split * fixup.slot_stride, warp, quads)
        cols = width
        if other > 0:  # past the last split, no column is read
            cols = (spec.tile_n if width is None else width) * Uint32(split < fixup.splits)
        _fetch(spec, slot, quads, cols, adds=True)


def _slot(
    spec: GemmSpec, workspace: Workspace, slot: Uint32, warp: Int32, quads: cute.Tensor
) -> cute.Tensor:
    """This thread's part of a slot, interleaved so that a warp's accesses coalesce."""
    first = slot * (spec.tile_m * spec.tile_n) + warp * WARP * cute.size(quads)
    address = workspace.partials + Int64(first + cute.arch.lane_idx() * _QUAD) * 4
    return cute.make_tensor(
        cute.make_ptr(Float32, address, AddressSpace.gmem, assumed_align=16),
        cute.make_layout(quads.shape, stride=(1, WARP * _QUAD)),
    )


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
    """Leaves the sums in the workspace."""
    if width is None:
        cute.autovec_copy(quads, split)
        return
    for index in range(quads.shape[1]):
        sums = [quads[item, index] for item in range(_QUAD)]
        ptx.store_vector_if(_first_col(spec, index) < width, _address(split, index), sums)


def _fetch(
    spec: GemmSpec, split: cute.Tensor, quads: cute.Tensor, width: Uint32 | None, adds: bool = False
) -> None:
    """Reads a split from the workspace into the sums in registers, or adds it to them."""
    for index in range(quads.shape[1]):
        if width is None:
            values = split[None, index].load()
        else:
            words = ptx.load_if(_first_col(spec, index), Int32(width), _address(split, index), 16)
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
