"""An epilogue's reductions. A warp writes a partial result for each of its lines in a tile."""

import math

import cutlass.cute as cute
from cutlass import Boolean, Float32

from hopper_gemm.device import ptx
from hopper_gemm.device.elementwise import either, larger
from hopper_gemm.device.memory import Strided
from hopper_gemm.kernels.gemm.fragment import Fragment
from hopper_gemm.plan.hardware import WARP_ROWS
from hopper_gemm.plan.program import ROW_ARGMAX

Entry = tuple[Float32, ...]  # a value; for an argmax, its index too

_ROWS, _COLUMNS = 0, 1  # axes


class Reduction:
    """One sum, maximum or argmax, which keeps the kernel's rows or its columns: its *lines*."""

    def __init__(self, kind: str, keeps_rows: bool, partials: Strided) -> None:
        self._kind, self._partials = kind, partials
        self._kept, self._reduced = (_ROWS, _COLUMNS) if keeps_rows else (_COLUMNS, _ROWS)
        self._lines: dict[int, Entry] = {}

    def add(self, fragment: Fragment, values: list[Float32], ends_rows: bool) -> None:
        """Takes a subtile's values in. `ends_rows` says that the tile has none to its right."""
        identity = self._entry(Float32(0 if self._is_sum else -math.inf), Float32(0))
        for place, value in zip(fragment.places, values, strict=True):
            line = place[self._kept]
            old = self._lines.get(line, identity)
            new = self._combine(old, self._entry(value, fragment.index(place, self._reduced)))
            self._lines[line] = _either(fragment.is_inside(place, self._reduced), new, old)
        if ends_rows or self._kept == _COLUMNS:
            for line, total in self._lines.items():
                self._write(fragment, line, total)
            self._lines.clear()

    @property
    def _is_sum(self) -> bool:
        return self._kind.endswith("sum")

    def _entry(self, value: Float32, index: Float32) -> Entry:
        return (value, index) if self._kind == ROW_ARGMAX else (value,)

    def _combine(self, old: Entry, new: Entry) -> Entry:
        """The reduction of two entries."""
        if self._kind == ROW_ARGMAX:  # the first among equals
            return _either((new[0] > old[0]) | ((new[0] == old[0]) & (new[1] < old[1])), new, old)
        return (old[0] + new[0] if self._is_sum else larger(old[0], new[0]),)

    def _write(self, fragment: Fragment, line: int, total: Entry) -> None:
        """Combines the totals of the lanes that hold a line, and has the first of them write."""
        distances = (1, 2) if self._kept == _ROWS else (4, 8, 16)
        for distance in distances:
            other = tuple(cute.arch.shuffle_sync_bfly(part, distance) for part in total)
            total = self._combine(total, other)
        (row, col), tile = fragment.first, fragment.tile
        if self._kept == _ROWS:
            at, is_inside = (row + line, tile.col), fragment.is_inside((line, 0), _ROWS)
        else:
            at, place = (fragment.top // WARP_ROWS, col + line), (0, line)
            is_inside = fragment.is_inside(place, _ROWS) & fragment.is_inside(place, _COLUMNS)
        is_writer = (cute.arch.lane_idx() & sum(distances)) == 0
        ptx.store_if(is_writer & is_inside, self._partials.at(tile.batch, *at, 4), total[-1])


def _either(condition: Boolean, chosen: Entry, other: Entry) -> Entry:
    return tuple(either(condition, *pair) for pair in zip(chosen, other, strict=True))
