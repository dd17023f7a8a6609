"""From a step's products to its scores: the scale, the cap and the masks.

A thread has two rows of an accumulator. They are queries in the forward kernel, and keys in the
backward one. Either way each sees an interval of the columns.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from hopper_gemm.device import ptx
from hopper_gemm.device.elementwise import either
from hopper_gemm.device.wgmma import value_coord
from hopper_gemm.device.words import floats_in
from hopper_gemm.plan.attention.spec import Scale, Scores
from hopper_gemm.plan.dtypes import ITEM_BYTES

LOG2_E = math.log2(math.e)
_LOADS_AT_ONCE = 16


class Row(NamedTuple):
    """What one of a thread's rows sees."""

    begin: Int32
    end: Int32


@dataclass(frozen=True)
class Scoring:
    kind: Constexpr[Scores]
    scale: Scale

    @property
    def unit(self) -> Float32:
        """What a score is worth, in the softmax's natural units."""
        return Float32(1) if self.kind.are_scaled else self.scale.scale

    def apply_scale(self, values: cute.Tensor) -> None:
        """Leaves `tanh` of a capped score, which `apply_cap` must finish."""
        scale, cap = self.scale
        if self.kind.are_scaled:
            factor = scale / cap if self.kind.is_capped else scale
            for index in range(cute.size(values)):
                scaled = values[index] * factor
                values[index] = (
                    ptx.compute("tanh.approx", scaled) if self.kind.is_capped else scaled
                )

    def apply_cap(self, values: cute.Tensor) -> None:
        if self.kind.is_capped:
            values.store(values.load() * self.scale.cap)

    def apply_mask(
        self,
        values: cute.Tensor,
        rows: Sequence[Row],
        first_col: Int32,
        addresses: Sequence[Int64],
        col_stride: Int64 | int,
    ) -> None:
        """The caller's mask, if there is one. `addresses` are those of each row's column 0."""
        dtype = self.kind.mask_dtype
        if not dtype:
            return
        size, own_col = mask_item_bytes(self.kind), _own_col(first_col)
        starts = [address + Int64(own_col) * col_stride * size for address in addresses]
        for first in range(0, cute.size(values), _LOADS_AT_ONCE):
            words = {}
            for index in range(first, min(first + _LOADS_AT_ONCE, cute.size(values))):
                down, col = value_coord(index)
                address, end = starts[down // 8] + col * size * col_stride, rows[down // 8].end
                [words[index]] = ptx.load_if(col, end - own_col, address, size)
            for index, word in words.items():
                if dtype == "bool":
                    values[index] = either(word != 0, values[index], -math.inf)
                else:
                    values[index] += floats_in(word, dtype)[0]


def mask_item_bytes(kind: Scores) -> int:
    return ITEM_BYTES.get(kind.mask_dtype, 1)


@cute.jit
def hide(values: cute.Tensor, rows: Sequence[Row], first_col: Int32) -> None:
    """Sets what the rows do not see to -inf. Most steps have nothing to hide."""
    end_col, (upper, lower) = first_col + 2 * cute.size(values), rows
    has_edge = (cutlass.max(upper.begin, lower.begin) > first_col) | (
        cutlass.min(upper.end, lower.end) < end_col
    )
    if Boolean(cute.arch.vote_any_sync(has_edge)):
        _hide(values, rows, _own_col(first_col))


def _hide(values: cute.Tensor, rows: Sequence[Row], own_col: Int32) -> None:
    shifted = [(begin - own_col, end - own_col) for begin, end in rows]
    for index in range(cute.size(values)):
        down, col = value_coord(index)
        begin, end = shifted[down // 8]
        values[index] = either((begin <= col) & (end > col), values[index], -math.inf)


def _own_col(first_col: Int32) -> Int32:
    return first_col + Int32(cute.arch.lane_idx()) % 4 * 2
