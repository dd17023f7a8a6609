"""The fp32 sums of the queries' gradient, to which many CTAs add, always in the same order.

A tile's sums lie as the consumers' registers do, so a warp's access is contiguous. Each consumer's
half has a *mark*, which is 0 at first, and then names the last work tile that has added to it. A
work tile waits only for one with an earlier ticket, which some CTA has drawn, so every wait ends.

Reading and writing a mark take a trip to L2, so each consumer has a warp for that, its *usher*.
Adding from registers would hold the consumer up until L2 had taken them all. So it leaves its part
in a buffer, from which the usher has TMA add it. Only wide heads leave no room for that.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from hopper_gemm.device import ptx, tma
from hopper_gemm.device.memory import read
from hopper_gemm.device.roles import Signal
from hopper_gemm.plan.attention.spec import BackwardSpec, QueryTiles
from hopper_gemm.plan.hardware import WARPGROUP

THREADS = BackwardSpec.consumers * WARPGROUP
_QUAD_BYTES = 16
_WAIT_FOR_MARK = """{
    .reg .pred early;
    .reg .b32 mark;
    setp.lt.s32 early, $2, $1;
again:
    @early ld.acquire.gpu.global.b32 mark, [$0];
    @early setp.lt.s32 early, mark, $1;
    @early bra again;
}"""


@dataclass(frozen=True)
class QuerySums:
    """One consumer's half of each tile. `index` is that of a tile, among all."""

    tiles: Constexpr[QueryTiles]
    marks: Int64
    sums: Int64
    consumer: Int32
    buffers: Int32 | None = None  # in shared memory, laid out as a tile is

    @cute.jit
    def add(self, index: Int32, acc: cute.Tensor, is_first: Boolean) -> None:
        """The consumer. The first to come stores, so nothing clears the sums."""
        self._may_add.receive()
        if cutlass.const_expr(self.buffers is not None):
            _send("st.shared.v4.f32", acc, self._buffer + _thread_offset())
            cute.arch.fence_proxy("async.shared", space="cta")
        elif is_first:
            _send("st.global.v4.f32", acc, self._own(index))
        else:
            _send("red.relaxed.gpu.global.add.v4.f32", acc, self._own(index))
        self._has_added.send()

    def free_buffer(self) -> None:
        """Its usher: lets the consumer fill the buffer, if there is one."""
        if self.buffers is not None:
            self._may_add.send()

    def admit(self, index: Int32, turn: Int32, seen: Int32) -> None:
        """Its usher: waits for the turn, unless it has `seen` it already, and sees the part added.

        The signals extend the usher's acquire and release to a consumer that adds it itself.
        """
        ptx.emit(_WAIT_FOR_MARK, self._mark(index), turn, seen)
        if self.buffers is None:
            self._may_add.send()
        self._has_added.receive()
        if self.buffers is not None:
            self._add_buffer(index, turn == 0)

    def pass_on(self, index: Int32, mark: Int32, following: Int32) -> Int32:
        """Its usher: leaves a mark, and returns the following tile's. One fence serves both."""
        code = """
            ld.relaxed.gpu.global.b32 $0, [$3];
            fence.acq_rel.gpu;
            st.relaxed.gpu.global.b32 [$1], $2;
        """
        [seen] = ptx.load(code, "=&r,l,r,l", 1, self._mark(index), mark, self._mark(following))
        return Int32(seen)

    def load(self, index: Int32, acc: cute.Tensor) -> None:
        """A later kernel: the finished sums, or zeros if no work tile has left a mark."""
        mark, own = Int32(read(self._mark(index), 0, Int32)), self._own(index)
        for first in range(0, cute.size(acc), 4):
            for item, word in enumerate(ptx.load_if(0, mark, own + _offset(first), _QUAD_BYTES)):
                acc[first + item] = word.bitcast(Float32)

    @cute.jit
    def _add_buffer(self, index: Int32, is_first: Boolean) -> None:
        with cute.arch.elect_one():
            if is_first:
                tma.store_bytes(self._half(index), self._half_bytes, self._buffer, adds=False)
            else:
                tma.store_bytes(self._half(index), self._half_bytes, self._buffer, adds=True)
        cute.arch.cp_async_bulk_commit_group()
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()
        self.free_buffer()
        cute.arch.cp_async_bulk_wait_group(0)
        cute.arch.sync_warp()

    @property
    def _may_add(self) -> Signal:
        return Signal(2 * self.consumer)

    @property
    def _has_added(self) -> Signal:
        return Signal(2 * self.consumer + 1)

    @property
    def _half_bytes(self) -> int:
        return int(self.tiles.sums_bytes // BackwardSpec.consumers)

    @property
    def _buffer(self) -> Int32:
        return self.consumer * self._half_bytes + self.buffers

    def _mark(self, index: Int32) -> Int64:
        return self.marks + Int64(index) * self.tiles.marks_bytes + Int64(4 * self.consumer)

    def _half(self, index: Int32) -> Int64:
        tile = self.sums + Int64(index) * self.tiles.sums_bytes
        return tile + Int64(self.consumer * self._half_bytes)

    def _own(self, index: Int32) -> Int64:
        return self._half(index) + Int64(_thread_offset())


def _send(instruction: str, acc: cute.Tensor, address: Int32 | Int64) -> None:
    for first in range(0, cute.size(acc), 4):
        quad = (acc[first + item] for item in range(4))
        ptx.emit(f"{instruction} [$0+{_offset(first)}], {ptx.vector(1, 4)};", address, *quad)


def _thread_offset() -> Int32:
    return (Int32(cute.arch.thread_idx()[0]) & WARPGROUP - 1) * _QUAD_BYTES


def _offset(first: int) -> int:
    return first // 4 * WARPGROUP * _QUAD_BYTES
