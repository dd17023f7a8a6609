"""What the repack kernel is compiled for, and the plan of one copy."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.layout import BATCH_RANK, Layout, Matrix, View, access_name, coalesce

REPACK_THREADS = 256


@dataclass(frozen=True)
class RepackSpec:
    """A copy between strided matrices, whose columns are the destination's contiguous dimension."""

    item_bytes: int  # of the source
    batch_rank: int
    transposes: bool  # the source is contiguous along its rows instead
    vector_loads: bool
    vector_stores: bool
    split: str | None = None  # "a" or "b": write fp32 as that operand's bf16 terms

    @property
    def name(self) -> str:
        """The kernel's name, as a profiler shows it."""
        kind = f"split_{self.split}" if self.split else f"{8 * self.item_bytes}bit"
        access = access_name(self.vector_loads, self.vector_stores)
        return f"{'transpose' if self.transposes else 'copy'}_{kind}_{access}_b{self.batch_rank}"

    @property
    def side(self) -> int:
        """The side of the square fragment that a thread moves: at most 16 bytes of the target."""
        return min(8, 16 // self.target_item_bytes)

    @property
    def target_item_bytes(self) -> int:
        return 2 if self.split else self.item_bytes

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and columns that one CTA moves."""
        down, across = (16, 16) if self.transposes else (8, 32)
        return down * self.side, across * self.side


class Copy(NamedTuple):
    """One launch of the repack kernel."""

    spec: RepackSpec
    source: Layout
    target: Layout
    ctas: int
    bytes: int  # of the target


def plan_copy(source: Matrix, target: Layout, item_bytes: int, split: str | None = None) -> Copy:
    """A copy into rows that are contiguous. It may write on to the end of a row's last vector."""
    layout = source.layout
    transposes = layout.is_column_major
    lines = source.transposed() if transposes else source
    padding = max(0, BATCH_RANK - len(layout.batches))
    spec = RepackSpec(item_bytes, len(layout.batches) + padding, transposes, False, False, split)
    spec = RepackSpec(
        item_bytes,
        spec.batch_rank,
        transposes,
        vector_loads=lines.is_row_major(item_bytes) and lines.layout.cols % spec.side == 0,
        vector_stores=all(x % spec.side == 0 for x in (target.row_stride, *target.batch_strides)),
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


def plan_copy_between(source: View, target: View, item_bytes: int) -> Copy:
    """`plan_copy` for tensors of any rank. Its rows are along the source's closest axis."""
    order = sorted(range(len(target.shape)), key=target.strides.__getitem__)
    sizes = [target.shape[axis] for axis in order]
    read, written = coalesce(
        [Layout(1, 1, 0, 0, sizes, [x.strides[axis] for axis in order]) for x in (source, target)]
    )
    axes = list(zip(read.batches, read.batch_strides, written.batch_strides, strict=True))
    first = next((size for size in sizes if size > 1), 1)
    if len(axes) == 1 and axes[0][0] > first:  # a single row would leave most threads idle
        size, from_step, to_step = axes[0]
        axes = [(first, from_step, to_step), (size // first, first * from_step, first * to_step)]
    cols = axes.pop(0) if axes and axes[0][2] == 1 else (1, 1, 1)
    axes = axes or [(1, cols[0] * cols[1], cols[0])]
    rows = axes.pop(min(range(len(axes)), key=lambda axis: axes[axis][1] or math.inf))
    batches = tuple(size for size, _, _ in axes)
    from_layout, to_layout = (
        Layout(rows[0], cols[0], rows[side], cols[side], batches, tuple(x[side] for x in axes))
        for side in (1, 2)
    )
    return plan_copy(Matrix(from_layout, source.aligned), to_layout, item_bytes)
