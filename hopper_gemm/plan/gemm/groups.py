"""Grouped products: the tile scheduler's other source of work.

Offsets that only the device sees cut the rows, or K, into *groups*. A small kernel checks them and
writes a *table* of the work, so the GEMM finds any block with one look at it.

A problem describes this as a batch with a matrix for each group, in which the operands that are cut
are the same for all. As in `schedule.py`, the kernels trace these functions, and tests use `int`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from hopper_gemm.plan.gemm.schedule import CtaCoord, Schedule, Span, Tile, WorkRange, WorkTile
from hopper_gemm.plan.integers import Divisor, smaller
from hopper_gemm.plan.layout import Layout

# What the groups cut: the rows of A and of the result; once swapped, its columns and B; or K.
ROWS, COLUMNS, DEPTH = "rows", "columns", "k"
MAX_LINES = 1 << 30  # along that axis
TABLE_WARPS = 8  # of a CTA of the table's kernel


class Grouping(NamedTuple):
    """How a product is grouped."""

    axis: str
    gathered: str = ""  # "a" or "b", if that operand's lines along the axis are picked by an index

    def cuts(self, operand: str) -> bool:
        """Whether the groups cut "a" or "b"."""
        return self.axis in (DEPTH, ROWS if operand == "a" else COLUMNS)

    def swapped(self) -> "Grouping":
        axis = {ROWS: COLUMNS, COLUMNS: ROWS, DEPTH: DEPTH}[self.axis]
        return Grouping(axis, {"a": "b", "b": "a", "": ""}[self.gathered])

    def __str__(self) -> str:
        return f"grouped{self.axis}" + (f"_gathering{self.gathered}" if self.gathered else "")


@dataclass(frozen=True)
class TableSpec:
    """All that the table's kernel is compiled for."""

    axis: str
    results: int  # of the GEMM, whose parts that no group covers it fills

    @property
    def name(self) -> str:
        return f"group_table_{self.axis}_{self.results}"


class Entry(NamedTuple):
    """A row of the table. A *unit* is a row of blocks, or a K step.

    For rows there is an entry for each unit, which describes that unit's band. For K there is one
    for each group, the longest first, so that the workers end together.
    """

    group: int
    begin: int  # the band's first row, or the group's first K
    end: int  # of the group
    first: int  # the index of the band's first entry
    units: int  # in the band, or in the group


class Table(Protocol):
    def length(self) -> int: ...

    def entry(self, index: int) -> Entry: ...


class Groups(NamedTuple):
    """The sizes from which a table is made, and the functions that make it."""

    groups: int
    lines: int  # in all: rows, or K
    unit: Divisor  # in lines
    band: Divisor  # in units

    def is_sound(self, begin: int, end: int) -> bool:
        """Of a group's two offsets, as unsigned numbers."""
        return (begin <= end) & (end <= self.lines)

    def entries(self, axis: str, size: int) -> int:
        """How many entries a group of so many lines has."""
        return self._units(size) if axis == ROWS else type(size)(1)

    def precedes(self, axis: str, group: int, size: int, other: int, other_size: int) -> bool:
        """Whether a group's entries come before another's."""
        if axis == ROWS:
            return group < other
        return (size > other_size) | ((size == other_size) & (group < other))

    def entry(self, axis: str, group: int, begin: int, end: int, first: int, index: int) -> Entry:
        """One of a group's entries, which start at `first` in the table."""
        units = self._units(end - begin)
        if axis == DEPTH:
            return Entry(group, begin, end, first, units)
        above = self.band.floor(index) * self.band.value
        height = smaller(self.band.value, units - above)
        return Entry(group, begin + above * self.unit.value, end, first + above, height)

    def _units(self, size: int) -> int:
        return self.unit.floor(size + self.unit.value - 1)


def most_entries(axis: str, groups: int, lines: int, unit: int) -> int:
    """The longest table that sound offsets can give."""
    nonempty = min(groups, lines)
    return (lines - nonempty) // unit + nonempty if axis == ROWS else groups


