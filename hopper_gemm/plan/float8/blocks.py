"""FP8's ranges, and the blocks of elements that share a scale."""

from collections.abc import Sequence
from typing import NamedTuple

from hopper_gemm.plan.integers import ceil_div

# A scale stays between these, so that it and its reciprocal are both finite and normal.
SMALLEST_SCALE = 2.0**-126
LARGEST_ABSMAX = (2 - 2.0**-23) * 2.0**127

WHOLE = 2**31  # as the side of a block: longer than any matrix's

Block = tuple[int, int]  # rows and columns

# Of an operand's rows and of K, as a GEMM takes them.
OPERAND_BLOCKS: tuple[Block, ...] = ((WHOLE, WHOLE), (1, WHOLE), (1, 128), (128, 128), (256, 256))


class Quantization(NamedTuple):
    """A form of FP8: the block that shares a scale, and the dtype."""

    block: Block
    dtype: str


def blocks_along(size: int, side: int) -> int:
    return 1 if side == WHOLE else ceil_div(size, side)


def scales_shape(shape: Sequence[int], block: Block) -> tuple[int, int]:
    """The shape of a matrix's scales, one for each block."""
    return blocks_along(shape[0], block[0]), blocks_along(shape[1], block[1])
