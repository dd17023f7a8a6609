"""The fp32 sums of the queries' gradient, to which many CTAs add, always in the same order.

A tile's sums lie as the consumers' registers do, so a warp's access is contiguous. Its *mark* is 0
at first, and then names the last work tile that has added to it. A work tile waits only for one
with an earlier ticket, which some CTA has drawn, so the waits cannot form a cycle.
"""

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from hopper_gemm.device import ptx
from hopper_gemm.plan.attention.spec import BackwardSpec, QueryTiles
from hopper_gemm.plan.hardware import WARPGROUP

THREADS = BackwardSpec.consumers * WARPGROUP
_QUAD_BYTES = 16


def own_address(tiles: QueryTiles, sums: Int64, index: Int32, thread: Int32) -> Int64:
    """Of a consumer thread's first sums, in the tile of this index."""
    return sums + Int64(index) * tiles.sums_bytes + Int64(thread * _QUAD_BYTES)


@cute.jit
def add(acc: cute.Tensor, address: Int64, is_first: Boolean) -> None:
    """The first to come stores, so nothing has to clear the sums."""
    if is_first:
        _send("st.global.v4.f32", acc, address)
    else:
        _send("red.relaxed.gpu.global.add.v4.f32", acc, address)


def load(acc: cute.Tensor, address: Int64, mark: Int32) -> None:
    """Reads finished sums. They are zeros if no work tile has left a mark."""
    for first in range(0, cute.size(acc), 4):
        for item, word in enumerate(ptx.load_if(0, mark, address + _offset(first), _QUAD_BYTES)):
            acc[first + item] = word.bitcast(Float32)


def wait_for_turn(marks: Int64, index: Int32, turn: Int32) -> None:
    """A barrier must follow, between this warp and those that add."""
    code = """{
        .reg .pred early;
        .reg .b32 mark;
    again:
        ld.acquire.gpu.global.b32 mark, [$0];
        setp.lt.s32 early, mark, $1;
        @early bra again;
    }"""
    ptx.emit(code, marks + Int64(index) * 4, turn)


@cute.jit
def leave_mark(marks: Int64, index: Int32, mark: Int32) -> None:
    """A barrier must come before, between those that have added and this warp."""
    with cute.arch.elect_one():
        ptx.emit("st.release.gpu.global.b32 [$0], $1;", marks + Int64(index) * 4, mark)


def _send(instruction: str, acc: cute.Tensor, address: Int64) -> None:
    for first in range(0, cute.size(acc), 4):
        quad = (acc[first + item] for item in range(4))
        ptx.emit(f"{instruction} [$0+{_offset(first)}], {ptx.vector(1, 4)};", address, *quad)


def _offset(first: int) -> int:
    return first // 4 * THREADS * _QUAD_BYTES
