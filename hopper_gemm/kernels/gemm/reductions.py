"""An epilogue's reductions. A warp writes a partial result for each of its lines in a tile."""

import math

import cutlass.cute as cute
from cutlass import Boolean, Float32

from hopper_gemm.device import ptx
from hopper_gemm.device.elementwise import OPERATIONS, either
from hopper_gemm.device.memory import Strided
from hopper_gemm.kernels.gemm.fragment import Chunk
from hopper_gemm.plan.hardware import WARP_ROWS
from hopper_gemm.plan.program import ROW_ARGMAX

Entry = tuple[Float32, ...]  # a value; for an argmax, its index too


class Totals:
    """One reduction, which keeps the kernel's rows or its columns."""

    def __init__(self, kind: str, keeps_rows: bool, partials: Strided) -> None:
        self._kind, self._partials = kind, partials
        self._kept, self._reduced = (0, 1) if keeps_rows else (1, 0)
        self._lines: dict[int, Entry] = {}

    def add(self, chunk: Chunk, values: list[Float32], ends_rows: bool) -> None:
        """`ends_rows` says that the tile has no chunk to the right of this one."""
        width = 2 if self._kind == ROW_ARGMAX else 1
        identity = (Float32(-math.inf if "max" in self._kind else 0), Float32(0))[:width]
        for place, value in zip(chunk.places, values, strict=True):
            line = place[self._kept]
            old = self._lines.get(line, identity)
            new = self._combine(old, (value, chunk.index(place, self._reduced))[:width])
            self._lines[line] = _either(chunk.is_inside(place, self._reduced), new, old)
        if ends_rows or self._kept == 1:
            for line, total in self._lines.items():
                self._write(chunk, line, total)
            self._lines.clear()

    def _combine(self, old: Entry, new: Entry) -> Entry:
        if self._kind == ROW_ARGMAX:  # the first among equals
            return _either((new[0] > old[0]) | ((new[0] == old[0]) & (new[1] < old[1])), new, old)
        return (OPERATIONS["max" if "max" in self._kind else "add"](old[0], new[0]),)

    def _write(self, chunk: Chunk, line: int, total: Entry) -> None:
        distances = (1, 2) if self._kept == 0 else (4, 8, 16)  # to the lanes that share the line
        for distance in distances:
            other = tuple(cute.arch.shuffle_sync_bfly(part, distance) for part in total)
            total = self._combine(total, other)
        row, col = chunk.first
        if self._kept == 0:
            at, is_inside = (row + line, chunk.tile.col), chunk.is_inside((line, 0), 0)
        else:
            at = (chunk.top // WARP_ROWS, col + line)
            is_inside = chunk.is_inside((0, line), 0) & chunk.is_inside((0, line), 1)
        is_writer = cute.arch.lane_idx() & sum(distances) == 0
        ptx.store_if(is_writer & is_inside, self._partials.at(chunk.tile, *at, 4), total[-1])


def _either(condition: Boolean, chosen: Entry, other: Entry) -> Entry:
    return tuple(either(condition, *pair) for pair in zip(chosen, other, strict=True))
