"""Where a tensor's elements lie, and whether TMA can address them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hopper_gemm.plan.hardware import TMA_ALIGNMENT
from hopper_gemm.plan.integers import Divisor, round_up

BATCH_RANK = 2  # of a tensor map
# TMA's coordinates are signed 32-bit integers, and edge tiles reach past the matrix.
MAX_SIZE = 2**31 - 2**12


class Layout(NamedTuple):
    """A batch of strided matrices. Strides count elements, and batches run innermost first."""

    rows: int
    cols: int
    row_stride: int
    col_stride: int
    batches: Sequence[int] = ()  # the DSL would read `tuple[int, ...]` as a pair
    batch_strides: Sequence[int] = ()

    def transposed(self) -> "Layout":
        rows, cols, row_stride, col_stride, batches, batch_strides = self
        return Layout(cols, rows, col_stride, row_stride, batches, batch_strides)

    @property
    def is_column_major(self) -> bool:
        """Whether a copy had better read it down its columns."""
        return self.rows > 1 and (self.cols == 1 or 0 < self.row_stride < self.col_stride)


class Gap(NamedTuple):
    """After every so many rows, a matrix skips some elements. Their number may be negative."""

    rows: Divisor
    items: int


class Window(NamedTuple):
    """A rectangle of a matrix. `bottom` and `right` lie just outside it."""

    top: int
    left: int
    bottom: int
    right: int

    def holds(self, row: int, col: int) -> bool:
        return (row >= self.top) & (row < self.bottom) & (col >= self.left) & (col < self.right)

    def transposed(self) -> "Window":
        return Window(self.left, self.top, self.right, self.bottom)


class View(NamedTuple):
    """All that planning needs to know about a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True  # whether its first element lies on a multiple of 16 bytes

    @staticmethod
    def contiguous(shape: Sequence[int]) -> "View":
        strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(tuple(shape), tuple(strides))


class Matrix(NamedTuple):
    """A batch of matrices, and whether its first element lies on a multiple of 16 bytes."""

    layout: Layout
    aligned: bool

    def transposed(self) -> "Matrix":
        return Matrix(self.layout.transposed(), self.aligned)

    def is_row_major(self, item_bytes: int) -> bool:
        """Whether it consists of contiguous rows that each start on 16 bytes, as TMA needs."""
        rows, cols, row_stride, col_stride, _, batch_strides = self.layout
        strides = (row_stride, *batch_strides) if rows > 1 else batch_strides
        return (
            self.aligned
            and (col_stride == 1 or cols == 1)
            and (row_stride >= cols or rows == 1)
            and all(stride * item_bytes % TMA_ALIGNMENT == 0 for stride in strides)
        )


def broadcast_layout(view: View, batch: tuple[int, ...]) -> Layout:
    """A view as matrices of these batch sizes, with a stride of 0 where it broadcasts."""
    own = list(zip(view.shape[:-2], view.strides[:-2], strict=True))
    strides = [stride if size > 1 else 0 for size, stride in reversed(own)]
    strides += [0] * (len(batch) - len(own))
    rows, cols = view.shape[-2:]
    return Layout(rows, cols, view.strides[-2], view.strides[-1], batch[::-1], tuple(strides))


def coalesce(layouts: Sequence[Layout]) -> list[Layout]:
    """Drops batch axes of size 1, and merges neighbours that are one run in every layout."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(layouts[0].batches):
        strides = [layout.batch_strides[axis] for layout in layouts]
        if size == 1:
            continue
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1]]:
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        else:
            axes.append((size, strides))
    sizes = tuple(size for size, _ in axes)
    return [
        layout._replace(batches=sizes, batch_strides=tuple(strides[index] for _, strides in axes))
        for index, layout in enumerate(layouts)
    ]


def kernel_layout(layout: Layout) -> Layout | None:
    """The layout with exactly two batch axes, or None where its outer axes are not one run."""
    if not layout.batches:
        return layout._replace(batches=(1, 1), batch_strides=(0, 0))
    sizes, strides = layout.batches, layout.batch_strides
    [outer] = coalesce([layout._replace(batches=sizes[1:], batch_strides=strides[1:])])
    if len(outer.batches) > 1:
        return None
    return layout._replace(
        batches=(sizes[0], *(outer.batches or (1,))),
        batch_strides=(strides[0], *(outer.batch_strides or (0,))),
    )


def tma_layout(matrix: Matrix, item_bytes: int) -> Layout | None:
    """The layout for a tensor map, or None where TMA cannot address the matrix by rows."""
    layout = kernel_layout(matrix.layout) if matrix.is_row_major(item_bytes) else None
    if layout is not None and layout.rows == 1:
        return layout._replace(row_stride=round_up(layout.cols, TMA_ALIGNMENT))
    return layout


def dense(rows: int, cols: int, pitch: int, batches: Sequence[int]) -> Layout:
    """Row-major matrices, `pitch` elements from row to row, that lie one after another."""
    strides = tuple(rows * pitch * math.prod(batches[:axis]) for axis in range(len(batches)))
    return Layout(rows, cols, pitch, 1, batches, strides)


def access_name(vector_loads: bool, vector_stores: bool) -> str:
    """Two letters of a kernel's name, for its loads and stores: v for vectors, s for scalars."""
    return ("v" if vector_loads else "s") + ("v" if vector_stores else "s")
