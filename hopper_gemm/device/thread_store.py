"""Stores from a subtile's buffer by a warp's own threads, where TMA's boxes do not fit."""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Constexpr, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.memory import DTYPES, Batch, Strided
from hopper_gemm.device.subtile_buffer import swizzled
from hopper_gemm.plan.hardware import TMA_ALIGNMENT, WARP, WARP_ROWS
from hopper_gemm.plan.integers import select
from hopper_gemm.plan.layout import Gap, Window
from hopper_gemm.plan.tiles import Subtile


class Target(NamedTuple):
    """Where a buffer goes: from (`top`, `left`) of a matrix, as far as it lies in `window`."""

    matrix: Strided
    batch: Batch
    top: Uint32
    left: Uint32
    window: Window
    gaps: Sequence[Gap] = ()

    def skipped(self, row: Uint32) -> Int64 | int:
        """The elements in the gaps before this row of the buffer."""
        return sum(gap.rows.floor(self.top + row) * gap.items for gap in self.gaps)

    def transposed(self) -> "Target":
        matrix = Strided(self.matrix.address, self.matrix.layout.transposed())
        return Target(matrix, self.batch, self.left, self.top, self.window.transposed())


def copy_vectors(form: Subtile, lines: int, buffer: Int32, target: Target) -> None:
    """Stores a buffer of so many lines as rows of a matrix. Lanes run along them."""
    (matrix, batch, top, left, window, _), items = target, TMA_ALIGNMENT // form.item_bytes
    lane, line_lanes = Uint32(cute.arch.lane_idx()), form.cols // items
    row, col = lane // line_lanes, lane % line_lanes * items
    first = matrix.at(batch, top + row, left + col, form.item_bytes)
    downs = range(0, lines, WARP // line_lanes)
    vectors = [ptx.load_shared(buffer + swizzled(form, row + x, col), 4) for x in downs]
    for down, words in zip(downs, vectors, strict=True):
        address = first + down * matrix.layout.row_stride * form.item_bytes
        address += target.skipped(row + down) * form.item_bytes
        ptx.store_vector_if(window.holds(top + row + down, left + col), address, words)


@cute.jit
def copy_items(
    subtile: Constexpr[Subtile], adds: Constexpr[bool], buffer: Int32, target: Target
) -> None:
    """Stores a buffer an element at a time. Lanes run along the matrix's smaller stride."""
    matrix, batch, top, left, window, _ = target
    layout, cols = matrix.layout, subtile.cols
    dtype, item_bytes = DTYPES[subtile.dtype], subtile.item_bytes
    first = matrix.at(batch, top, left, item_bytes)
    lane = Uint32(cute.arch.lane_idx())
    downwards = layout.row_stride < layout.col_stride
    for sweep in cutlass.range(Uint32(WARP_ROWS * cols // WARP), unroll=4):
        index = sweep * WARP + lane
        row = select(downwards, index % WARP_ROWS, index // cols)
        col = select(downwards, index // WARP_ROWS, index % cols)
        source = cute.make_ptr(dtype, buffer + swizzled(subtile, row, col), AddressSpace.smem)
        value = cute.make_tensor(source, 1)[0]
        address = first + (row * layout.row_stride + col * layout.col_stride) * item_bytes
        address += target.skipped(row) * item_bytes
        item = cute.make_ptr(dtype, address, AddressSpace.gmem)
        if window.holds(top + row, left + col):
            if cutlass.const_expr(adds):
                ptx.emit("red.global.add.f32 [$0], $1;", address, value)
            else:
                cute.make_tensor(item, 1)[0] = value
