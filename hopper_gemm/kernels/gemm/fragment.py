"""A chunk of the output, 16 rows of one warp, as its lanes hold it; and what an epilogue reads
there.

A lane holds two rows, 8 apart, and in each a pair of columns out of every 8.
"""

import functools
from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32

from hopper_gemm.device import float8, ptx
from hopper_gemm.device.elementwise import either
from hopper_gemm.device.memory import Strided
from hopper_gemm.device.words import floats_in
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.float8.blocks import Block
from hopper_gemm.plan.gemm.schedule import Tile
from hopper_gemm.plan.gemm.spec import Input
from hopper_gemm.plan.hardware import WARP, WARP_ROWS
from hopper_gemm.plan.layout import Layout

Place = tuple[int, int]  # of a value, from the lane's first
Words = dict[Place, list[Uint32]]

_LINE_BYTES = 128


class Chunk:
    def __init__(self, tile: Tile, top: Uint32, left: Uint32, cols: int, bounds: Layout) -> None:
        self.tile, self.top, self.left = tile, top, left
        self.places = [(8 * (i // 2 % 2), 8 * (i // 4) + i % 2) for i in range(cols // 2)]
        self._cols, self._bounds = cols, bounds
        self._lane = Uint32(cute.arch.lane_idx())
        self._row, self._col = top + self._lane // 4, left + self._lane % 4 * 2
        self.first = self._row, self._col  # of this lane's values
        self.corner = left, top, tile.inner_batch, tile.outer_batch  # as TMA counts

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

    def index(self, place: Place, axis: int) -> Float32:
        """A value's row in the matrix, or its column."""
        return Float32(self._own_first[axis]) + place[axis]

    def is_inside(self, place: Place, axis: int) -> Boolean:
        return Int32(self._bounds[axis] - self._own_first[axis]) > place[axis]

    @functools.cached_property
    def _own_first(self) -> list[Uint32]:
        """Or the compiler would keep each column's index for the chunk below, and spill."""
        return list(map(ptx.opaque, self.first))

    def row_absmax(self, values: list[Float32]) -> list[Float32]:
        """Of what this lane holds inside the matrix, for each of its two rows."""
        cols_left = Int32(self._bounds.cols - self._col)
        is_ragged = self.left + self._cols > self._bounds.cols
        maxima = _row_absmax(values, tuple(self.places), cols_left, is_ragged)
        return [
            either(self._row + down < self._bounds.rows, largest, 0)
            for down, largest in zip((0, 8), maxima, strict=True)
        ]

    def write_scales(self, scales: Sequence[Float32], block: Block, target: Strided) -> None:
        """Of the blocks that start in this chunk: one for each of a lane's rows, or one in all."""
        for down, scale in zip((0, 8), scales, strict=False):
            row = self._row + down
            is_first = (row % block[0] == 0) & (self._col % block[1] == 0)
            address = target.at(self.tile, row // block[0], self.left // block[1], 4)
            is_inside = (row < self._bounds.rows) & (self._col < self._bounds.cols)
            ptx.store_if(is_first & is_inside, address, scale)


@cute.jit
def _row_absmax(
    values: Any, places: Constexpr[Sequence[Place]], cols_left: Int32, is_ragged: Boolean
) -> tuple[Float32, Float32]:
    """Masking each column doubles the work, so only a chunk at the edge does."""
    upper, lower = _by_row(values, places)
    if is_ragged:
        masked = [
            either(cols_left > place[1], value, 0)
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


def _loaded_from(form: Input, place: Place) -> Place:
    row, col = place
    return row * form.by_row, (col - col % 2 * form.is_paired) * form.by_col
