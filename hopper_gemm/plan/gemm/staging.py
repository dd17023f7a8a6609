"""How each operand reaches the GEMM kernel: where it lies, or through a repacked copy."""

from typing import NamedTuple

from hopper_gemm.plan.dtypes import ITEM_BYTES, SPLIT_PRODUCTS
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.hardware import LINE_BYTES, TMA_ALIGNMENT
from hopper_gemm.plan.integers import round_up
from hopper_gemm.plan.layout import Layout, Matrix, dense, kernel_layout, tma_layout
from hopper_gemm.plan.repack import Copy, plan_copy


class Operand(NamedTuple):
    """One operand as the GEMM reads it, and the copy that makes it so, if any."""

    layout: Layout  # as the GEMM reads it
    k_major: bool
    copy: Copy | None


class Operands(NamedTuple):
    """A, and each part of B, as the GEMM reads them."""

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
    """Decides which operands are read where they lie, and which are repacked or split."""
    dtype = problem.dtype
    if dtype == "float32":
        b = tuple(_packed(part, 4, "b") for part in problem.b)
        return Operands("bfloat16", _packed(problem.a, 4, "a"), b)
    b = tuple(_staged(part, dtype) for part in problem.b)
    if b[0].k_major != b[-1].k_major:  # one WGMMA reads both parts
        b = tuple(_packed(part, ITEM_BYTES[dtype], None) for part in problem.b)
    return Operands(dtype, _staged(problem.a, dtype), b)


def _staged(matrix: Matrix, dtype: str) -> Operand:
    """The operand where it lies if TMA and WGMMA can read it so, or else its copy."""
    item_bytes = ITEM_BYTES[dtype]
    if layout := tma_layout(matrix, item_bytes):
        return Operand(layout, True, None)
    # WGMMA transposes 16-bit operands only.
    if item_bytes == 2 and (layout := tma_layout(matrix.transposed(), item_bytes)):
        return Operand(layout.transposed(), False, None)
    return _packed(matrix, item_bytes, None)


def _packed(matrix: Matrix, item_bytes: int, split: str | None) -> Operand:
    """A K-major copy of the operand. `split` is "a" or "b" to write fp32 as bf16 terms."""
    layout = matrix.layout
    # A broadcast axis is copied once, unless that would leave the outer axes in several runs.
    repeats = [stride == 0 for stride in layout.batch_strides]
    if not all(repeats[1:]):
        repeats[1:] = [False] * len(repeats[1:])
    batches = tuple(1 if once else size for size, once in zip(layout.batches, repeats, strict=True))
    cols = round_up(layout.cols, 8) if split else layout.cols
    k = cols * SPLIT_PRODUCTS if split else cols
    line = LINE_BYTES // (2 if split else item_bytes)  # no TMA read then straddles two lines
    target = dense(layout.rows, cols, round_up(k, line if k > line else TMA_ALIGNMENT), batches)
    source = Matrix(layout._replace(batches=batches), matrix.aligned)
    strides = tuple(0 if once else s for s, once in zip(target.batch_strides, repeats, strict=True))
    packed = kernel_layout(target._replace(cols=k, batches=layout.batches, batch_strides=strides))
    assert packed is not None
    return Operand(packed, True, plan_copy(source, target, item_bytes, split))
