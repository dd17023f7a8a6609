"""The ring of shared-memory stages between the producer and the consumers.

A stage has two barriers. `full` completes when all its bytes have landed, whichever CTA sent them.
`empty` completes when every CTA that this one sends to has finished reading the stage.
A *tick* counts the K steps that a CTA has been through, and so names a stage and its phase.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32

from hopper_gemm.device import ptx, tma
from hopper_gemm.device.cluster import Sharers
from hopper_gemm.kernels.gemm import scales
from hopper_gemm.kernels.gemm.scales import Scales
from hopper_gemm.plan.gemm.schedule import Tile
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.hardware import WARP, WARPGROUP
from hopper_gemm.plan.tiles import OperandTile

SWIZZLE_PERIOD = 1024


@dataclass(frozen=True)
class Pipeline:
    spec: Constexpr[GemmSpec]
    a_stages: Int32  # shared-memory addresses
    b_stages: Int32
    barriers: cute.Pointer
    a_sharers: Sharers
    b_sharers: Sharers

    @staticmethod
    def allocate(
        smem: cutlass.memory.SmemAllocator, spec: GemmSpec, a_sharers: Sharers, b_sharers: Sharers
    ) -> "Pipeline":
        a_stages = smem.allocate(spec.stages * spec.a.bytes, SWIZZLE_PERIOD)
        b_stages = smem.allocate(spec.stages * spec.b.bytes, SWIZZLE_PERIOD)
        # Any scales lie after the barriers.
        barriers = smem.allocate_array(Int64, spec.stages * (2 + sum(spec.scale_counts) // 2))
        return Pipeline(
            spec, Int32(a_stages.toint()), Int32(b_stages.toint()), barriers, a_sharers, b_sharers
        )

    @cute.jit
    def start(self) -> None:
        """Sets the barriers up, and waits until the whole cluster has."""
        receivers = self.a_sharers.size + self.b_sharers.size - 1
        readers = self.spec.team * WARPGROUP // self._reader_threads()
        if cute.arch.thread_idx()[0] == 0:
            for stage in cutlass.range_constexpr(self.spec.stages):
                cute.arch.mbarrier_init(self._full(stage), 1)
                cute.arch.mbarrier_init(self._empty(stage), receivers * readers)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()

    @cute.jit
    def fill(
        self, tick: Uint32, maps: tma.Maps, packed: Scales, tile: Tile, k_step: Uint32
    ) -> None:
        """Producer: waits for a free stage, and starts this CTA's loads into it."""
        spec = self.spec
        self._wait_empty(tick)
        a, b = self.operands(tick)
        full = self._full(tick % spec.stages)
        arriving = _tile_bytes(spec.a, self.a_sharers) + _tile_bytes(spec.b, self.b_sharers)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, arriving + 4 * sum(spec.scale_counts))
            _load_slice(spec.a, maps.a, self.a_sharers, tile, tile.row, k_step, a, full)
            for part in cutlass.range_constexpr(spec.b.parts):
                stage = b + part * spec.b.part_bytes
                _load_slice(
                    spec.b, maps.b[part], self.b_sharers, tile, tile.col, k_step, stage, full
                )
            scales.load(
                spec, packed, tile, k_step * spec.tile_k, self.scales(tick), Int32(full.toint())
            )

    @cute.jit
    def finish(self, tick: Uint32) -> None:
        """Producer: keeps the CTA alive until no peer will signal its barriers again."""
        for stage in cutlass.range(self.spec.stages, unroll=1):
            self._wait_empty(tick + stage)

    def operands(self, tick: Uint32) -> tuple[Int32, Int32]:
        stage = Int32(tick % self.spec.stages)
        return self.a_stages + stage * self.spec.a.bytes, self.b_stages + stage * self.spec.b.bytes

    def scales(self, tick: Uint32) -> Int32:
        first = Int32((self.barriers + 2 * self.spec.stages).toint())
        return first + Int32(tick % self.spec.stages) * 4 * sum(self.spec.scale_counts)

    def wait_full(self, tick: Uint32, condition: Boolean | None = None) -> None:
        full, phase = self._full(tick % self.spec.stages), tick // self.spec.stages % 2
        if condition is None:
            cute.arch.mbarrier_wait(full, phase)
        else:
            ptx.wait_if(condition, Int32(full.toint()), phase)

    @cute.jit
    def release(self, tick: Uint32, condition: Boolean) -> None:
        """Consumer: thread r of each reader tells rank r, if that CTA sends to this one."""
        rank = Uint32(cute.arch.thread_idx()[0]) % self._reader_threads()
        senders = self.a_sharers.mask | self.b_sharers.mask
        if condition & (((senders >> min(rank, 31)) & 1) == 1):
            cute.arch.mbarrier_arrive(self._empty(tick % self.spec.stages), rank)

    def _reader_threads(self) -> int:
        """A warpgroup's WGMMAs end together, and each warp has read its scales before them.

        Scales of single columns are read afterwards, so each warp must then release for itself.
        """
        return WARP if self.spec.scale_lines[1:] == (1,) else WARPGROUP

    def _wait_empty(self, tick: Uint32) -> None:
        # A new barrier counts as having completed phase 1, so the first lap does not wait.
        stages = self.spec.stages
        cute.arch.mbarrier_wait(self._empty(tick % stages), (tick // stages % 2) ^ 1)

    def _full(self, stage: Uint32) -> cute.Pointer:
        return self.barriers + Int32(stage)

    def _empty(self, stage: Uint32) -> cute.Pointer:
        return self.barriers + Int32(self.spec.stages + stage)


def _tile_bytes(operand: OperandTile, sharers: Sharers) -> Uint32:
    return sharers.size * sharers.lines * (operand.parts * operand.line_bytes)


@cute.jit
def _load_slice(
    operand: Constexpr[OperandTile],
    tensor_map: tma.TensorMap,
    sharers: Sharers,
    tile: Tile,
    index: Uint32,
    k_step: Uint32,
    stage: Int32,
    full: cute.Pointer,
) -> None:
    """Loads this CTA's lines of each panel of the operand's `index`-th tile."""
    first_line = sharers.first_line
    along, across = k_step * operand.depth, index * (operand.extent // operand.parts)
    if cutlass.const_expr(not operand.k_major):
        along, across = across, along
    for panel in cutlass.range_constexpr(operand.line_bytes // operand.span):
        first_item = along + panel * operand.span // operand.item_bytes
        corner = (first_item, across + first_line, tile.inner_batch, tile.outer_batch)
        target = stage + Int32(panel * operand.panel_bytes + first_line * operand.span)
        if sharers.size == 1:
            tma.load(tensor_map, corner, target, Int32(full.toint()))
        else:
            tma.load(tensor_map, corner, target, Int32(full.toint()), sharers.mask)
