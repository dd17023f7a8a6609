"""The GEMM kernel: `out = epilogue(A @ B.T)`, persistent and warp-specialised.

Warpgroup 0 is the producer, of which one warp works. The others are consumers.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, GridConstant, Int32, Int64, Uint32

from hopper_gemm.device import cluster, mainloop, reduction, tma, wgmma
from hopper_gemm.device.arguments import typed
from hopper_gemm.device.pipeline import SWIZZLE_PERIOD, Pipeline
from hopper_gemm.device.store import Epilogue, Output
from hopper_gemm.plan.schedule import Launch, Schedule, Seat, Share, select
from hopper_gemm.plan.spec import (
    WARP,
    WARP_ROWS,
    WARPGROUP,
    WGMMA_ROWS,
    GemmArguments,
    GemmSpec,
    Layout,
    OperandTile,
)

_GROUP_WARPS = WARPGROUP // WARP


@cute.kernel
def gemm(
    spec: Constexpr[GemmSpec],
    epilogue: Constexpr[Epilogue],
    a_map: GridConstant[tma.TensorMap],
    b_map: GridConstant[tma.TensorMap],
    out_map: GridConstant[tma.TensorMap],
    out: Int64,
    out_layout: Layout,
    epilogue_arguments: Any,
    workspace: reduction.Workspace,
    schedule: Schedule,
    launch: Launch,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if warp == 0:
        tma.prefetch_map(a_map)
        tma.prefetch_map(b_map)
        tma.prefetch_map(out_map)
    smem = cutlass.memory.SmemAllocator()
    warp_buffers = spec.chunk_buffers * spec.chunk_bytes
    buffers = smem.allocate(spec.consumers * _GROUP_WARPS * warp_buffers, SWIZZLE_PERIOD)
    pipeline = Pipeline.allocate(smem, spec, *cluster.sharers(launch))
    worker, row, col = map(Uint32, cute.arch.block_idx())
    seat = Seat(launch.first_worker + worker, row, col)
    share = schedule.share(seat.worker)
    pipeline.start()

    # All of the above may overlap the stream's previous kernel. The second launch of a hybrid pair
    # starts only once the first is past this wait, so it has nothing to wait for here.
    if launch.first_worker == 0:
        cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()

    if warp < _GROUP_WARPS:
        if cutlass.const_expr(spec.register_split):
            cute.arch.setmaxregister_decrease(spec.register_split[0])
        if warp == 0:
            _produce(pipeline, a_map, b_map, schedule, seat, share)
            # Later work waits only for the second launch, which must therefore outlast the first.
            cute.arch.griddepcontrol_wait()
    else:
        if cutlass.const_expr(spec.register_split):
            cute.arch.setmaxregister_increase(spec.register_split[1])
        warp -= _GROUP_WARPS
        own_buffers = Int32(buffers.toint()) + warp * warp_buffers
        own_row = _group_row(spec, warp) + warp % _GROUP_WARPS * WARP_ROWS
        output = Output(spec, epilogue, epilogue_arguments, out, out_layout, own_buffers, own_row)
        _consume(pipeline, output, out_map, workspace, schedule, seat, share, warp)


@cute.jit
def _produce(
    pipeline: Pipeline,
    a_map: tma.TensorMap,
    b_map: tma.TensorMap,
    schedule: Schedule,
    seat: Seat,
    share: Share,
) -> None:
    tick = Uint32(0)
    for item in cutlass.range(share.items, unroll=1):
        work = schedule.work(share, item)
        tile = schedule.tile(work.block, seat)
        for step in cutlass.range(work.steps, unroll=1):
            pipeline.fill(tick + step, a_map, b_map, tile, work.k_step(step))
        tick += work.steps
    pipeline.finish(tick)


@cute.jit
def _consume(
    pipeline: Pipeline,
    output: Output,
    out_map: tma.TensorMap,
    workspace: reduction.Workspace,
    schedule: Schedule,
    seat: Seat,
    share: Share,
    warp: Int32,
) -> None:
    spec = pipeline.spec
    teams, team_warps = spec.consumers // spec.team, spec.team * _GROUP_WARPS
    tick = Uint32(0)
    for item in cutlass.range(share.items, unroll=1):
        work = schedule.work(share, item)
        if item % teams == Uint32(warp) // team_warps % teams:
            acc = wgmma.accumulator(spec)
            turn = mainloop.Turn(spec.pingpong, item, share.items)
            mainloop.multiply(pipeline, acc, _group_row(spec, warp), tick, work, turn)
            tile = schedule.tile(work.block, seat)
            # A tile outside the matrix was multiplied too: its CTA's peers count on its loads.
            is_done = Boolean(output.touches(tile))
            if is_done & work.is_piece:
                meeting = schedule.meeting(share, work.block, seat)
                is_done = reduction.gather(spec, workspace, meeting, warp % team_warps, acc)
            if is_done:
                output.store(out_map, tile, acc)
        tick += work.steps
    output.finish()


def _group_row(spec: GemmSpec, warp: Int32) -> Int32:
    """The first row, within a tile, of this consumer warp's warpgroup."""
    return Int32(Uint32(warp) // _GROUP_WARPS % spec.team * spec.slabs * WGMMA_ROWS)


@cute.jit
def launch_gemm(
    spec: Constexpr[GemmSpec],
    epilogue: Constexpr[Epilogue],
    arguments: GemmArguments,
    a: Int64,
    b: Int64,
    out: Int64,
    partials: Int64,
    counters: Int64,
    epilogue_arguments: Any,
    stream: CUstream,
) -> None:
    gemm.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    schedule = arguments.schedule
    for index in cutlass.range(arguments.launches):
        launch = _either(index == 0, arguments.first, arguments.second)
        a_map = _operand_map(a, spec.dtype, arguments.a, spec.a, launch.a_lines)
        b_map = _operand_map(b, spec.dtype, arguments.b, spec.b, launch.b_lines)
        out_map = a_map  # never read when threads store the output
        if cutlass.const_expr(spec.tma_store):
            out_map = tma.tensor_map(out, spec.out_dtype, arguments.out, WARP_ROWS, spec.chunk_span)
        gemm(
            spec,
            epilogue,
            a_map,
            b_map,
            out_map,
            out,
            arguments.out,
            epilogue_arguments,
            reduction.Workspace(partials, counters),
            schedule,
            launch,
        ).launch(
            grid=(launch.workers, schedule.block_m, schedule.block_n),
            block=(spec.threads, 1, 1),
            cluster=(1, launch.cluster_m, launch.cluster_n),
            smem=spec.smem_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )


def _either(is_first: Boolean, first: Launch, second: Launch) -> Launch:
    return Launch(*(select(is_first, *pair) for pair in zip(first, second, strict=True)))


def _operand_map(
    address: Int64, dtype: str, layout: Layout, tile: OperandTile, lines: int
) -> tma.TensorMap:
    row_major = layout if tile.k_major else layout.transposed()
    return tma.tensor_map(address, dtype, row_major, lines, tile.span)


def signature(spec: GemmSpec, epilogue: Epilogue) -> tuple[Any, ...]:
    """`launch_gemm`'s arguments up to the stream, as stand-ins that give their types."""
    return spec, epilogue, typed(GemmArguments), *[Int64(0)] * 5, Float32(1)
