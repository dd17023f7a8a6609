"""How tiles lie in shared memory."""

import math
from dataclasses import dataclass
from functools import cached_property

from hopper_gemm.plan.card import CLUSTER_SIZES
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.hardware import CORE_LINES, WARP_ROWS, swizzle_span
from hopper_gemm.plan.integers import ceil_div


@dataclass(frozen=True)
class OperandTile:
    """One stage of an operand in shared memory.

    A *line* is a contiguous run of it: along K if it is K-major, and along its extent if not. Lines
    are cut into *panels*, one swizzle span wide, that lie one after another.
    """

    extent: int  # along M for A, along N for B
    depth: int  # along K
    dtype: str
    k_major: bool  # whether K is the contiguous dimension
    parts: int = 1  # a gate's weights come from two matrices, which each fill half of the extent

    @cached_property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @cached_property
    def lines(self) -> int:
        """How many lines each part has."""
        return self.extent // self.parts if self.k_major else self.depth

    @cached_property
    def line_bytes(self) -> int:
        return self.bytes // self.parts // self.lines

    @cached_property
    def bytes(self) -> int:
        return self.extent * self.depth * self.item_bytes

    @cached_property
    def span(self) -> int:
        """The bytes of a line that lie in one panel."""
        return swizzle_span(self.line_bytes)

    @cached_property
    def panel_bytes(self) -> int:
        return (self.extent if self.k_major else self.depth) * self.span

    @cached_property
    def part_bytes(self) -> int:
        """The distance from the start of one part to that of the next."""
        return self.lines * (self.span if self.k_major else self.line_bytes)

    @cached_property
    def transposed(self) -> "OperandTile":
        """The same memory, for a product that sums along the other axis."""
        return OperandTile(self.depth, self.extent, self.dtype, not self.k_major)

    @cached_property
    def max_multicast(self) -> int:
        """How many CTAs can each load a slice of whole swizzle patterns."""
        return math.gcd(self.lines // CORE_LINES, max(CLUSTER_SIZES))

    def lines_for(self, rows: int, ctas: int) -> int:
        """How many lines each of `ctas` CTAs loads, where the operand has `rows` rows.

        TMA fills zeros past a matrix four times more slowly than it loads. So an operand shorter
        than its tile leaves the rest unloaded: what lies there reaches no stored result.
        """
        lines = self.lines // ctas
        if not self.k_major:
            return lines
        return min(lines, rows, ceil_div(rows, ctas * CORE_LINES) * CORE_LINES)


@dataclass(frozen=True)
class Subtile:
    """The unit in which a warp stores its 16 rows of a result: one swizzle span of each."""

    dtype: str
    span: int  # bytes of a row

    @cached_property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @cached_property
    def cols(self) -> int:
        return self.span // self.item_bytes

    @cached_property
    def bytes(self) -> int:
        return WARP_ROWS * self.span
