"""The fp32 sums of the queries' gradient, to which many CTAs add, always in the same order.

A tile's sums lie as the consumers' registers do, so a warp's access is contiguous. Each consumer's
half has a *mark*, which is 0 at first, and then names the last work tile that has added to it. A
work tile waits only for one with an earlier ticket, which some CTA has drawn, so every wait ends.

Reading and writing a mark take a trip to L2, so each consumer has a warp for that, its *usher*.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from hopper_gemm.device import ptx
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

    @cute.jit
    def add(self, index: Int32, acc: cute.Tensor, is_first: Boolean) -> None:
        """The consumer, in its turn. The first to come stores, so nothing clears the sums."""
        self._may_add.receive()
        if is_first:
            _send("st.global.v4.f32", acc, self._own(index))
        else:
            _send("red.relaxed.gpu.global.add.v4.f32", acc, self._own(index))
        self._has_added.send()

    def admit(self, index: Int32, turn: Int32, seen: Int32) -> None:
        """Its usher: waits for the turn, unless it has `seen` it already, and then for the `add`.

        The signals extend the usher's acquire and release to the consumer.
        """
        ptx.emit(_WAIT_FOR_MARK, self._mark(index), turn, seen)
        self._may_add.send()
        self._has_added.receive()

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

    @property
    def _may_add(self) -> Signal:
        return Signal(2 * self.consumer)

    @property
    def _has_added(self) -> Signal:
        return Signal(2 * self.consumer + 1)

    def _mark(self, index: Int32) -> Int64:
        return self.marks + Int64(index) * self.tiles.marks_bytes + Int64(4 * self.consumer)

    def _own(self, index: Int32) -> Int64:
        thread = self.consumer * WARPGROUP + (Int32(cute.arch.thread_idx()[0]) & WARPGROUP - 1)
        return self.sums + Int64(index) * self.tiles.sums_bytes + Int64(thread * _QUAD_BYTES)


def _send(instruction: str, acc: cute.Tensor, address: Int64) -> None:
    for first in range(0, cute.size(acc), 4):
        quad = (acc[first + item] for item in range(4))
        ptx.emit(f"{instruction} [$0+{_offset(first)}], {ptx.vector(1, 4)};", address, *quad)


def _offset(first: int) -> int:
    return first // 4 * THREADS * _QUAD_BYTES
