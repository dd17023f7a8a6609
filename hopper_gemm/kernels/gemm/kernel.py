"""The GEMM kernel: `out = epilogue(A @ B.T)`, persistent and warp-specialised.

Warpgroup 0 is the producer, of which one warp works. The others are consumers. Workers, seats,
shares and items are explained in `plan/schedule.py`, and ticks in `device/pipeline.py`.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, GridConstant, Int32, Uint32

from hopper_gemm.device import cluster, tma, wgmma
from hopper_gemm.kernels.gemm import fixup as reduction
from hopper_gemm.kernels.gemm import mainloop, overlap
from hopper_gemm.kernels.gemm.absmax import Exchange
from hopper_gemm.kernels.gemm.epilogue import EpilogueArguments, Output
from hopper_gemm.kernels.gemm.pipeline import SWIZZLE_PERIOD, Pipeline
from hopper_gemm.kernels.gemm.scales import Scales
from hopper_gemm.plan.gemm.schedule import CtaCoord, Launch, Schedule, WorkRange
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.hardware import WARP, WARP_ROWS, WARPGROUP, WGMMA_ROWS

_GROUP_WARPS = WARPGROUP // WARP
_ROOMY_TILE = 256 * 192


@cute.kernel
def gemm(
    spec: Constexpr[GemmSpec],
    maps: GridConstant[tma.Maps],
    scales: Scales,
    epilogue: EpilogueArguments,
    workspace: reduction.Workspace,
    schedule: Schedule,
    launch: Launch,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if warp == 0:
        tma.prefetch_maps(maps)
    overlap.inherit(launch, warp)
    smem = cutlass.memory.SmemAllocator()
    buffers = smem.allocate(spec.consumers * _GROUP_WARPS * spec.warp_buffer_bytes, SWIZZLE_PERIOD)
    pipeline = Pipeline.allocate(smem, spec, *cluster.sharers(launch))
    exchange = Exchange.allocate(smem) if cutlass.const_expr(spec.epilogue.exchanges) else None
    worker, row, col = map(Uint32, cute.arch.block_idx())
    cta = CtaCoord(launch.first_worker + worker, row, col)
    work_range = schedule.work_range(cta.worker)
    pipeline.start()

    overlap.wait_for_inputs(launch, warp)  # all of the above may overlap the previous kernel
    if cutlass.const_expr(spec.epilogue.program.is_conditional):
        work_range = work_range._replace(work_tiles=work_range.work_tiles * epilogue.condition())

    if warp < _GROUP_WARPS:
        if cutlass.const_expr(spec.register_split):
            cute.arch.setmaxregister_decrease(spec.register_split[0])
        if warp == 0:
            _produce(pipeline, maps, scales, schedule, cta, work_range)
            overlap.outlast_partner()
    else:
        if cutlass.const_expr(spec.register_split):
            cute.arch.setmaxregister_increase(spec.register_split[1])
        consumer_warp = warp - _GROUP_WARPS
        own_buffers = Int32(buffers.toint()) + consumer_warp * spec.warp_buffer_bytes
        own_row = _group_row(spec, consumer_warp) + consumer_warp % _GROUP_WARPS * WARP_ROWS
        output = Output.open(spec, epilogue, maps, own_buffers, own_row, exchange)
        _consume(pipeline, output, workspace, schedule, cta, work_range, consumer_warp)


@cute.jit
def _produce(
    pipeline: Pipeline,
    maps: tma.Maps,
    scales: Scales,
    schedule: Schedule,
    cta: CtaCoord,
    work_range: WorkRange,
) -> None:
    tick = Uint32(0)
    for index in cutlass.range(work_range.work_tiles, unroll=1):
        work = schedule.work_tile(work_range, index)
        tile = schedule.tile(work.block, cta)
        for step in cutlass.range(work.steps, unroll=1):
            pipeline.fill(tick + step, maps, scales, tile, work.k_step(step))
        tick += work.steps
    pipeline.finish(tick)


@cute.jit
def _consume(
    pipeline: Pipeline,
    output: Output,
    workspace: reduction.Workspace,
    schedule: Schedule,
    cta: CtaCoord,
    work_range: WorkRange,
    warp: Int32,
) -> None:
    spec = pipeline.spec
    teams, team_warps = spec.consumers // spec.team, spec.team * _GROUP_WARPS
    tick = Uint32(0)
    for index in cutlass.range(work_range.work_tiles, unroll=1):
        work = schedule.work_tile(work_range, index)
        # In ping-pong there are two teams, which take the items in turn.
        if index % teams == Uint32(warp) // team_warps % teams:
            output.prefetch(schedule.tile(work.block, cta), matrices=False)
            acc = wgmma.accumulator(spec)
            turn = mainloop.Turn(spec.pingpong, index, work_range.work_tiles)
            mainloop.multiply(
                pipeline, acc, _group_row(spec, warp), tick, work, turn, output.backlog
            )
            tile = schedule.tile(work.block, cta)
            # A tile outside the matrix was multiplied too: its CTA's peers count on its loads.
            should_store = Boolean(output.is_needed(tile))
            if should_store & work.is_split:
                splits = schedule.fixup(work_range, work.block, cta)
                should_store = reduction.gather(spec, workspace, splits, warp % team_warps, acc)
                if cutlass.const_expr(spec.tile_m * spec.tile_n > _ROOMY_TILE):
                    # No registers were left to keep it in. The shuffle makes it a new value.
                    tile = schedule.tile(Uint32(cute.arch.make_warp_uniform(work.block)), cta)
            if should_store:
                output.store(tile, index, acc)
            else:
                output.skip()
        tick += work.steps
    output.finish()


def _group_row(spec: GemmSpec, warp: Int32) -> Int32:
    """The first row, within a tile, of this consumer warp's warpgroup."""
    return Int32(Uint32(warp) // _GROUP_WARPS % spec.team * spec.slabs * WGMMA_ROWS)
