"""A chunk of the output, 16 rows of one warp, as its lanes hold it; and what an epilogue reads
and reduces there.

A lane holds two rows, 8 apart, and in each a pair of columns out of every 8.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float16, Float32, Int32, Int64, Uint16, Uint32

from hopper_gemm.device import float8, ptx
from hopper_gemm.device.elementwise import OPERATIONS
from hopper_gemm.plan.float8 import Block
from hopper_gemm.plan.schedule import Tile
from hopper_gemm.plan.spec import ITEM_BYTES, WARP, WARP_ROWS, Input, Layout

Place = tuple[int, int]  # of a value, from the lane's first
Words = dict[Place, list[Uint32]]

_LINE_BYTES = 128


class Strided(NamedTuple):
    """A tensor in global memory."""

    address: Int64
    layout: Layout

    def at(self, tile: Tile, row: Uint32, col: Uint32, item_bytes: int) -> Int64:
        layout = self.layout
        inner, outer = layout.batch_strides
        offset = tile.inner_batch * inner + tile.outer_batch * outer
        return (
            self.address + (offset + row * layout.row_stride + col * layout.col_stride) * item_bytes
        )


class Chunk:
    def __init__(self, tile: Tile, top: Uint32, left: Uint32, cols: int, bounds: Layout) -> None:
        self.tile, self.top, self.left = tile, top, left
        self.places = [(8 * (i // 2 % 2), 8 * (i // 4) + i % 2) for i in range(cols // 2)]
        self._cols, self._bounds = cols, bounds
        self._lane = Uint32(cute.arch.lane_idx())
        self._row, self._col = top + self._lane // 4, left + self._lane % 4 * 2

    def prefetch(self, form: Input, source: Strided, cols: int, cache: str) -> None:
        """Fetches an input's cache lines, for these rows and `cols` columns from the first."""
        item_bytes = ITEM_BYTES[form.dtype]
        rows, line_cols = WARP_ROWS if form.by_row else 1, _LINE_BYTES // item_bytes
        row = cutlass.min(self.top + self._lane % rows, self._bounds.rows - 1)
        for first in range(0, cols if form.by_col else 1, WARP // rows * line_cols):
            col = self.left + cutlass.min(first + self._lane // rows * line_cols, cols - 1)
            address = source.at(self.tile, row, cutlass.min(col, self._bounds.cols - 1), item_bytes)
            ptx.emit(f"prefetch.global.{cache} [$0];", address)

    def request(self, form: Input, source: Strided) -> Words:
        """Starts this lane's loads of an input. `unpack` is what waits for them."""
        item_bytes = ITEM_BYTES[form.dtype]
        first = source.at(self.tile, self._row, self._col, item_bytes)
        col_stride = 1 if form.is_paired else source.layout.col_stride
        words = {}
        for row, col in dict.fromkeys(_loaded_from(form, place) for place in self.places):
            address = first + (row * source.layout.row_stride + col * col_stride) * item_bytes
            size = item_bytes * (2 if form.is_paired else 1)
            cols_left = Int32(self._bounds.cols - self._col) if form.by_col else Int32(1)
            if form.by_row:
                cols_left *= self._row + row < self._bounds.rows
            words[row, col] = ptx.load_if(col, cols_left, address, size)
        return words

    def reduce(self, kind: str, values: list[Float32], by_row: bool, partials: Strided) -> None:
        """Writes the chunk's sum or maximum for each row, or each column, into `partials`."""
        combine, identity = (
            (OPERATIONS["max"], -math.inf) if "max" in kind else (OPERATIONS["add"], 0)
        )
        totals: dict[int, Float32] = {}
        for place, value in zip(self.places, values, strict=True):
            value = Float32(cutlass.select_(self._is_inside(place), value, Float32(identity)))
            line = place[0 if by_row else 1]
            totals[line] = combine(totals[line], value) if line in totals else value
        for line, total in totals.items():
            for distance in (1, 2) if by_row else (4, 8, 16):
                total = combine(total, cute.arch.shuffle_sync_bfly(total, distance))
            if by_row:
                place, is_writer = (line, 0), self._lane % 4 == 0
                address = partials.at(self.tile, self._row + line, self.left // self._cols, 4)
            else:
                place, is_writer = (0, line), self._lane < 4
                address = partials.at(self.tile, self.top // WARP_ROWS, self._col + line, 4)
            ptx.store_if(is_writer & self._is_inside(place), address, total)

    def row_absmax(self, values: list[Float32]) -> list[Float32]:
        """Of what this lane holds inside the matrix, for each of its two rows."""
        cols_left = Int32(self._bounds.cols - self._col)
        is_ragged = self.left + self._cols > self._bounds.cols
        maxima = _row_absmax(values, tuple(self.places), cols_left, is_ragged)
        return [
            Float32(cutlass.select_(self._row + down < self._bounds.rows, largest, Float32(0)))
            for down, largest in zip((0, 8), maxima, strict=True)
        ]

    def write_scales(self, scales: Sequence[Float32], block: Block, target: Strided) -> None:
        """Of the blocks that start in this chunk: one for each of a lane's rows, or one in all."""
        for down, scale in zip((0, 8), scales, strict=False):
            row = self._row + down
            is_first = (row % block[0] == 0) & (self._col % block[1] == 0)
            address = target.at(self.tile, row // block[0], self.left // block[1], 4)
            ptx.store_if(is_first & self._is_inside((down, 0)), address, scale)

    def _is_inside(self, place: Place) -> Boolean:
        row, col = self._row + place[0], self._col + place[1]
        return (row < self._bounds.rows) & (col < self._bounds.cols)


@cute.jit
def _row_absmax(
    values: Any, places: Constexpr[Sequence[Place]], cols_left: Int32, is_ragged: Boolean
) -> tuple[Float32, Float32]:
    """Masking each column doubles the work, so only a chunk at the edge does."""
    upper, lower = _by_row(values, places)
    if is_ragged:
        masked = [
            Float32(cutlass.select_(cols_left > place[1], value, Float32(0)))
            for place, value in zip(places, values, strict=True)
        ]
        upper, lower = _by_row(masked, places)
    return upper, lower


def _by_row(values: list[Float32], places: Sequence[Place]) -> list[Float32]:
    pairs = list(zip(places, values, strict=True))
    return [float8.absmax(x for (row, _), x in pairs if row == down) for down in (0, 8)]


def unpack(form: Input, words: Words, place: Place) -> Float32:
    loaded = words[_loaded_from(form, place)]
    second = place[1] % 2 if form.is_paired else 0
    return [value for word in loaded for value in floats_in(word, form.dtype)][second]


def floats_in(word: Uint32, dtype: str) -> list[Float32]:
    if dtype == "float32":
        return [word.bitcast(Float32)]
    if dtype == "bfloat16":
        return [(word >> shift << 16).bitcast(Float32) for shift in (0, 16)]
    return [Uint16(word >> shift).bitcast(Float16).to(Float32) for shift in (0, 16)]


def _loaded_from(form: Input, place: Place) -> Place:
    row, col = place
    return row * form.by_row, (col - col % 2 * form.is_paired) * form.by_col
