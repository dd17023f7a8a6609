"""A lane's fragment of one subtile of the output, and what an epilogue reads and writes there.

A subtile is 16 rows of one warp. A lane holds two of them, 8 apart, and in each a pair of columns
out of every 8.
"""

import functools
from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32

from hopper_gemm.device import ptx, wgmma
from hopper_gemm.device.elementwise import either
from hopper_gemm.device.memory import Strided
from hopper_gemm.device.words import floats_in
from hopper_gemm.kernels.float8.scaling import absmax
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.float8.blocks import Block
from hopper_gemm.plan.gemm.schedule import Tile
from hopper_gemm.plan.gemm.spec import Input
from hopper_gemm.plan.hardware import LINE_BYTES, WARP, WARP_ROWS
from hopper_gemm.plan.layout import Layout

Place = tuple[int, int]  # a value's row and column, from those of the lane's first
Words = dict[Place, list[Uint32]]  # what a lane has loaded of an input


class Fragment:
    """Where a lane's values of the subtile at (`top`, `left`) lie, in a matrix of `bounds`."""

    def __init__(self, tile: Tile, top: Uint32, left: Uint32, cols: int, bounds: Layout) -> None:
        self.tile, self.top, self.left = tile, top, left
        self.places = [wgmma.value_coord(index) for index in range(cols // 2)]
        self._cols, self._bounds = cols, bounds
        self._lane = Uint32(cute.arch.lane_idx())
        self._row, self._col = top + self._lane // 4, left + self._lane % 4 * 2
        self.first = self._row, self._col  # of this lane's values
        self.corner = left, top, *tile.batch  # as TMA counts

    def prefetch(self, form: Input, source: Strided, cols: int, cache: str) -> None:
        """Fetches an input's cache lines, for these rows and `cols` columns from the first."""
        item_bytes = ITEM_BYTES[form.dtype]
        rows, line_cols = WARP_ROWS if form.by_row else 1, LINE_BYTES // item_bytes
        row = cutlass.min(self.top + self._lane % rows, self._bounds.rows - 1)
        for first in range(0, cols if form.by_col else 1, WARP // rows * line_cols):
            col = self.left + cutlass.min(first + self._lane // rows * line_cols, cols - 1)
            col = cutlass.min(col, self._bounds.cols - 1)
            address = source.at(self.tile.batch, row, col, item_bytes)
            ptx.emit(f"prefetch.global.{cache} [$0];", address)

    def request(self, form: Input, source: Strided, offset: int) -> Words:
        """Starts this lane's loads of an input. `unpack` is what waits for them.

        The subtile starts `offset` columns into its tile, where a repeating input starts afresh.
        """
        item_bytes = ITEM_BYTES[form.dtype]
        own_col = self._lane % 4 * 2 if form.period else self._col
        first = source.at(self.tile.batch, self._row, own_col, item_bytes)
        col_stride = 1 if form.is_paired else source.layout.col_stride
        words = {}
        for row, col in dict.fromkeys(_loaded_from(form, place) for place in self.places):
            across = (offset + col) % form.period if form.period else col
            address = first + (row * source.layout.row_stride + across * col_stride) * item_bytes
            size = item_bytes * (2 if form.is_paired else 1)
            cols_left = Int32(self._bounds.cols - self._col) if form.by_col else Int32(1)
            if form.by_row:
                is_inside = self._row + row < self._bounds.rows
                cols_left *= is_inside  # none are left in a row past the edge
            words[row, col] = ptx.load_if(col, cols_left, address, size)
        return words

    def index(self, place: Place, axis: int) -> Float32:
        """A value's row in the matrix, or its column."""
        return Float32(self._own_first[axis]) + place[axis]

    def is_inside(self, place: Place, axis: int) -> Boolean:
        """Whether a value's row, or its column, lies inside the matrix."""
        return Int32(self._bounds[axis] - self._own_first[axis]) > place[axis]

    @functools.cached_property
    def _own_first(self) -> list[Uint32]:
        """A copy of `first`. Or the compiler would keep each index for the next slab, and spill."""
        return list(map(ptx.opaque, self.first))

    def row_absmax(self, values: list[Float32]) -> list[Float32]:
        """The absmax of this lane's values inside the matrix, for each of its two rows."""
        cols_left = Int32(self._bounds.cols - self._col)
        is_ragged = self.left + self._cols > self._bounds.cols
        maxima = _row_absmax(values, tuple(self.places), cols_left, is_ragged)
        return [
            either(self._row + down < self._bounds.rows, largest, 0)
            for down, largest in zip((0, 8), maxima, strict=True)
        ]

    def write_scales(self, scales: Sequence[Float32], block: Block, target: Strided) -> None:
        """Writes the scales of the blocks that start here: one for each row, or one in all."""
        for down, scale in zip((0, 8), scales, strict=False):
            row = self._row + down
            is_first = (row % block[0] == 0) & (self._col % block[1] == 0)
            address = target.at(self.tile.batch, row // block[0], self.left // block[1], 4)
            is_inside = (row < self._bounds.rows) & (self._col < self._bounds.cols)
            ptx.store_if(is_first & is_inside, address, scale)


@cute.jit
def _row_absmax(
    values: Any, places: Constexpr[Sequence[Place]], cols_left: Int32, is_ragged: Boolean
) -> tuple[Float32, Float32]:
    """Each row's absmax. Masking columns doubles the work, so only a subtile at the edge does."""
    upper, lower = _by_row(values, places)
    if is_ragged:
        masked = [
            either(cols_left > place[1], value, 0)
            for place, value in zip(places, values, strict=True)
        ]
        upper, lower = _by_row(masked, places)
    return upper, lower


def _by_row(values: list[Float32], places: Sequence[Place]) -> list[Float32]:
    """The absmax of the upper row's values, and of the lower's."""
    pairs = list(zip(places, values, strict=True))
    return [absmax(x for (row, _), x in pairs if row == down) for down in (0, 8)]


def unpack(form: Input, words: Words, place: Place) -> Float32:
    """An input's value at one place, out of what `Fragment.request` loaded."""
    loaded = words[_loaded_from(form, place)]
    second = place[1] % 2 if form.is_paired else 0
    return [value for word in loaded for value in floats_in(word, form.dtype)][second]


def _loaded_from(form: Input, place: Place) -> Place:
    """The place whose load brings this place's value too."""
    row, col = place
    if form.is_paired:
        col -= col % 2
    return row if form.by_row else 0, col if form.by_col else 0
