"""How the row kernel covers a tensor: a group of threads for each row, 16 elements a thread."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hopper_gemm.plan.card import Card
from hopper_gemm.plan.dtypes import ITEM_BYTES, SHORT_NAMES
from hopper_gemm.plan.integers import Divisor, ceil_div
from hopper_gemm.plan.layout import Layout, Matrix, View, broadcast_layout, coalesce
from hopper_gemm.plan.program import FULL, Program

ITEMS = 16  # of a row, that a thread holds at a time
VECTOR = 8  # items in one access
_LEAST_LANES, _MOST_LANES = 4, 512
_LEAST_THREADS = 256
_RESIDENT_THREADS = 512  # on an SM, of a kernel that keeps column sums in registers
_ROW_AXES = 3


class Source(NamedTuple):
    """How the kernel reads a tensor."""

    dtype: str
    by_col: bool  # whether it differs along a row


@dataclass(frozen=True)
class RowsSpec:
    """All that the row kernel is compiled for. Its program's product is the first source."""

    program: Program
    sources: tuple[Source, ...]
    out_dtypes: tuple[str, ...]  # of each matrix
    lanes: int  # threads that share a row
    vector: int  # VECTOR; or 1, for tensors that are not aligned for that
    is_wide: bool  # a row takes several sweeps, so a mean reads it once more

    @property
    def threads(self) -> int:
        return max(self.lanes, _LEAST_THREADS)

    @property
    def rows(self) -> int:
        """How many rows a CTA holds at a time."""
        return self.threads // self.lanes

    @property
    def name(self) -> str:
        """The kernel's name, as a profiler shows it."""
        words = ["rows", SHORT_NAMES[self.sources[0].dtype], f"{self.lanes}x{ITEMS}"]
        words += ["scalar"] * (self.vector == 1) + ["wide"] * self.is_wide
        return "_".join([*words, self.program.name or "copy"])


class RowsArguments(NamedTuple):
    """All of a call that stays the same from call to call. Rows are counted over every axis."""

    sources: Sequence[Layout]
    targets: Sequence[Layout]  # of each result, in the program's order
    inner_rows: Divisor  # in one matrix
    inner_batches: Divisor
    rows: int
    cols: int
    ctas: int


class RowsPlan(NamedTuple):
    spec: RowsSpec
    arguments: RowsArguments

    @property
    def partials_shape(self) -> tuple[int, int]:
        """Of a column sum's partial results: one for each row that the launch holds at a time."""
        return self.arguments.ctas * self.spec.rows, self.arguments.cols


def plan_rows(
    program: Program,
    sources: Sequence[tuple[View, str]],
    targets: Sequence[tuple[View, str] | None],
    card: Card,
) -> RowsPlan | None:
    """Plans a pass over the first source, which is not empty, and which the others broadcast to.

    A row sum's target has a last axis of 1, and a column sum's is None. Returns None where the
    leading axes are too scattered to be counted in three.
    """
    *leading, cols = sources[0][0].shape
    tensors = [*sources, *filter(None, targets)]
    layouts = coalesce([_as_single_rows(view, tuple(leading), cols) for view, _ in tensors])
    if len(layouts[0].batches) > _ROW_AXES:
        return None
    layouts = list(map(_with_three_axes, layouts))
    is_aligned = cols % VECTOR == 0 and all(
        x.col_stride == 0 or _has_vectors(Matrix(x, view.aligned), ITEM_BYTES[dtype])
        for x, (view, dtype) in zip(layouts, tensors, strict=True)
    )
    partners_fit = all(VECTOR % (2 * x) == 0 or x % VECTOR == 0 for x in program.distances)
    lanes = min(max(1 << (ceil_div(cols, ITEMS) - 1).bit_length(), _LEAST_LANES), _MOST_LANES)
    kinds = [kind for _, kind in program.results]
    spec = RowsSpec(
        program,
        tuple(Source(dtype, x.col_stride != 0) for (_, dtype), x in zip(sources, layouts)),  # noqa: B905
        tuple(x[1] for x, kind in zip(targets, kinds, strict=True) if x and kind == FULL),
        lanes,
        vector=VECTOR if is_aligned and partners_fit else 1,
        is_wide=cols > lanes * ITEMS,
    )
    rows, first = math.prod(leading), layouts[0]
    ctas = ceil_div(rows, spec.rows)
    if None in targets:
        ctas = min(ctas, card.sms * max(1, _RESIDENT_THREADS // spec.threads))
    given = iter(layouts[len(sources) :])
    partials = Layout(ctas * spec.rows, cols, cols, 1, (1, 1), (0, 0))
    arguments = RowsArguments(
        layouts[: len(sources)],
        [partials if x is None else next(given) for x in targets],
        Divisor.of(first.rows),
        Divisor.of(first.batches[0]),
        rows,
        cols,
        ctas,
    )
    return RowsPlan(spec, arguments)


def _as_single_rows(view: View, leading: tuple[int, ...], cols: int) -> Layout:
    """The view as a batch of matrices of one row, so that all of its leading axes can merge."""
    col_stride = view.strides[-1] if view.shape and view.shape[-1] > 1 else 0
    shape, strides = (*view.shape[:-1], 1, cols), (*view.strides[:-1], 0, col_stride)
    return broadcast_layout(View(shape, strides), leading)


def _with_three_axes(layout: Layout) -> Layout:
    """The reverse: the innermost batch axis counts the rows, and exactly two remain."""
    rows, *batches = (*layout.batches, 1, 1, 1)[:_ROW_AXES]
    row_stride, *strides = (*layout.batch_strides, 0, 0, 0)[:_ROW_AXES]
    return Layout(rows, layout.cols, row_stride, layout.col_stride, tuple(batches), tuple(strides))


def _has_vectors(matrix: Matrix, item_bytes: int) -> bool:
    """Whether every row is contiguous, and starts on 16 bytes. Unlike TMA's, rows may coincide."""
    layout = matrix.layout
    strides = (layout.row_stride, *layout.batch_strides)
    return (
        matrix.aligned and layout.col_stride == 1 and not any(x * item_bytes % 16 for x in strides)
    )
