"""How each operand reaches the GEMM kernel: where it lies, or through a repacked copy."""

from typing import NamedTuple

from hopper_gemm.plan.dtypes import ITEM_BYTES, SPLIT_PRODUCTS
from hopper_gemm.plan.gemm.groups import COLUMNS, DEPTH
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.hardware import LINE_BYTES, TMA_ALIGNMENT
from hopper_gemm.plan.integers import ceil_div, round_up
from hopper_gemm.plan.layout import Layout, Matrix, dense, kernel_layout, tma_layout
from hopper_gemm.plan.repack import Copy, plan_copy

_WIDE_TILES = (128, 192, 256)


class Operand(NamedTuple):
    """One operand as the GEMM reads it, and the copy that makes it so, if any."""

    layout: Layout  # as the GEMM reads it
    k_major: bool
    copy: Copy | None


class Operands(NamedTuple):
    """Each part of A and of B, as the GEMM reads them."""

    dtype: str  # as the GEMM reads it
    a: tuple[Operand, ...]
    b: tuple[Operand, ...]
    stack: tuple[Operand, ...] = ()
    terms: tuple["Operands", ...] = ()

    @property
    def k(self) -> int:
        return sum(term.a[0].layout.cols for term in (self, *self.terms))

    @property
    def further(self) -> list[Operand]:
        """The stack, and then each further term's A and B."""
        return [*self.stack, *(x for term in self.terms for x in (*term.a, *term.b))]

    @property
    def copies(self) -> list[Copy | None]:
        return [operand.copy for operand in (*self.a, *self.b, *self.further)]

    @property
    def lie_alike(self) -> bool:
        """Whether one WGMMA can read every A, and every B."""
        terms = (self, *self.terms)
        of_b = {x.k_major for x in (*self.stack, *(term.b[0] for term in terms))}
        return len({term.a[0].k_major for term in terms}) == len(of_b) == 1

    def k_steps(self, tile_k: int) -> int:
        """Each term takes whole steps."""
        return sum(ceil_div(term.a[0].layout.cols, tile_k) for term in (self, *self.terms))


def stage(problem: Problem) -> Operands:
    """Decides which operands are read where they lie, and which are repacked or split.

    A packed problem must have been swapped.
    """
    dtype, grouping = problem.dtype, problem.grouping
    if grouping and grouping.axis == DEPTH:
        a, b = (tuple(_by_columns(x, dtype) for x in parts) for parts in (problem.a, problem.b))
        return Operands(dtype, a, b)
    if dtype == "float32" and problem.presplit:
        a = tuple(_packed(part, 4, "a") for part in problem.a)
        return Operands("bfloat16", a, tuple(_packed(part, 4, "b") for part in problem.b))
    if problem.packed:
        decoded = tuple(Operand(matrix.layout, True, None) for matrix in problem.a)
        return Operands(dtype, decoded, (_by_rows(problem.b[0], dtype),))
    if grouping and grouping.axis == COLUMNS:
        return Operands(dtype, _staged_parts(problem.a, dtype), (_by_rows(problem.b[0], dtype),))
    if grouping:
        return Operands(dtype, (_by_rows(problem.a[0], dtype),), _staged_parts(problem.b, dtype))
    stack = tuple(_staged(matrix, dtype) for matrix in problem.stack)
    terms = tuple(_staged_term(*term, dtype) for term in problem.terms)
    return _staged_term(problem.a, problem.b, dtype)._replace(stack=stack, terms=terms)


def reads_sections(problem: Problem) -> bool:
    """Whether the kernel can take the stack and the terms as they are, in tiles that are fast."""
    is_16_bit = ITEM_BYTES[problem.dtype] == 2
    fits = not problem.stack or any(map(problem.fits_tiles, _WIDE_TILES))
    return is_16_bit and fits and stage(problem).lie_alike


def can_gather(problem: Problem) -> bool:
    """Whether the producer's threads can read the gathered operand, 16 bytes at a time."""
    assert problem.grouping is not None
    operands, item_bytes = stage(problem._replace(packed=None)), ITEM_BYTES[problem.dtype]
    (layout, k_major, copy), *partners = (
        operands.a if problem.grouping.gathered == "a" else operands.b
    )
    line_bytes = (layout.cols if k_major else layout.rows) * item_bytes
    is_near = max(layout.row_stride, layout.col_stride) * item_bytes < 1 << 32
    return item_bytes <= 2 and is_near and not (copy or partners or line_bytes % TMA_ALIGNMENT)


def _by_rows(matrix: Matrix, dtype: str) -> Operand:
    """The operand, K-major. A group may start on any line, but not within one."""
    layout = tma_layout(matrix, ITEM_BYTES[dtype])
    return Operand(layout, True, None) if layout else _packed(matrix, ITEM_BYTES[dtype], None)


def _by_columns(matrix: Matrix, dtype: str) -> Operand:
    """The operand, with a line for each K."""
    layout, _, copy = _by_rows(matrix.transposed(), dtype)
    return Operand(layout.transposed(), False, copy)


def _staged_term(a: tuple[Matrix, ...], b: tuple[Matrix, ...], dtype: str) -> Operands:
    return Operands(dtype, _staged_parts(a, dtype), _staged_parts(b, dtype))


def _staged_parts(matrices: tuple[Matrix, ...], dtype: str) -> tuple[Operand, ...]:
    parts = tuple(_staged(matrix, dtype) for matrix in matrices)
    if parts[0].k_major != parts[-1].k_major:  # they share a stage, which has one layout
        parts = tuple(_packed(matrix, ITEM_BYTES[dtype], None) for matrix in matrices)
    return parts


def _staged(matrix: Matrix, dtype: str) -> Operand:
    """The operand where it lies if TMA and WGMMA can read it so, or else its copy."""
    item_bytes = ITEM_BYTES[dtype]
    if layout := tma_layout(matrix, item_bytes):
        return Operand(layout, True, None)
    # WGMMA transposes 16-bit operands only, which the terms of fp32 are.
    can_transpose = item_bytes == 2 or dtype == "float32"
    if can_transpose and (layout := tma_layout(matrix.transposed(), item_bytes)):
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
