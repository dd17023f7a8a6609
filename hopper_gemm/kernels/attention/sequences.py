"""Where a slot's sequence comes from; and the kernel that makes a table of packed sequences.

The table has a `Sequence` for each, and a word that is 0 or NaN. It also has one before them and
one after, whose queries see no key, for the rows that belong to none. Lengths that fall or pass the
rows give a table in which the last has every row, and NaN. So no other kernel meets a bad length.
"""

from collections.abc import Sequence as Many
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from hopper_gemm.device import ptx
from hopper_gemm.device.elementwise import either
from hopper_gemm.device.memory import Strided, read
from hopper_gemm.kernels.attention.arguments import bind, stand_ins
from hopper_gemm.plan.attention.mask import MAX_LENGTH, Sequence
from hopper_gemm.plan.attention.schedule import first_slot
from hopper_gemm.plan.attention.spec import (
    BOUNDED,
    PACKED,
    RECORD_BYTES,
    Lengths,
    SequenceTableSpec,
    Slots,
)
from hopper_gemm.plan.hardware import WARP
from hopper_gemm.plan.integers import Divisor
from hopper_gemm.plan.layout import Layout

_WORDS = RECORD_BYTES // 4
_POISON = len(Sequence._fields)  # the word of a record that is 0 or NaN
_THREADS = 256


class QueryTile(NamedTuple):
    """Where one of `QueryTiles` lies."""

    matrix: tuple[Int32, Int32]  # its head and batch entry
    row: Int32
    queries: Int32  # from that row to the sequence's end


@dataclass(frozen=True)
class Sequences:
    """A call's sequences. A whole warp asks them at once."""

    kind: Constexpr[str]
    lengths: Lengths
    address: Int64  # of the bounds, or of the table

    def locate(
        self, size: Divisor, by_keys: bool, entry: Int32, slot: Int32
    ) -> tuple[Sequence, Int32]:
        """A `Locate`, for slots of so many queries or keys."""
        if self.kind == PACKED:
            field = Sequence._fields.index("key_begin" if by_keys else "query_begin")
            number = _search(self, field, size, slot)
            sequence = Sequence(*(self.word(number, index) for index in range(_POISON)))
            return sequence, (slot - first_slot(sequence[field], number, size)) * size.value
        _, queries, keys, diagonal = self.lengths
        first, end = Int32(0), keys
        if self.kind == BOUNDED:
            first, end, diagonal = (
                Int32(read(self.address, 3 * entry + n, Int32)) for n in range(3)
            )
            first, end = _clamped(first, 0, keys), _clamped(end, 0, keys)
            diagonal = _clamped(diagonal, -MAX_LENGTH, MAX_LENGTH)
        sequence = Sequence(entry, Int32(0), queries, Int32(0), keys, first, end, diagonal)
        return sequence, slot * size.value

    def entry(self, sequence: Sequence) -> Int32:
        """The batch entry that has a sequence."""
        return Int32(0) if self.kind == PACKED else sequence.number

    def first_query_slot(self, sequence: Sequence, slots: Slots) -> Int32:
        if self.kind == PACKED:
            return first_slot(sequence.query_begin, sequence.number, slots.rows)
        return sequence.number * slots.of_entry.value

    def query_tile(self, slots: Slots, index: Int32) -> QueryTile:
        slot, head = slots.heads.divmod(index)
        sequence, top = self.locate(slots.rows, False, *slots.of_entry.divmod(slot))
        matrix = head, self.entry(sequence)
        return QueryTile(matrix, sequence.query_begin + top, sequence.queries - top)

    def poisoned(self, value: Float32) -> Float32:
        """NaN, if the lengths were bad."""
        return (
            value + self.word(Int32(0), _POISON).bitcast(Float32) if self.kind == PACKED else value
        )

    def word(self, number: Int32, index: int) -> Int32:
        return Int32(read(self.address, Int64(number) * _WORDS + index, Int32))


