"""Tiles of queries, keys and values: their tensor maps, and their stages in shared memory.

A map has five axes: a head's items, the rows, the heads, and two more. Those are the batch and
nothing; or, for packed sequences, the two by which `plan/gemm/groups.py` ends a map at any row.
"""

from collections.abc import Iterator
from collections.abc import Sequence as Many
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32

from hopper_gemm.device import tma
from hopper_gemm.device.loader import Loader
from hopper_gemm.device.memory import Strided
from hopper_gemm.device.ring import Ring, State
from hopper_gemm.device.subtile_buffer import swizzled
from hopper_gemm.plan.attention.mask import Sequence
from hopper_gemm.plan.attention.spec import PACKED
from hopper_gemm.plan.gemm.groups import clippable, clipped
from hopper_gemm.plan.tiles import OperandTile, Subtile

Place = tuple[Int32, tuple[Int32, ...]]  # a tile's first row in its map, and the further axes


def tensor_map(
    tensor: Strided, tile: OperandTile, sequences: str, rows: Int32, heads: Int32 | int = 1
) -> tma.TensorMap:
    """Host: for boxes of so many rows of so many heads."""
    layout = tensor.layout
    sizes, strides = (*layout.batches, 1), (*layout.batch_strides, 0)
    if sequences == PACKED:
        layout = clippable(layout)
        sizes, strides = (sizes[0], *layout.batches), (strides[0], *layout.batch_strides)
    layout = layout._replace(batches=sizes, batch_strides=tuple(map(Int64, strides)))
    return tma.tensor_map(tensor.address, tile.dtype, layout, rows, tile.span, box_matrices=heads)


def place_of(sequences: str, sequence: Sequence, is_key: bool, head: Int32, row: Int32) -> Place:
    """Of a sequence's query or key."""
    if sequences != PACKED:
        return row, (head, sequence.number, Int32(0))
    begin, count = (
        (sequence.key_begin, sequence.end_key)
        if is_key
        else (sequence.query_begin, sequence.queries)
    )
    shifted, further = clipped(begin + row, begin + count)
    return shifted, (head, *further)


def squares_of(tile: OperandTile, stage: Int32, row: Int32, col: Int32) -> Iterator[Int32]:
    """A lane's addresses for `ldmatrix` or `stmatrix`, of each 16 x 16 to the right of a corner."""
    panel, lane = Subtile(tile.dtype, tile.span), Uint32(cute.arch.lane_idx())
    own = stage + swizzled(panel, Uint32(row) + lane % 16, Uint32(col) + lane // 16 * 8)
    for panels, right in (divmod(x, panel.cols) for x in range(0, tile.depth, 16)):
        yield (own ^ right * tile.item_bytes) + panels * tile.panel_bytes


@dataclass(frozen=True)
class Channel:
    """A ring whose stages each have a tile of some tensors, all at the same place."""

    ring: Ring
    loaders: Many[Loader]
    further_bytes: Constexpr[int] = 0  # that land in a stage, by a copy of the caller's

    @cute.jit
    def fill(self, state: State, maps: Many[Int64], place: Place) -> None:
        """The producer's warp, once the stage is empty: starts its loads."""
        full = self.ring.full_barrier(state)
        with cute.arch.elect_one():
            arriving = sum(loader.stage_bytes() for loader in self.loaders) + self.further_bytes
            cute.arch.mbarrier_arrive_and_expect_tx(full, arriving)
            self._load(state, maps, place)

    def wait_and_fill(self, count: Uint32, maps: Many[Int64], place: Place) -> None:
        """The same, for the stage that follows so many."""
        self.ring.wait_empty(self.ring.at(count))
        self.fill(self.ring.at(count), maps, place)

    def wait(self, count: Uint32, condition: Boolean | None = None) -> list[Int32]:
        """A consumer: waits for the stage that follows so many, and gives its tiles' addresses."""
        self.ring.wait_full(self.ring.at(count), condition)
        return self.addresses(count)

    def addresses(self, count: Uint32) -> list[Int32]:
        return [loader.address(self.ring.at(count).stage) for loader in self.loaders]

    def _load(self, state: State, maps: Many[Int64], place: Place) -> None:
        (row, further), full = place, self.ring.full_barrier(state)
        for loader, address in zip(self.loaders, maps, strict=True):
            loader.load([address], row, Uint32(0), further, loader.address(state.stage), full)