def used_groups(groups: int, rows: int) -> float:
    """How many groups have any rows, if those choose their groups at random."""
    return -groups * math.expm1(-rows / groups)


def table_bytes(entries: int) -> int:
    """The length is a word, and the entries follow it."""
    return 4 * (1 + entries * len(Entry._fields))


class RowSchedule(NamedTuple):
    """`Schedule`'s functions for groups of rows. A band never holds rows of two groups."""

    dense: Schedule
    table: Table

    def work_range(self, worker: int) -> WorkRange:
        blocks = self.table.length() * self.dense.blocks_n
        return self.dense._replace(whole_blocks=blocks).work_range(worker)

    def work_tile(self, work_range: WorkRange, index: int) -> WorkTile:
        return self.dense.work_tile(work_range, index)

    def tile(self, block: int, cta: CtaCoord) -> Tile:
        """Its row is counted from the top of its band."""
        dense = self.dense
        band = self.table.entry(block // dense.blocks_n)
        in_band = block - band.first * dense.blocks_n
        col = in_band // band.units
        row = (in_band - col * band.units) * dense.block_m + cta.row
        records = band.first * dense.block_m, band.group * dense.blocks_n * dense.block_n
        span = Span(band.begin, band.end, *records)
        return Tile(row, col * dense.block_n + cta.col, band.group, type(row)(0), span)


class ColumnSchedule(NamedTuple):
    """`RowSchedule`, transposed. So `blocks_n` of `dense` counts blocks along the rows."""

    dense: Schedule
    table: Table

    def work_range(self, worker: int) -> WorkRange:
        return self._upright().work_range(worker)

    def work_tile(self, work_range: WorkRange, index: int) -> WorkTile:
        return self.dense.work_tile(work_range, index)

    def tile(self, block: int, cta: CtaCoord) -> Tile:
        tile = self._upright().tile(block, CtaCoord(cta.worker, cta.col, cta.row))
        return tile._replace(row=tile.col, col=tile.row)

    def _upright(self) -> RowSchedule:
        dense = self.dense
        return RowSchedule(dense._replace(block_m=dense.block_n, block_n=dense.block_m), self.table)


class DepthSchedule(NamedTuple):
    """`Schedule`'s functions for groups along K. An empty group has tiles of no steps."""

    dense: Schedule
    table: Table

    def work_range(self, worker: int) -> WorkRange:
        blocks = self.table.length() * self.dense.matrix_blocks.value
        return self.dense._replace(whole_blocks=blocks).work_range(worker)

    def work_tile(self, work_range: WorkRange, index: int) -> WorkTile:
        work = self.dense.work_tile(work_range, index)
        return work._replace(steps=self._group(work.block).units)

    def tile(self, block: int, cta: CtaCoord) -> Tile:
        group, tile = self._group(block), self.dense.tile(block, cta)
        span = Span(group.begin, group.end, type(block)(0), type(block)(0))
        return tile._replace(inner_batch=group.group, span=span)

    def _group(self, block: int) -> Entry:
        return self.table.entry(self.dense.matrix_blocks.floor(block))


SCHEDULES = {ROWS: RowSchedule, COLUMNS: ColumnSchedule, DEPTH: DepthSchedule}


# TMA clips only at the end of an axis, and a group may end anywhere. So a matrix is mapped with
# 2^30 rows, which an inner batch axis shifts a row at a time, until the map ends where the group
# does. The outer one takes the 2^30 rows back off: its stride wraps round, past 2^64.


def clippable(matrix: Layout) -> Layout:
    """The tensor map's layout for a row-major matrix whose rows `clipped` will address."""
    stride, sizes = matrix.row_stride, (MAX_LINES + 1,) * 2
    strides = stride, (1 << 64) // MAX_LINES - stride
    return Layout(MAX_LINES, matrix.cols, stride, 1, sizes, strides)


def clipped(row: int, end: int) -> tuple[int, tuple[int, int]]:
    """The row and the batch at which that map has this row, and nothing from row `end` on."""
    return row + MAX_LINES - end, (end, type(end)(MAX_LINES))
