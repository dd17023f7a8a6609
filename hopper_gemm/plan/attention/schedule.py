"""The tile schedulers of attention. The kernels trace them, and tests run them on `int`.

Work tiles differ in length, so workers draw *tickets* from a counter. A ticket names a *slot*,
which is a tile's place along the sequences, and a *unit*, which is all else: batch entry, head and
split. Packed sequences have at most one empty slot each, so a search finds a slot's sequence.
"""

from collections.abc import Callable
from typing import NamedTuple

from hopper_gemm.plan.attention.mask import Sequence, Window
from hopper_gemm.plan.integers import Divisor, ceil_div, larger, select, smaller

END = -1  # the steps of the work tile that follows the last

# From a batch entry and a slot, to its sequence and the first line of that which it covers.
Locate = Callable[[int, int], tuple[Sequence, int]]


def first_slot(begin: int, number: int, lines: Divisor) -> int:
    """Of the packed sequence of this number, which starts at row `begin`."""
    return lines.floor(begin) + number


class Band(NamedTuple):
    """Some slots of every unit."""

    first_ticket: int
    first_slot: int
    section_tickets: Divisor


class Order(NamedTuple):
    """The order of the tickets: band by band, section by section, slot by slot.

    A *section* is as many units as share L2 well. The first slots are the longest, so the later
    bands fill the gaps that they leave.
    """

    tickets: int
    first: Band
    second: Band
    third: Band
    section_units: Divisor
    last_section: int
    last_units: Divisor

    @staticmethod
    def of(slots: int, units: int, most_units: int, is_banded: bool) -> "Order":
        size = ceil_div(units, ceil_div(units, max(1, most_units)))
        edges = [0, slots - slots // 2, slots - slots // 4] if is_banded else [0, slots, slots]
        first, second, third = (
            Band(begin * units, begin, Divisor.of(max(1, end - begin) * size))
            for begin, end in zip(edges, [*edges[1:], slots], strict=True)
        )
        last = (units - 1) // size
        sections = Divisor.of(size), last, Divisor.of(units - last * size)
        return Order(slots * units, first, second, third, *sections)

    def place(self, ticket: int) -> tuple[int, int]:
        """A ticket's slot and unit."""
        slot, unit = self._in_band(self.first, ticket)
        for band in (self.second, self.third):
            is_in = ticket >= band.first_ticket
            own_slot, own_unit = self._in_band(band, (ticket - band.first_ticket) * is_in)
            slot, unit = select(is_in, own_slot, slot), select(is_in, own_unit, unit)
        return slot, unit

    def _in_band(self, band: Band, index: int) -> tuple[int, int]:
        section, in_section = band.section_tickets.divmod(index)
        slot, unit = self.section_units.divmod(in_section)
        last_slot, last_unit = self.last_units.divmod(in_section)
        is_last = section == self.last_section
        slot, unit = select(is_last, last_slot, slot), select(is_last, last_unit, unit)
        return band.first_slot + slot, section * self.section_units.value + unit


class ForwardTile(NamedTuple):
    """Some queries of some heads, and a range of keys, which is walked a step at a time."""

    steps: int  # 0 for an empty slot. Queries that see nothing take one step, past the last key.
    head: int  # the first
    query: int
    key: int
    split: int
    sequence: Sequence


class ForwardSchedule(NamedTuple):
    """A tile has `rows` queries of each of `heads` heads. A cluster's tiles have the same keys."""

    order: Order
    window: Window
    slots: int
    rows: Divisor
    heads: int
    rank_rows: int  # from one CTA's tile to the next one's. Either this or the next is 0.
    rank_heads: int
    cluster_rows: Divisor
    cluster_heads: int
    head_blocks: Divisor
    group: Divisor  # the query heads of a key head
    splits: Divisor
    step_keys: Divisor

    def tile(self, ticket: int, rank: int, locate: Locate) -> ForwardTile:
        """That of the CTA of this rank. The last queries come first, since they see the most."""
        slot, unit = self.order.place(ticket)
        unsplit, split = self.splits.divmod(unit)
        batch, head_block = self.head_blocks.divmod(unsplit)
        sequence, top = locate(batch, self.slots - 1 - slot)
        bottom = smaller(top + self.cluster_rows.value, sequence.queries) - 1
        begin, end = self.window.keys_of(sequence, top, bottom)
        steps = self.step_keys.floor(larger(end - begin, 0) + self.step_keys.value - 1)
        first, past = self.splits.floor(steps * split), self.splits.floor(steps * (split + 1))
        return ForwardTile(
            steps=larger(past - first, 1) * (top < sequence.queries),
            head=head_block * self.cluster_heads + rank * self.rank_heads,
            query=top + rank * self.rank_rows,
            key=select(first < past, begin + first * self.step_keys.value, sequence.keys),
            split=split,
            sequence=sequence,
        )


class BackwardTile(NamedTuple):
    """Some keys of one head, and the tiles of queries that see them, walked from the last.

    Each step adds to one tile of the queries' gradient. The work tiles of a sequence take turns
    there, in the order of their keys, and so of their tickets.
    """

    steps: int
    head: int  # of the keys' gradients, which may have several parts for each head of the keys
    key: int  # at or past the sequence's keys for an empty slot
    last_tile: int
    query_tiles: int
    shared_end: int  # the work tile before has added to the tiles before this one
    sequence: Sequence


class BackwardSchedule(NamedTuple):
    order: Order
    window: Window
    heads: Divisor
    parts: Divisor  # of each head of the keys
    group: int  # the query heads of a part
    abreast: Divisor  # how many of those take each tile of queries before the walk goes on
    tile_keys: Divisor
    step_queries: Divisor

    def tile(self, ticket: int, locate: Locate) -> BackwardTile:
        slot, unit = self.order.place(ticket)
        batch, head = self.heads.divmod(unit)
        sequence, key = locate(batch, slot)
        begin, end = self._query_tiles(sequence, key)
        shared_end = self._query_tiles(sequence, key - self.tile_keys.value)[1]
        count = end - begin
        return BackwardTile(count * self.group, head, key, end - 1, count, shared_end, sequence)

    def step(self, tile: BackwardTile, step: int) -> tuple[int, int]:
        """A step's tile of queries, and their head."""
        strides, beside = self.abreast.divmod(step)
        walk = strides // tile.query_tiles
        head = tile.head * self.group + walk * self.abreast.value + beside
        return tile.last_tile - (strides - walk * tile.query_tiles), head

    def turn(self, tile: BackwardTile, query_tile: int) -> int:
        """The mark to wait for on a tile of queries; or 0, for the first to add to it."""
        return self.tile_keys.floor(tile.key) * (query_tile < tile.shared_end)

    def mark(self, tile: BackwardTile) -> int:
        """The mark to leave there afterwards."""
        return self.tile_keys.floor(tile.key) + 1

    def _query_tiles(self, sequence: Sequence, key: int) -> tuple[int, int]:
        begin, end = self.window.queries_of(sequence, key, key + self.tile_keys.value - 1)
        size, has_any = self.step_queries, begin < end
        return size.floor(begin * has_any), size.floor((end + size.value - 1) * has_any)
