"""A product of two tensors, reduced by `torch.matmul`'s rules to a batch of matrix products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hopper_gemm.plan.spec import TMA_ALIGNMENT, Layout

# TMA's coordinates are signed 32-bit integers, and edge tiles reach past the matrix.
MAX_SIZE = 2**31 - 2**12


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


class Problem(NamedTuple):
    """`out = a @ b.T`, with the same batch sizes on all three."""

    dtype: str  # "tfloat32" is fp32 that may be rounded
    out_dtype: str
    a: Matrix  # M x K
    b: Matrix  # N x K
    out: Matrix

    @staticmethod
    def of(dtype: str, out_dtype: str, a: View, b: View, out: View | None = None) -> "Problem":
        shape = product_shape(a.shape, b.shape)
        out = out or View.contiguous(shape)
        if len(b.shape) == 1:
            b, out = _with_axis(b, 1), _with_axis(out, len(out.shape))
        if len(a.shape) == 1:
            a, out = _with_axis(a, 0), _with_axis(out, len(out.shape) - 1)
        batch = out.shape[:-2]
        layouts = coalesce([broadcast_layout(view, batch) for view in (a, b, out)])
        problem = Problem(
            dtype,
            out_dtype,
            Matrix(layouts[0], a.aligned),
            Matrix(layouts[1].transposed(), b.aligned),
            Matrix(layouts[2], out.aligned),
        )
        return problem._folded().swapped()._folded().swapped()

    @property
    def m(self) -> int:
        return self.out.layout.rows

    @property
    def n(self) -> int:
        return self.out.layout.cols

    @property
    def k(self) -> int:
        return self.a.layout.cols

    @property
    def batch(self) -> int:
        return math.prod(self.out.layout.batches)

    def swapped(self) -> "Problem":
        """The same product, as `out.T = b @ a.T`."""
        return Problem(self.dtype, self.out_dtype, self.b, self.a, self.out.transposed())

    def _folded(self) -> "Problem":
        """Matrices that share one `b`, and follow one another in memory, are one tall matrix."""
        a, b, out = self.a.layout, self.b.layout, self.out.layout
        if not a.batches or b.batch_strides[0] != 0 or a.rows * a.batches[0] > MAX_SIZE:
            return self
        if a.rows > 1 and any(x.batch_strides[0] != x.rows * x.row_stride for x in (a, out)):
            return self
        a, out = (
            x._replace(
                rows=x.rows * x.batches[0],
                row_stride=x.row_stride if x.rows > 1 else x.batch_strides[0],
            )
            for x in (a, out)
        )
        matrices = (
            Matrix(
                x._replace(batches=x.batches[1:], batch_strides=x.batch_strides[1:]), old.aligned
            )
            for x, old in ((a, self.a), (b, self.b), (out, self.out))
        )
        return Problem(self.dtype, self.out_dtype, *matrices)


def product_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    """The shape of `a @ b`. Raises RuntimeError, as PyTorch does, where there is none."""
    for name, shape in (("a", a), ("b", b)):
        if len(shape) == 0:
            raise RuntimeError(f"{name} has no dimensions. To multiply by a scalar, use `*`.")
    inner = b[-2] if len(b) > 1 else b[0]
    if a[-1] != inner:
        raise RuntimeError(
            f"a and b cannot be multiplied: a is {tuple(a)} and b is {tuple(b)}. Give a as many "
            f"columns as b has rows (now {a[-1]} and {inner}); for a weight, pass `w.T`."
        )
    rank = max(len(a), len(b), 2) - 2
    a_batch, b_batch = ((1,) * (rank - len(x[:-2])) + tuple(x[:-2]) for x in (a, b))
    batch = []
    for a_size, b_size in zip(a_batch, b_batch, strict=True):
        if a_size != b_size and a_size != 1 and b_size != 1:
            raise RuntimeError(
                f"the batch dimensions of a and b do not broadcast: a is {tuple(a)} and b is "
                f"{tuple(b)}. Make each pair of batch sizes equal, or one of them 1."
            )
        batch.append(b_size if a_size == 1 else a_size)
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def broadcast_layout(view: View, batch: tuple[int, ...]) -> Layout:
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


def _with_axis(view: View, axis: int) -> View:
    shape, strides = list(view.shape), list(view.strides)
    shape.insert(axis, 1)
    strides.insert(axis, 0)
    return View(tuple(shape), tuple(strides), view.aligned)
