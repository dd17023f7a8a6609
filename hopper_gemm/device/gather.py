"""Loads of an operand whose lines an index picks. Hopper's TMA cannot gather, so threads copy.

The lines land as a `Loader` would leave them. Each eight threads of a warpgroup take a cache line.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.subtile_buffer import swizzled
from hopper_gemm.plan.hardware import LINE_BYTES, TMA_ALIGNMENT, WARPGROUP
from hopper_gemm.plan.tiles import OperandTile, Subtile

_LINE_THREADS = LINE_BYTES // TMA_ALIGNMENT
_LINES_AT_ONCE = WARPGROUP // _LINE_THREADS
_INDEX_BYTES = 4
_PREFETCH_REACH = 256  # entries


class Gathered(NamedTuple):
    """A matrix with contiguous lines of whole 16 bytes, and the index that picks among them."""

    address: Int64
    pitch: Uint32  # in bytes
    length: Uint32  # of a line, in items
    index: Int64  # the address of its first int32

    def load(
        self, tile: OperandTile, first: Uint32, end: Uint32, along: Uint32, stage: Int32
    ) -> None:
        """A warpgroup: starts copying the lines that the index has from `first`, at item `along`.

        What lies at `end` of the index or beyond, or past a line's last item, becomes zeros.
        """
        panel, items = Subtile(tile.dtype, tile.span), TMA_ALIGNMENT // tile.item_bytes
        thread = Uint32(cute.arch.thread_idx()[0]) % WARPGROUP
        line, col = thread // _LINE_THREADS, thread % _LINE_THREADS * items
        target, lines_left = stage + swizzled(panel, line, col), Int32(end - first - line)
        downs = range(0, tile.lines, _LINES_AT_ONCE)
        picks = [
            ptx.load_if(down, lines_left, self._entry(first + line) + down * _INDEX_BYTES, 4)[0]
            for down in downs
        ]
        for across in range(tile.line_bytes // tile.span):
            item = along + col + across * panel.cols
            source = self.address + Int64(cutlass.min(item, self.length - items)) * tile.item_bytes
            wanted = lines_left * (item < self.length)
            for down, pick in zip(downs, picks, strict=True):
                place = target + (across * tile.panel_bytes + down * tile.span)
                _copy_or_clear(down, wanted, place, source + Int64(pick) * Int64(self.pitch))

    def prefetch_index(self, middle: Uint32, end: Uint32) -> None:
        """A warpgroup: asks for the entries on either side of `middle`, short of `end`."""
        thread = Uint32(cute.arch.thread_idx()[0]) % WARPGROUP
        first = cutlass.max(middle, _PREFETCH_REACH) - _PREFETCH_REACH
        line = cutlass.min(first + thread * (2 * _PREFETCH_REACH // WARPGROUP), end - 1)
        ptx.emit("prefetch.global.L1 [$0];", self._entry(line))

    def _entry(self, line: Uint32) -> Int64:
        return self.index + Int64(line) * _INDEX_BYTES


def arrive_when_landed(barrier: cute.Pointer) -> None:
    """Has this thread's copies so far count as one of the arrivals that the barrier expects."""
    ptx.emit("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", Int32(barrier.toint()))


def _copy_or_clear(index: int, limit: Int32, target: Int32, source: Int64) -> None:
    """Starts copying 16 bytes if `index < limit`, and otherwise writing zeros."""
    copy = "cp.async.cg.shared.global [$0], [$1], 16, skips;"
    ptx.emit(
        f"{{ .reg .pred skips; setp.le.s32 skips, $2, {index}; {copy} }}", target, source, limit
    )
