"""How each operand reaches the GEMM kernel: where it lies, or through a repacked copy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hopper_gemm.plan.gemm.problem import Matrix, Problem, coalesce
from hopper_gemm.plan.gemm.schedule import ceil_div, round_up
from hopper_gemm.plan.gemm.spec import BATCH_RANK, ITEM_BYTES, SPLIT_PRODUCTS, TMA_ALIGNMENT, Layout
from hopper_gemm.plan.repack import RepackSpec

LINE_BYTES = 128  # a copy's rows start on cache lines, so that no TMA read straddles two


class Copy(NamedTuple):
    """One launch of the repack kernel."""

    spec: RepackSpec
    source: Layout
    target: Layout
    ctas: int
    bytes: int  # of the target


class Operand(NamedTuple):
    layout: Layout  # as the GEMM reads it
    k_major: bool
    copy: Copy | None


class Operands(NamedTuple):
    dtype: str  # as the GEMM reads it
    a: Operand
    b: tuple[Operand, ...]

    @property
    def k(self) -> int:
        return self.a.layout.cols

    @property
    def copies(self) -> list[Copy | None]:
        return [operand.copy for operand in (self.a, *self.b)]


def stage(problem: Problem) -> Operands:
    dtype = problem.dtype
    if dtype == "float32":
        b = tuple(_packed(part, 4, "b") for part in problem.b)
        return Operands("bfloat16", _packed(problem.a, 4, "a"), b)
    b = tuple(_staged(part, dtype) for part in problem.b)
    if b[0].k_major != b[-1].k_major:  # one WGMMA reads both parts
        b = tuple(_packed(part, ITEM_BYTES[dtype], None) for part in problem.b)
    return Operands(dtype, _staged(problem.a, dtype), b)


def kernel_layout(layout: Layout) -> Layout | None:
    """The layout with exactly two batch axes, or None where its outer axes are not one run."""
    if not layout.batches:
        return Layout(*layout[:4], (1, 1), (0, 0))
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


def plan_copy(source: Matrix, target: Layout, item_bytes: int, split: str | None = None) -> Copy:
    """A copy into fresh, row-major memory."""
    layout = source.layout
    transposes = layout.rows > 1 and (layout.cols == 1 or 0 < layout.row_stride < layout.col_stride)
    lines = source.transposed() if transposes else source
    padding = max(0, BATCH_RANK - len(layout.batches))
    spec = RepackSpec(item_bytes, len(layout.batches) + padding, transposes, False, False, split)
    spec = RepackSpec(
        item_bytes,
        spec.batch_rank,
        transposes,
        vector_loads=lines.is_row_major(item_bytes) and lines.layout.cols % spec.side == 0,
        vector_stores=target.row_stride % spec.side == 0,
        split=split,
    )
    layout, target = (
        x._replace(
            batches=(*x.batches, *[1] * padding), batch_strides=(*x.batch_strides, *[0] * padding)
        )
        for x in (layout, target)
    )
    batch = math.prod(layout.batches)
    ctas = batch * ceil_div(layout.rows, spec.tile[0]) * ceil_div(layout.cols, spec.tile[1])
    size = batch * target.rows * target.row_stride * spec.target_item_bytes
    return Copy(spec, layout, target, ctas, size)


def dense(rows: int, cols: int, pitch: int, batches: Sequence[int]) -> Layout:
    strides = tuple(rows * pitch * math.prod(batches[:axis]) for axis in range(len(batches)))
    return Layout(rows, cols, pitch, 1, batches, strides)


def _staged(matrix: Matrix, dtype: str) -> Operand:
    item_bytes = ITEM_BYTES[dtype]
    if layout := tma_layout(matrix, item_bytes):
        return Operand(layout, True, None)
    # WGMMA transposes 16-bit operands only.
    if item_bytes == 2 and (layout := tma_layout(matrix.transposed(), item_bytes)):
        return Operand(layout.transposed(), False, None)
    return _packed(matrix, item_bytes, None)


def _packed(matrix: Matrix, item_bytes: int, split: str | None) -> Operand:
    layout = matrix.layout
    # A broadcast axis is copied once, unless that would leave the outer axes in several runs.
    repeats = [stride == 0 for stride in layout.batch_strides]
    if not all(repeats[1:]):
        repeats[1:] = [False] * len(repeats[1:])
    batches = tuple(1 if once else size for size, once in zip(layout.batches, repeats, strict=True))
    cols = round_up(layout.cols, 8) if split else layout.cols
    k = cols * SPLIT_PRODUCTS if split else cols
    line = LINE_BYTES // (2 if split else item_bytes)
    target = dense(layout.rows, cols, round_up(k, line if k > line else TMA_ALIGNMENT), batches)
    source = Matrix(layout._replace(batches=batches), matrix.aligned)
    strides = tuple(0 if once else s for s, once in zip(target.batch_strides, repeats, strict=True))
    packed = kernel_layout(target._replace(cols=k, batches=layout.batches, batch_strides=strides))
    assert packed is not None
    return Operand(packed, True, plan_copy(source, target, item_bytes, split))
