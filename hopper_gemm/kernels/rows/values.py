"""An epilogue's program on a thread's part of one row."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.elementwise import either
from hopper_gemm.device.memory import Batch, Strided
from hopper_gemm.device.operations import Evaluator
from hopper_gemm.device.words import floats_in, words_of
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.hardware import TMA_ALIGNMENT
from hopper_gemm.plan.rows.plan import ITEMS, RowsSpec


class Row(NamedTuple):
    """A row of every tensor, and this thread's place among those that share it."""

    batch: Batch
    index: Uint32
    cols: Int32  # 0 for a row past the last, of which nothing is then read or written
    lane: Uint32


class Chunk(NamedTuple):
    """One of a thread's vectors; or the vector that is reached from it by way of partners."""

    number: int
    hops: tuple[int, ...] = ()  # their distances


Element = tuple[Chunk, int]


class RowValues(Evaluator[Element]):
    """One sweep of a row. Neighbouring lanes hold neighbouring vectors.

    A partner in another lane's vector is worked out afresh, from loads that hit L1.
    """

    def __init__(
        self,
        spec: RowsSpec,
        sources: Sequence[Strided],
        scalars: Sequence[Float32],
        row: Row,
        sweep: Uint32 | int,
        means: Mapping[int, Float32],
    ) -> None:
        super().__init__(spec.program, scalars)
        self._spec, self._sources, self._row, self.sweep = spec, sources, row, sweep
        self._means = means  # by the node that each is the mean of. The kernel fills them in.
        self.chunks = list(map(Chunk, range(ITEMS // spec.vector)))
        self._loaded: dict[tuple[int, Chunk], list[Uint32]] = {}

    def of_sweep(self, sweep: Uint32) -> "RowValues":
        """Another sweep of the row, with its loads started."""
        other = RowValues(self._spec, self._sources, self._scalars, self._row, sweep, self._means)
        other.request_all()
        return other

    def request_all(self) -> None:
        """Starts the loads of this thread's own vectors, so that they are in flight together."""
        for which in range(len(self._sources)):
            for chunk in self.chunks:
                self._words(which, chunk)

    def of_chunk(self, node: int, chunk: Chunk) -> list[Float32]:
        return [self.value(node, (chunk, item)) for item in range(self._spec.vector)]

    def total(self, node: int) -> Float32:
        """The sum of this thread's values of a node, within the row."""
        total = Float32(0)
        for chunk in self.chunks:
            first, *others = self.of_chunk(node, chunk)
            total += either(self.is_inside(chunk), sum(others, first), 0)
        return total

    def first_col(self, chunk: Chunk) -> Uint32:
        spec, number = self._spec, self.sweep * len(self.chunks) + chunk.number
        col = (self._row.lane + number * spec.lanes) * spec.vector
        for distance in chunk.hops:
            col = either(col // distance % 2 == 0, col + distance, col - distance)
        return col

    def is_inside(self, chunk: Chunk) -> Boolean:
        return Int32(self.first_col(chunk)) < self._row.cols

    def address(self, tensor: Strided, chunk: Chunk, dtype: str) -> Int64:
        """Where a chunk of this row lies. Vectors are contiguous."""
        if self._spec.vector > 1:
            tensor = Strided(tensor.address, tensor.layout._replace(col_stride=1))
        return tensor.at(self._row.batch, self._row.index, self.first_col(chunk), ITEM_BYTES[dtype])

    def leaf(self, kind: str, argument: int, element: Element) -> Float32:
        (chunk, item), vector = element, self._spec.vector
        if kind == "leads" and argument < vector:
            return Float32(float(item // argument % 2 == 0))
        if kind == "leads":
            return either(self.first_col(chunk) // argument % 2 == 0, 1, 0)
        if kind == "column":
            return Float32(self.first_col(chunk)) + item
        which = {"product": 0, "input": 1 + argument}[kind]
        dtype, by_col = self._spec.sources[which]
        values = [x for word in self._words(which, chunk) for x in floats_in(word, dtype)]
        return values[item if by_col else 0]

    def partner(self, element: Element, distance: int) -> Element:
        chunk, item = element
        if distance < self._spec.vector:
            return chunk, item ^ distance
        return Chunk(chunk.number, (*chunk.hops, distance)), item

    def group_mean(self, node: int, width: int, element: Element) -> Float32:
        return self._means[node]  # here every group is the whole row

    def _words(self, which: int, chunk: Chunk) -> list[Uint32]:
        """A vector of a source, loaded once. Past the row's end it is zeros."""
        (dtype, by_col), source, row = self._spec.sources[which], self._sources[which], self._row
        key = which, chunk if by_col else Chunk(0)
        if key not in self._loaded and by_col:
            cols_left = row.cols - Int32(self.first_col(chunk))
            size = self._spec.vector * ITEM_BYTES[dtype]
            self._loaded[key] = load(cols_left, self.address(source, chunk, dtype), size)
        elif key not in self._loaded:
            address = source.at(row.batch, row.index, Uint32(0), ITEM_BYTES[dtype])
            self._loaded[key] = load(row.cols, address, ITEM_BYTES[dtype])
        return self._loaded[key]


def load(count: Int32, address: Int64, size: int) -> list[Uint32]:
    """The words of so many bytes, if `count` is positive."""
    return [
        word
        for offset in range(0, size, TMA_ALIGNMENT)
        for word in ptx.load_if(0, count, address + offset, min(size, TMA_ALIGNMENT))
    ]


def store(condition: Boolean, address: Int64, values: list[Float32], dtype: str) -> None:
    """Rounds and stores a vector, or one value."""
    if len(values) > 1:
        words = words_of(values, dtype)
        for first in range(0, len(words), 4):
            ptx.store_vector_if(condition, address + 4 * first, words[first : first + 4])
    elif dtype == "float32":
        ptx.store_if(condition, address, values[0])
    else:
        ptx.store_half_if(condition, address, *words_of(values * 2, dtype))
