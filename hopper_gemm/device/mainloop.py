"""A consumer's loop over K."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32
from cutlass.cute.nvgpu import warpgroup

from hopper_gemm.device import scales, wgmma
from hopper_gemm.device.pipeline import Pipeline
from hopper_gemm.plan.program import PLAIN
from hopper_gemm.plan.schedule import Work
from hopper_gemm.plan.spec import WARPGROUP, WGMMA_ROWS

_FIRST_TURN_BARRIER = 1  # named barrier 0 belongs to `sync_threads`


@dataclass(frozen=True)
class Turn:
    """Ping-pong: the two consumers take the tensor cores, and the stages, item by item."""

    pingpong: Constexpr[bool]
    item: Uint32
    items: Uint32

    @cute.jit
    def take(self) -> None:
        if self.pingpong and self.item > 0:
            barrier = _FIRST_TURN_BARRIER + self.item % 2
            cute.arch.barrier(barrier_id=barrier, number_of_threads=2 * WARPGROUP)

    @cute.jit
    def pass_on(self) -> None:
        if self.pingpong and self.item + 1 < self.items:
            barrier = _FIRST_TURN_BARRIER + (self.item + 1) % 2
            cute.arch.barrier_arrive(barrier_id=barrier, number_of_threads=2 * WARPGROUP)


@cute.jit
def multiply(
    pipeline: Pipeline, acc: cute.Tensor, first_row: Int32, tick: Uint32, work: Work, turn: Turn
) -> None:
    """Sets `acc` to the product of the work's stages, which start at `tick`."""
    spec = pipeline.spec
    # The first WGMMA overwrites `acc`, but ptxas cannot tell. Left unset, `acc` stays live through
    # the epilogue, and makes it spill; and with promotion, the WGMMAs are serialised.
    is_zeroed = spec.promotes or spec.epilogue.program != PLAIN
    if cutlass.const_expr(is_zeroed):
        acc.fill(0.0)
    turn.take()
    steps = 0
    if cutlass.const_expr(not spec.promotes_every_step):
        steps = work.unpromoted if spec.promotes else work.steps
        for step in cutlass.range(steps, unroll=1):
            pipeline.wait_full(tick + step)
            a, b = pipeline.operands(tick + step)
            wgmma.multiply_stage(spec, acc, a, b, first_row, 0, accumulate=step > 0)
            # One step stays in flight, so the tensor cores never wait; the one before it is done.
            warpgroup.wait_group(1)
            pipeline.release(tick + step - 1, step > 0)
        if cutlass.const_expr(not spec.promotes):
            turn.pass_on()
        wgmma.wait_all(acc)
        pipeline.release(tick + steps - 1, steps > 0)
    if cutlass.const_expr(spec.promotes):
        product = cute.make_rmem_tensor((spec.promoted_cols // 2, 1), Float32)
        for step in cutlass.range(Uint32(steps), work.steps, unroll=1):
            pipeline.wait_full(tick + step)
            _add_promoted(pipeline, tick + step, acc, product, first_row)
            pipeline.release(tick + step, Boolean(True))
        turn.pass_on()
    if not is_zeroed and steps == 0:
        wgmma.clear(acc)


def _add_promoted(
    pipeline: Pipeline, tick: Uint32, acc: cute.Tensor, product: cute.Tensor, first_row: Int32
) -> None:
    """Adds a stage, scaled, to `acc` by way of `product`. The other consumer fills the gaps."""
    spec, cols = pipeline.spec, pipeline.spec.promoted_cols
    a, b = pipeline.operands(tick)
    for slab in range(spec.slabs):
        row = first_row + slab * WGMMA_ROWS
        for col in range(0, spec.tile_n, cols):
            wgmma.multiply_stage(spec, product, a, b, row, col, accumulate=False)
            # A few scales are read while the WGMMAs run. One for each column would not fit.
            if spec.scale_cols == 1:
                wgmma.wait_all(product)
            factors = (
                scales.factors(spec, pipeline.scales(tick), row, col) if spec.scale_run else None
            )
            if spec.scale_cols > 1:
                wgmma.wait_all(product)
            for index in range(cols // 2):
                addend = product[index] * factors[index] if factors else product[index]
                acc[col // 2 + index, slab] += addend
    if spec.scale_run:
        cute.arch.sync_warp()  # one lane will release the stage for all
