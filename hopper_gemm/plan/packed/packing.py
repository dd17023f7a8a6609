"""How a packed weight lies in memory. This is version 1 of a stored format: it must never change.

A weight is N x K. Each element is a *code* of 4 or 8 bits, and each *group* of a row's elements has
a scale, and may have a zero point.

* A row's codes are contiguous, in *runs* of 16 bytes. The last run is padded with zeros.
* A run is four little-endian words. Its code `8 * j + 2 * w + h` is in word `w`, at bit
  `16 * h + bits * j`. So a word has the pairs that one lane gives to a WGMMA, whatever the tile.
* Scales and zero points are groups x N, with N padded to a multiple of 16, as TMA needs.
"""

from typing import NamedTuple

from hopper_gemm.plan.integers import ceil_div

VERSION = 1
RUN_BYTES = 16
GROUP_STEP = 32  # a group is whole runs, or all of a row
SCALES_PADDING = 16


class Packing(NamedTuple):
    """What a weight's tensors do not say about it."""

    format: str
    group_size: int  # `depth`, for one scale in each row
    depth: int  # K

    @property
    def groups(self) -> int:
        """Of each row. The last may be short."""
        return ceil_div(self.depth, self.group_size)

    def row_bytes(self, bits: int) -> int:
        return ceil_div(self.depth * bits, 8 * RUN_BYTES) * RUN_BYTES
