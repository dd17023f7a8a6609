"""One operand's stages in shared memory, and the TMA loads that fill them."""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from hopper_gemm.device import tma
from hopper_gemm.device.cluster import Multicast, Peers
from hopper_gemm.device.memory import Batch, Strided
from hopper_gemm.plan.hardware import CORE_LINES, SWIZZLE_PERIOD
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.tiles import OperandTile

Corner = tuple[Uint32, ...]  # of a tile, as TMA counts: along its lines, across them, and its batch


def operand_map(operand: Strided, tile: OperandTile, lines: Uint32) -> tma.TensorMap:
    """Host: the tensor map of an operand (extent x K), of whose tiles a CTA loads `lines` lines."""
    row_major = operand.layout if tile.k_major else operand.layout.transposed()
    return tma.tensor_map(operand.address, tile.dtype, row_major, lines, tile.span)


@dataclass(frozen=True)
class Loader:
    """Loads this CTA's slice of an operand's tiles, and multicasts it to its peers."""

    tile: Constexpr[OperandTile]
    first_stage: Int32  # its address in shared memory
    peers: Peers
    lines: Uint32  # of a slice
    first_line: Uint32  # of this CTA's
    width: Uint32 | None = None  # the lines of an elastic tile, which is K-major

    @staticmethod
    def allocate(
        smem: cutlass.memory.SmemAllocator,
        tile: OperandTile,
        stages: int,
        multicast: Multicast,
        lines: Uint32,
    ) -> "Loader":
        """A new loader. `lines` is as in `operand_map`, from `tile.lines_for`."""
        memory = smem.allocate(stages * tile.bytes, SWIZZLE_PERIOD)
        first_line = multicast.index * ceil_div(lines, CORE_LINES) * CORE_LINES
        return Loader(tile, Int32(memory.toint()), multicast.peers, lines, first_line)

    def address(self, stage: Int32) -> Int32:
        """Where a stage lies in shared memory."""
        tile = self.tile
        size = tile.bytes if self.width is None else Int32(self.width) * tile.line_bytes
        return self.first_stage + stage * size

    def stage_bytes(self) -> Uint32:
        """How many bytes land in a stage, from all peers together."""
        return self.peers.size * self.lines * (self.tile.parts * self.tile.line_bytes)

    def load(
        self,
        maps: Sequence[Int64],
        row: Uint32,
        k: Uint32,
        batch: Batch,
        address: Int32,
        barrier: cute.Pointer,
    ) -> None:
        """One thread: starts loading the tile at element (row, k) into the stage at `address`.

        `maps` has the address of a tensor map for each of the tile's parts.
        """
        along, across = (k, row) if self.tile.k_major else (row, k)
        for part, tensor_map in enumerate(maps):
            target = address + part * self.tile.part_bytes
            self._load_part(tensor_map, (along, across, *batch), target, Int32(barrier.toint()))

    def prefetch(self, maps: Sequence[Int64], row: Uint32, k: Uint32, batch: Batch) -> None:
        """`load` for a K-major tile, only as far as L2."""
        for tensor_map in maps:
            for along in range(0, self.tile.depth, self.tile.span // self.tile.item_bytes):
                tma.prefetch(tensor_map, (k + along, row + self.first_line, *batch))

    @property
    def _panel_bytes(self) -> Uint32:
        return self.tile.panel_bytes if self.width is None else self.width * self.tile.span

    @cute.jit
    def _load_part(self, tensor_map: Int64, corner: Corner, address: Int32, barrier: Int32) -> None:
        if self.peers.size == 1:
            self._load_panels(tensor_map, corner, address, barrier, None)
        else:
            self._load_panels(tensor_map, corner, address, barrier, self.peers.mask)

    def _load_panels(
        self, tensor_map: Int64, corner: Corner, address: Int32, barrier: Int32, mask: Uint32 | None
    ) -> None:
        """One TMA load for each panel of this CTA's slice."""
        tile, (along, across, *batch) = self.tile, corner
        for panel in range(tile.line_bytes // tile.span):
            box = (along + panel * tile.span // tile.item_bytes, across + self.first_line, *batch)
            target = address + Int32(panel * self._panel_bytes + self.first_line * tile.span)
            tma.load(tensor_map, box, target, barrier, mask)
