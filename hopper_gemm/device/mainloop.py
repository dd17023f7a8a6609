"""A consumer's loop over K."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32
from cutlass.cute.nvgpu import warpgroup

from hopper_gemm.device import wgmma
from hopper_gemm.device.pipeline import Pipeline
from hopper_gemm.plan.spec import WARPGROUP

_FIRST_TURN_BARRIER = 1  # named barrier 0 belongs to `sync_threads`


@dataclass(frozen=True)
class Turn:
    """Ping-pong: the two consumers take the tensor cores, and the stages, item by item."""

    item: Uint32
    items: Uint32

    @cute.jit
    def take(self) -> None:
        if self.item > 0:
            barrier = _FIRST_TURN_BARRIER + self.item % 2
            cute.arch.barrier(barrier_id=barrier, number_of_threads=2 * WARPGROUP)

    @cute.jit
    def pass_on(self) -> None:
        if self.item + 1 < self.items:
            barrier = _FIRST_TURN_BARRIER + (self.item + 1) % 2
            cute.arch.barrier_arrive(barrier_id=barrier, number_of_threads=2 * WARPGROUP)


@cute.jit
def multiply(
    pipeline: Pipeline, acc: cute.Tensor, first_row: Int32, tick: Uint32, steps: Uint32, turn: Turn
) -> None:
    """Sets `acc` to the product of the next `steps` stages."""
    spec = pipeline.spec
    if cutlass.const_expr(spec.pingpong):
        turn.take()
    if cutlass.const_expr(spec.promote_steps > 0):
        # Tensor cores truncate as they accumulate. Short runs, added up here, keep fp32's accuracy.
        acc.fill(0.0)
        for done in cutlass.range(0, steps, spec.promote_steps, unroll=1):
            run = wgmma.accumulator(spec)
            length = min(steps - done, spec.promote_steps)
            _issue(pipeline, run, first_row, tick + done, length)
            _drain(pipeline, run, tick + done, length)
            acc.store(acc.load() + run.load())
    else:
        _issue(pipeline, acc, first_row, tick, steps)
        if cutlass.const_expr(spec.pingpong):
            turn.pass_on()
        _drain(pipeline, acc, tick, steps)
        if steps == 0:
            wgmma.clear(acc)


@cute.jit
def _issue(
    pipeline: Pipeline, acc: cute.Tensor, first_row: Int32, tick: Uint32, steps: Uint32
) -> None:
    for step in cutlass.range(steps, unroll=1):
        pipeline.wait_full(tick + step)
        a, b = pipeline.operands(tick + step)
        wgmma.multiply_stage(pipeline.spec, acc, a, b, first_row, accumulate=step > 0)
        # One step stays in flight, so the tensor cores never wait; the one before it is done.
        warpgroup.wait_group(1)
        pipeline.release(tick + step - 1, step > 0)


def _drain(pipeline: Pipeline, acc: cute.Tensor, tick: Uint32, steps: Uint32) -> None:
    wgmma.wait_all(acc)
    pipeline.release(tick + steps - 1, Boolean(steps > 0))