@cute.jit
def _search(table: Sequences, field: Constexpr[int], size: Divisor, slot: Int32) -> Int32:
    """The last sequence whose first slot is not past this one. Each round looks at 32."""
    count, lane = table.lengths.sequences, Int32(cute.arch.lane_idx())
    found, stride = Int32(0), Int32(1)
    while stride <= (count - 1) // WARP:
        stride *= WARP
    while stride > 0:
        number = found + cutlass.min(lane, (count - 1 - found) // stride) * stride
        is_before = first_slot(table.word(number, field), number, size) <= slot
        found = Int32(cute.arch.warp_redux_sync(number * is_before, "max"))
        stride //= WARP
    return found


def _clamped(value: Int32, least: Any, most: Any) -> Int32:
    return cutlass.min(cutlass.max(value, Int32(least)), Int32(most))


class _Tensors(NamedTuple):
    query_ends: Strided
    key_ends: Strided
    used_keys: Strided
    table: Strided


@cute.kernel
def sequence_table(spec: Constexpr[SequenceTableSpec], lengths: Lengths, tensors: _Tensors) -> None:
    """One CTA checks all the lengths, and then writes all the records."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    thread, faults = Int32(cute.arch.thread_idx()[0]), Int32(0)
    for number in cutlass.range(thread, lengths.sequences, _THREADS, unroll=1):
        faults |= _given(spec, lengths, tensors, number)[1]
    is_sound = ptx.count_in_cta(faults != 0) == 0
    for number in cutlass.range(thread, lengths.sequences, _THREADS, unroll=1):
        _write(lengths, tensors.table, _given(spec, lengths, tensors, number)[0], is_sound)


def _given(
    spec: SequenceTableSpec, lengths: Lengths, tensors: _Tensors, number: Int32
) -> tuple[Sequence, Int32]:
    """A sequence as the lengths have it, and whether those are bad."""
    given = lengths.sequences - 2
    is_first, is_last = number == 0, number == given + 1

    def span(ends: Strided, rows: Int32) -> tuple[Int32, Int32]:
        begin, end = (
            Int32(read(ends.address, _clamped(number + n, 0, given), Int32)) for n in (-1, 0)
        )
        return either(is_first, Int32(0), begin), either(is_last, rows, end)

    query_begin, query_end = span(tensors.query_ends, lengths.queries)
    key_begin, key_end = span(tensors.key_ends, lengths.keys)
    queries, keys, is_real = query_end - query_begin, key_end - key_begin, ~(is_first | is_last)
    used = keys * is_real
    if spec.has_used_keys:
        address = tensors.used_keys.address + Int64(number - 1) * 4
        used = Int32(ptx.load_if(0, Int32(is_real), address, 4)[0])
    is_bad = (query_end < query_begin) | (key_end < key_begin) | (used < 0) | (used > keys)
    sequence = Sequence(
        number, query_begin, queries, key_begin, keys, Int32(0), used, used - queries
    )
    return sequence, Int32(is_bad)


def _write(lengths: Lengths, table: Strided, sequence: Sequence, is_sound: Any) -> None:
    is_last, zero = sequence.number == lengths.sequences - 1, Int32(0)
    void = (
        sequence.number,
        zero,
        lengths.queries * is_last,
        zero,
        lengths.keys * is_last,
        *[zero] * 3,
    )
    words = [
        either(is_sound, *pair) for pair in zip((*sequence, zero), (*void, Int32(-1)), strict=True)
    ]
    for index, word in enumerate(words):
        address = table.address + Int64(sequence.number) * RECORD_BYTES + 4 * index
        ptx.emit("st.global.b32 [$0], $1;", address, word)


@cute.jit
def launch(
    spec: Constexpr[SequenceTableSpec], lengths: Lengths, layouts: Many[Layout], *of_call: Any
) -> None:
    sequence_table.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    sequence_table(spec, lengths, bind(_Tensors, layouts, of_call)).launch(
        grid=(1, 1, 1), block=(_THREADS, 1, 1), use_pdl=True, stream=of_call[-1]
    )


def signature(spec: SequenceTableSpec) -> tuple[Any, ...]:
    return spec, *stand_ins(Lengths, _Tensors)
