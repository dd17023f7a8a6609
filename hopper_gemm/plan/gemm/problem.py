"""A product of two tensors, reduced by `torch.matmul`'s rules to a batch of matrix products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hopper_gemm.plan.convolution.im2col import Convolution
from hopper_gemm.plan.dtypes import FLOAT8_MAX
from hopper_gemm.plan.gemm.groups import DEPTH, Grouping
from hopper_gemm.plan.gemm.spec import ScaleGrid
from hopper_gemm.plan.layout import MAX_SIZE, Gap, Matrix, View, broadcast_layout, coalesce
from hopper_gemm.plan.packed.decoding import PackedMatrices
from hopper_gemm.plan.program import PLAIN, Program


class Term(NamedTuple):
    """A further product, which is added to the first: more K, from other matrices."""

    a: tuple[Matrix, ...]
    b: tuple[Matrix, ...]


class Problem(NamedTuple):
    """`outs = program(a @ b.T, inputs)`, with the same batch sizes on every matrix."""

    dtype: str  # "tfloat32" is fp32 that may be rounded
    out_dtype: str
    a: tuple[Matrix, ...]  # M x K
    b: tuple[Matrix, ...]  # N x K. A gated program has two parts here; or in `a`, once swapped.
    outs: tuple[Matrix, ...]
    inputs: tuple[Matrix, ...] = ()  # M x N, with strides of 0 where they broadcast
    input_dtypes: tuple[str, ...] = ()
    program: Program = PLAIN
    is_swapped: bool = False
    b_dtype: str = ""  # where it differs
    fast_accum: bool = False  # FP8 stays in the tensor cores' short accumulator
    scales: tuple[ScaleGrid, ...] = ()  # of the blocks of `a` and of each part of `b`
    periods: tuple[int, ...] = ()  # of each input, if any repeats along N; 0 for the others
    stack: tuple[Matrix, ...] = ()  # further matrices whose rows follow those of `b`
    terms: tuple[Term, ...] = ()
    presplit: bool = True  # as in `Config`
    grouping: Grouping | None = None  # with a matrix of the batch for each group
    trusts_offsets: bool = False  # as in a request's options
    packed: PackedMatrices | None = None  # the tensors that `b` stands for; or `a`, once swapped
    convolution: Convolution | None = None  # the tensors that both `a` and `b` stand for
    gaps: tuple[Gap, ...] = ()  # between the rows of `outs`

    @staticmethod
    def of(
        dtype: str,
        out_dtype: str,
        a: View,
        b: Sequence[View],
        outs: Sequence[View] = (),
        inputs: Sequence[tuple[View, str]] = (),
        program: Program = PLAIN,
        grouping: Grouping | None = None,
    ) -> "Problem":
        """The problem of `a @ b`. Only the plain program takes vectors. `outs` default to dense."""
        outs = outs or [View.contiguous(product_shape(a.shape, b[0].shape))] * len(program.matrices)
        if len(b[0].shape) == 1:
            b, outs = [_with_axis(b[0], 1)], [_with_axis(outs[0], len(outs[0].shape))]
        if len(a.shape) == 1:
            a, outs = _with_axis(a, 0), [_with_axis(outs[0], len(outs[0].shape) - 1)]
        views = [a, *b, *outs, *(_expanded(view, outs[0].shape) for view, _ in inputs)]
        layouts = coalesce([broadcast_layout(view, outs[0].shape[:-2]) for view in views])
        matrices = (Matrix(x, view.aligned) for x, view in zip(layouts, views, strict=True))
        problem = Problem(
            dtype,
            out_dtype,
            (next(matrices),),
            tuple(next(matrices).transposed() for _ in b),
            tuple(next(matrices) for _ in outs),
            tuple(matrices),
            tuple(name for _, name in inputs),
            program,
            grouping=grouping,
        )
        if grouping:
            return problem
        problem = problem._folded()
        return problem.swapped()._folded().swapped() if program == PLAIN else problem

    @property
    def out(self) -> Matrix:
        return self.outs[0]

    @property
    def m(self) -> int:
        return self.out.layout.rows

    @property
    def n(self) -> int:
        return self.out.layout.cols

    @property
    def k(self) -> int:
        return self.a[0].layout.cols

    @property
    def batch(self) -> int:
        return math.prod(self.out.layout.batches)

    @property
    def out_dtypes(self) -> list[str]:
        return self.program.matrix_dtypes(self.out_dtype)

    @property
    def run(self) -> int:
        """The columns that the epilogue needs in one tile."""
        return math.lcm(self.program.run, *filter(None, self.periods))

    @property
    def can_swap(self) -> bool:
        """Whether nothing in it holds only along N."""
        if self.grouping and (
            self.grouping.axis == DEPTH or self.program.reductions or self.scales
        ):
            return False
        return not (self.stack or self.terms or self.gaps) and self.run == 1

    @property
    def can_be_elastic(self) -> bool:
        """Whether its kernel can leave some of a tile's columns out."""
        is_plain = not (self.grouping or self.packed or self.convolution)
        return is_plain and not (self.program.reductions or self.scales)

    def fits_tiles(self, cols: int) -> bool:
        """Whether tiles of so many columns each hold whole runs, and lie within one matrix of B."""
        widths = [x.layout.rows for x in (*self.b, *self.stack)][:-1] if self.stack else []
        return cols % self.run == 0 and all(width % cols == 0 for width in widths)

    @property
    def promotes(self) -> bool:
        """Whether K steps are added up in full fp32, outside the tensor cores."""
        if self.dtype in FLOAT8_MAX:
            return bool(self.scales) or not self.fast_accum
        return self.dtype == "float32"

    def swapped(self) -> "Problem":
        """The same product, as `out.T = b @ a.T`. See `can_swap`."""
        return self._replace(
            a=self.b,
            b=self.a,
            outs=tuple(map(Matrix.transposed, self.outs)),
            inputs=tuple(map(Matrix.transposed, self.inputs)),
            is_swapped=not self.is_swapped,
            dtype=self.b_dtype or self.dtype,
            b_dtype=self.dtype if self.b_dtype else "",
            scales=tuple(reversed(self.scales)),
            grouping=self.grouping and self.grouping.swapped(),
            convolution=self.convolution and self.convolution.swapped(),
        )

    def _folded(self) -> "Problem":
        """The problem with a batch folded into M, where it has one `b` and its matrices adjoin."""
        rows, batches = self.m, self.out.layout.batches
        if not batches or self.program.reads_rows or any(x.layout.batch_strides[0] for x in self.b):
            return self
        tall = [x.layout for x in (*self.a, *self.outs, *self.inputs)]
        has_gaps = rows > 1 and any(x.batch_strides[0] != rows * x.row_stride for x in tall)
        if has_gaps or rows * batches[0] > MAX_SIZE:
            return self

        def fold(matrix: Matrix, is_tall: bool = True) -> Matrix:
            x = matrix.layout
            if is_tall:
                stride = x.row_stride if rows > 1 else x.batch_strides[0]
                x = x._replace(rows=rows * batches[0], row_stride=stride)
            x = x._replace(batches=batches[1:], batch_strides=x.batch_strides[1:])
            return Matrix(x, matrix.aligned)

        return self._replace(
            a=tuple(map(fold, self.a)),
            b=tuple(fold(x, is_tall=False) for x in self.b),
            outs=tuple(map(fold, self.outs)),
            inputs=tuple(map(fold, self.inputs)),
        )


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


def _expanded(view: View, shape: tuple[int, ...]) -> View:
    """The view, broadcast to this shape."""
    strides = [
        stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)
    ]
    return View(shape, (0,) * (len(shape) - len(strides)) + tuple(strides), view.aligned)


def _with_axis(view: View, axis: int) -> View:
    """The view, with a new axis of size 1."""
    shape, strides = list(view.shape), list(view.strides)
    shape.insert(axis, 1)
    strides.insert(axis, 0)
    return View(tuple(shape), tuple(strides), view.aligned)
