"""From a grouped product's offsets to its table of work, which `plan/gemm/groups.py` describes.

Each warp reads all the offsets, so none waits for another. It then writes one group's entries, and
its share of what no group covers: zeros past the last offset. Offsets that fall, or pass the end,
give an empty table, and NaN in all of every result.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int64, Uint8, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.arguments import typed
from hopper_gemm.device.elementwise import either, sum_of_warp, sum_up_to_lane
from hopper_gemm.device.memory import read, vector
from hopper_gemm.plan.gemm.groups import ROWS, TABLE_WARPS, Entry, Groups, TableSpec
from hopper_gemm.plan.hardware import TMA_ALIGNMENT, WARP
from hopper_gemm.plan.integers import ceil_div

_WORDS = len(Entry._fields)
_THREADS = TABLE_WARPS * WARP


class Table(NamedTuple):
    """The table in global memory."""

    address: Int64

    def length(self) -> Uint32:
        return self._word(0)

    def entry(self, index: Uint32) -> Entry:
        return Entry(*(self._word(1 + index * _WORDS + field) for field in range(_WORDS)))

    def write(self, first_word: Uint32, values: Sequence[Uint32]) -> None:
        for word, value in enumerate(values):
            vector(Uint32, self.address + Int64(first_word + word) * 4, 1)[0] = value

    def _word(self, index: Uint32) -> Uint32:
        return Uint32(read(self.address, index, Uint32))


class _Offsets(NamedTuple):
    """Each group's end. They are read as unsigned, so a negative one lies past any matrix."""

    address: Int64
    stride: Int64

    def bounds(self, group: Uint32) -> tuple[Uint32, Uint32]:
        before = Uint32(read(self.address, (cutlass.max(group, 1) - 1) * self.stride, Uint32))
        return before * (group > 0), Uint32(read(self.address, group * self.stride, Uint32))


class ScannedTable(NamedTuple):
    """The entries of groups of rows, which a whole warp finds in sound, contiguous offsets.

    That is quicker than a launch, for a kernel whose CTAs have only a few tiles each.
    """

    address: Int64
    groups: Groups

    def length(self) -> Uint32:
        return _count_entries(self)

    def entry(self, index: Uint32) -> Entry:
        group, begin, end, first = _find_group(self, index)
        return self.groups.entry(ROWS, group, begin, end, first, index - first)

    def look_at(self, group: Uint32) -> tuple[Uint32, Uint32, Uint32]:
        """A group's bounds, and how many entries it has. One past the last has none."""
        count = self.groups.groups
        begin, end = _Offsets(self.address, Int64(1)).bounds(cutlass.min(group, count - 1))
        return begin, end, self.groups.entries(ROWS, end - begin) * (group < count)


@cute.jit
def _count_entries(table: ScannedTable) -> Uint32:
    count = Uint32(0)
    for turn in cutlass.range(ceil_div(table.groups.groups, WARP), unroll=4):
        count += table.look_at(Uint32(turn) * WARP + Uint32(cute.arch.lane_idx()))[2]
    return sum_of_warp(count)


@cute.jit
def _find_group(table: ScannedTable, index: Uint32) -> tuple[Uint32, Uint32, Uint32, Uint32]:
    """The group that has this entry, its bounds, and the index of its first entry."""
    passed, found, first = Uint32(0), Uint32(0), Uint32(0)
    for turn in cutlass.range(ceil_div(table.groups.groups, WARP), unroll=4):
        entries = table.look_at(Uint32(turn) * WARP + Uint32(cute.arch.lane_idx()))[2]
        ends_before = passed + sum_up_to_lane(entries) <= index
        found += Uint32(ends_before)
        first += entries * ends_before
        passed += sum_of_warp(entries)
    group = sum_of_warp(found)
    begin, end, _ = table.look_at(group)
    return group, begin, end, sum_of_warp(first)


@cute.kernel
def group_table(
    axis: Constexpr[str], groups: Groups, offsets: _Offsets, table: Table, results: Any
) -> None:
    """`results` has the address of each contiguous result, its rows, and the bytes of one."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    lane = Uint32(cute.arch.lane_idx())
    warp = Uint32(cute.arch.block_idx()[0]) * TABLE_WARPS + Uint32(cute.arch.warp_idx())
    group = cutlass.min(warp, groups.groups - 1)
    begin, end = offsets.bounds(group)
    first, length, faults = Uint32(0), Uint32(0), Uint32(0)
    for other in cutlass.range(lane, groups.groups, WARP, unroll=4):
        others_begin, others_end = offsets.bounds(Uint32(other))
        size = others_end - others_begin
        entries = groups.entries(axis, size)
        first += entries * groups.precedes(axis, Uint32(other), size, group, end - begin)
        length += entries
        faults += Uint32(1) - Uint32(groups.is_sound(others_begin, others_end))
    first, length, is_sound = sum_of_warp(first), sum_of_warp(length), sum_of_warp(faults) == 0

    if (warp == 0) & (lane == 0):
        table.write(Uint32(0), [length * is_sound])
    if is_sound & (warp < groups.groups):
        for index in cutlass.range(lane, groups.entries(axis, end - begin), WARP, unroll=1):
            entry = groups.entry(axis, group, begin, end, first, Uint32(index))
            table.write(1 + (first + Uint32(index)) * _WORDS, entry)

    last_end = offsets.bounds(groups.groups - 1)[1]
    pattern = either(is_sound, Uint32(0), Uint32(0xFFFFFFFF))  # that is NaN in every dtype
    for which in cutlass.range_constexpr(len(results)):
        address, (rows, row_bytes) = results[which]
        covered = cutlass.min(Int64(last_end), rows) if cutlass.const_expr(axis == ROWS) else rows
        _fill(address + covered * row_bytes * is_sound, address + rows * row_bytes, pattern)


@cute.jit
def _fill(begin: Int64, end: Int64, pattern: Uint32) -> None:
    """All threads: fills a range of memory with a word whose bytes are all the same."""
    thread = Int64(cute.arch.block_idx()[0]) * _THREADS + Int64(cute.arch.thread_idx()[0])
    if (thread < TMA_ALIGNMENT) & (thread < end - begin):  # the ends, which vectors may miss
        vector(Uint8, begin + thread, 1)[0] = Uint8(pattern)
        vector(Uint8, end - 1 - thread, 1)[0] = Uint8(pattern)
    address = ((begin + TMA_ALIGNMENT - 1) & -TMA_ALIGNMENT) + thread * TMA_ALIGNMENT
    while address + TMA_ALIGNMENT <= end:
        ptx.emit("st.global.v4.b32 [$0], {$1, $1, $1, $1};", address, pattern)
        address += Int64(cute.arch.grid_dim()[0]) * (_THREADS * TMA_ALIGNMENT)


@cute.jit
def launch(
    spec: Constexpr[TableSpec],
    groups: Groups,
    stride: Int64,
    sizes: Any,
    ctas: Uint32,
    *of_call: Any,
) -> None:
    """`of_call` is the address of the offsets, of the table and of each result; then the stream."""
    group_table.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    offsets, table = _Offsets(of_call[0], stride), Table(of_call[1])
    results = list(zip(of_call[2:-1], sizes, strict=True))
    group_table(spec.axis, groups, offsets, table, results).launch(
        grid=(ctas, 1, 1), block=(_THREADS, 1, 1), use_pdl=True, stream=of_call[-1]
    )


def signature(spec: TableSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    sizes, addresses = ((Int64(0), Int64(0)),) * spec.results, (Int64(0),) * (2 + spec.results)
    return spec, typed(Groups), Int64(0), sizes, Uint32(0), *addresses
