"""The GEMM kernel: `out = epilogue(A @ B.T)`, persistent and warp-specialised.

One warp of the producer loads stages, and the consumers multiply and store. Both walk the same work
tiles, from the tile scheduler (`plan/gemm/schedule.py`), and each keeps a pipeline state
(`device/ring.py`).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, GridConstant, Int32, Uint32

from hopper_gemm.device import cluster, ptx, roles, tma, wgmma
from hopper_gemm.device.tile_store import TileStore
from hopper_gemm.kernels.gemm import fixup, mainloop, overlap
from hopper_gemm.kernels.gemm.absmax import BlockAbsmax
from hopper_gemm.kernels.gemm.epilogue import EpilogueArguments, WarpEpilogue
from hopper_gemm.kernels.gemm.groups import GroupArguments
from hopper_gemm.kernels.gemm.pipeline import Maps, Pipeline
from hopper_gemm.kernels.gemm.prefetch import prefetch_matrices, prefetch_weights
from hopper_gemm.kernels.gemm.scales import Scales
from hopper_gemm.plan.convolution.im2col import Im2col
from hopper_gemm.plan.gemm.elastic import Elastic
from hopper_gemm.plan.gemm.schedule import (
    CtaCoord,
    Fixup,
    Launch,
    Schedule,
    Span,
    Tile,
    WorkRange,
    WorkTile,
)
from hopper_gemm.plan.gemm.spec import BY_COLUMNS, GemmSpec
from hopper_gemm.plan.hardware import WARP_ROWS, WARPGROUP, WARPGROUP_WARPS, WGMMA_ROWS
from hopper_gemm.plan.program import ADD

_CROWDED_SUMS = 192  # so many leave no register to spare


@cute.kernel
def gemm(
    spec: Constexpr[GemmSpec],
    maps: GridConstant[Maps],
    scales: Scales,
    outputs: EpilogueArguments,
    workspace: fixup.Workspace,
    elastic: Elastic,
    im2col: Sequence[Im2col],
    dense: Schedule,
    launch: Launch,
    groups: GroupArguments,
) -> None:
    """Sets shared memory up, waits for the inputs, and sends each warp to its role."""
    warp = roles.warp_index()
    if warp == 0:
        tma.prefetch_maps(
            [*maps.a, *maps.b, *maps.sections.maps, *maps.factors.maps, *maps.matrices]
        )
    stores, pipeline, absmax = _allocate(spec, launch, elastic, im2col)
    worker, row, col = map(Uint32, cute.arch.block_idx())
    cta = CtaCoord(launch.first_worker + worker, row, col)
    work_range, schedule = dense.work_range(cta.worker), groups.schedule(spec, dense)
    pipeline.ring.init(spec.consumers_per_tile, copiers=WARPGROUP * bool(spec.gathered))
    cluster.publish_barriers()

    # All of the above may overlap the previous kernel, and the loading warp goes further still.
    is_conditional = spec.epilogue.program.is_conditional
    if (warp > 0) | (launch.first_worker > 0) | (is_conditional or bool(spec.grouping)):
        overlap.wait_for_inputs(launch)
    if cutlass.const_expr(spec.grouping):
        work_range = schedule.work_range(cta.worker)
    if cutlass.const_expr(is_conditional):  # all of the work, or none
        work_range = work_range._replace(work_tiles=work_range.work_tiles * outputs.condition())

    if roles.is_producer(warp):
        roles.become_producer(spec.register_split)
        if (warp == 0) | bool(spec.gathered):
            _produce(pipeline, maps, scales, groups, outputs, schedule, launch, cta, work_range)
            overlap.outlast_partner()
    else:
        consumer_warp = roles.become_consumer(spec.register_split, warp)
        store = stores.of_warp(consumer_warp)
        own_row = _first_row(spec, consumer_warp) + consumer_warp % WARPGROUP_WARPS * WARP_ROWS
        epilogue = WarpEpilogue.of(
            spec, outputs, maps.matrices, store, own_row, pipeline.elastic, absmax
        )
        meeting = fixup.Meeting(workspace, pipeline.a.first_stage, launch.cluster_k)
        _consume(pipeline, epilogue, meeting, schedule, cta, work_range, consumer_warp)


@cute.jit
def _produce(
    pipeline: Pipeline,
    maps: Maps,
    scales: Scales,
    groups: GroupArguments,
    outputs: EpilogueArguments,
    schedule: Any,
    launch: Launch,
    cta: CtaCoord,
    work_range: WorkRange,
) -> None:
    """The producer: fills a stage for each K step of each work tile. To gather, all of it helps."""
    state = pipeline.ring.at(Uint32(0))
    is_first_warp = groups.gathered is None or roles.warp_index() == 0
    for index in cutlass.range(work_range.work_tiles, unroll=1):
        work = schedule.work_tile(work_range, index)
        tile = schedule.tile(work.block, cta)
        if cutlass.const_expr(pipeline.spec.steps_ahead):
            prefetch_weights(pipeline, maps, tile, work, index == 0)
        for step in cutlass.range(work.steps, unroll=1):
            if is_first_warp:
                overlap.wait_for_first_load(launch, (index == 0) & (step == 0))
                pipeline.fill(state, maps, scales, tile, work.k_step(step))
                prefetch_matrices(pipeline, outputs.inputs, tile, work.steps - 1 - step)
            if cutlass.const_expr(groups.gathered is not None):
                pipeline.gather(state, groups, tile, work.k_step(step))
            state = pipeline.ring.after(state)
    pipeline.ring.drain(state)


@cute.jit
def _consume(
    pipeline: Pipeline,
    epilogue: WarpEpilogue,
    meeting: fixup.Meeting,
    schedule: Any,
    cta: CtaCoord,
    work_range: WorkRange,
    warp: Int32,
) -> None:
    """A consumer: multiplies each of its work tiles, sums any splits, and runs the epilogue."""
    spec = pipeline.spec
    # In ping-pong two tiles are in flight, and the consumers take the work tiles alternately.
    in_flight = spec.consumers // spec.consumers_per_tile
    tile_warps = spec.consumers_per_tile * WARPGROUP_WARPS
    passed = Uint32(0)  # stages, by either consumer
    for index in cutlass.range(work_range.work_tiles, unroll=1):
        work = schedule.work_tile(work_range, index)
        if index % in_flight == Uint32(warp) // tile_warps % in_flight:
            tile = schedule.tile(work.block, cta)
            epilogue.prefetch(tile, matrices=False)
            acc = wgmma.accumulator(spec.slabs, spec.tile_n)
            order = roles.OrderBarrier(in_flight, index, work_range.work_tiles)
            first_row, early = _first_row(spec, warp), None
            if cutlass.const_expr(spec.has_spare_registers):  # while the first stage is on its way
                early = _worked_out(spec, schedule, cta, work_range, work)
            mainloop.multiply(pipeline, acc, first_row, passed, work, order, epilogue.deferred)
            tile = schedule.tile(work.block, cta) if early is None else early.tile
            # A tile outside the matrix was multiplied too: its CTA's peers count on its loads.
            should_store = Boolean(epilogue.is_needed(tile))
            if cutlass.const_expr(not spec.grouping):  # noqa: SIM102
                if should_store & work.is_split:
                    splits = (
                        schedule.fixup(work_range, work.block, cta)
                        if early is None
                        else early.splits
                    )
                    should_store = fixup.gather(
                        spec, meeting, splits, warp % tile_warps, acc, pipeline.width
                    )
                    if cutlass.const_expr(spec.sums >= _CROWDED_SUMS and not spec.is_elastic):
                        # No registers were left to keep it in. The shuffle makes it a new value.
                        tile = schedule.tile(Uint32(cute.arch.make_warp_uniform(work.block)), cta)
            if should_store:
                epilogue.run(tile, index, acc)
            else:
                epilogue.skip()
        passed += work.steps
    epilogue.finish()


class _Early(NamedTuple):
    tile: Tile
    splits: Fixup


@cute.jit
def _worked_out(
    spec: Constexpr[GemmSpec], schedule: Any, cta: CtaCoord, work_range: WorkRange, work: WorkTile
) -> _Early:
    """A work tile's tile and fixup, which the compiler would otherwise put off until their use."""
    splits = Fixup(*[Uint32(0)] * len(Fixup._fields))
    if cutlass.const_expr(not spec.grouping):  # noqa: SIM102
        if work.is_split:
            splits = Fixup(*map(ptx.opaque, schedule.fixup(work_range, work.block, cta)))
    tile = schedule.tile(work.block, cta)
    span = None if cutlass.const_expr(tile.span is None) else Span(*map(ptx.opaque, tile.span))
    return _Early(Tile(*map(ptx.opaque, tile[:-1]))._replace(span=span), splits)


def _allocate(
    spec: GemmSpec, launch: Launch, elastic: Elastic, im2col: Sequence[Im2col]
) -> tuple[TileStore, Pipeline, BlockAbsmax | None]:
    """Lays out shared memory, whose size is `spec.smem_bytes`."""
    smem, program = cutlass.memory.SmemAllocator(), spec.epilogue.program
    stores = TileStore.allocate(
        smem,
        spec.matrix_subtiles,
        warps=spec.consumers * WARPGROUP_WARPS,
        depth=spec.subtile_buffers,
        adds=program.delivery == ADD,
        transposes=spec.store == BY_COLUMNS,
    )
    pipeline = Pipeline.allocate(smem, spec, launch, elastic, im2col)
    return stores, pipeline, BlockAbsmax.allocate(smem) if spec.epilogue.exchanges else None


def _first_row(spec: GemmSpec, warp: Int32) -> Int32:
    """The first row, within a tile, of this consumer warp's warpgroup."""
    consumer = Uint32(warp) // WARPGROUP_WARPS
    return Int32(consumer % spec.consumers_per_tile * spec.out_slabs * WGMMA_ROWS)
