"""A packed weight as the kernels see it."""

from dataclasses import dataclass
from typing import NamedTuple

from hopper_gemm.plan.dtypes import ITEM_BYTES, SHORT_NAMES
from hopper_gemm.plan.integers import round_up
from hopper_gemm.plan.layout import Layout, Matrix, tma_layout
from hopper_gemm.plan.packed.packing import Packing

CHUNK_DEPTH = 64  # the K that a consumer decodes at a time
BOX_ALIGNMENT = 128  # of a TMA load's target
DEQUANTIZE_THREADS = 128  # of a CTA
DEQUANTIZE_ROWS = 4  # of a thread
DEQUANTIZE_ITEMS = 8  # that it writes of each: one pair from each word of a run
_DEEPEST_STAGE = 256


class Decoding(NamedTuple):
    """What a kernel is compiled for, of a packed weight."""

    format: str
    bits: int
    scale_dtype: str
    has_zeros: bool

    @property
    def factor_dtypes(self) -> tuple[str, ...]:
        """A group's *factors* are its scale, and then any zero point."""
        return (self.scale_dtype, "uint8") if self.has_zeros else (self.scale_dtype,)

    def __str__(self) -> str:
        return f"{self.format}{'z' * self.has_zeros}{SHORT_NAMES[self.scale_dtype]}"


class PackedMatrices(NamedTuple):
    """The tensors of a product's packed operand."""

    decoding: Decoding
    packing: Packing
    codes: tuple[Matrix, ...]  # of each part, in bytes
    factors: tuple[Matrix, ...]  # each part's scales, and then each one's zero points

    @property
    def group_shift(self) -> int:
        """A K, shifted right by this, is its group."""
        return (self.packing.group_size - 1).bit_length()

    @property
    def group_depth(self) -> int:
        """The K that shares a scale, as far as a stage can tell."""
        return (
            min(self.packing.group_size, _DEEPEST_STAGE)
            if self.packing.groups > 1
            else _DEEPEST_STAGE
        )

    @property
    def is_readable(self) -> bool:
        """Whether TMA can load all of it, and no stage has a part of one group beside another."""
        has_shift = self.packing.groups == 1 or self.packing.group_size.bit_count() == 1
        return has_shift and len(self.layouts()) == len(self.codes) + len(self.factors)

    def layouts(self) -> list[Layout]:
        """For the tensor maps of the codes, and then of the factors."""
        dtypes = [x for x in ("uint8", *self.decoding.factor_dtypes) for _ in self.codes]
        pairs = zip((*self.codes, *self.factors), dtypes, strict=True)
        return list(filter(None, (tma_layout(matrix, ITEM_BYTES[x]) for matrix, x in pairs)))


class FactorBox(NamedTuple):
    """One part's scales or zero points in a stage, which has a line of them for each group."""

    dtype: str
    rows: int
    groups: int
    offset: int  # in bytes, from the first box

    @property
    def bytes(self) -> int:
        return self.rows * self.groups * ITEM_BYTES[self.dtype]

    @property
    def end(self) -> int:
        return round_up(self.offset + self.bytes, BOX_ALIGNMENT)


def factor_boxes(decoding: Decoding, parts: int, rows: int, groups: int) -> tuple[FactorBox, ...]:
    """In the order of `PackedMatrices.factors`."""
    boxes: list[FactorBox] = []
    for dtype in decoding.factor_dtypes:
        for _ in range(parts):
            boxes.append(FactorBox(dtype, rows, groups, boxes[-1].end if boxes else 0))
    return tuple(boxes)


@dataclass(frozen=True)
class DequantizeSpec:
    """All that the kernel which dequantises a whole weight is compiled for."""

    decoding: Decoding
    dtype: str

    @property
    def name(self) -> str:
        return f"dequantize_{self.decoding}_{SHORT_NAMES[self.dtype]}"
