"""A consumer's loop over K."""

import itertools
import operator
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32
from cutlass.cute.nvgpu import warpgroup

from hopper_gemm.device import wgmma
from hopper_gemm.kernels.gemm import scales
from hopper_gemm.kernels.gemm.deferred_store import Backlog
from hopper_gemm.kernels.gemm.pipeline import Pipeline
from hopper_gemm.plan.gemm.schedule import WorkTile
from hopper_gemm.plan.hardware import WARPGROUP, WGMMA_ROWS
from hopper_gemm.plan.program import PLAIN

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
    pipeline: Pipeline,
    acc: cute.Tensor,
    first_row: Int32,
    tick: Uint32,
    work: WorkTile,
    turn: Turn,
    backlog: Backlog | None,
) -> None:
    """Sets `acc` to the product of the work's stages, which start at `tick`.

    Meanwhile it stores all of any backlog, even where K has fewer steps than that has chunks.
    """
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
            if cutlass.const_expr(backlog):
                backlog.advance()  # type: ignore[union-attr]
        if cutlass.const_expr(backlog):
            backlog.flush()  # type: ignore[union-attr]
        if cutlass.const_expr(not spec.promotes):
            turn.pass_on()
        wgmma.wait_all(acc)
        pipeline.release(tick + steps - 1, steps > 0)
    if cutlass.const_expr(spec.promotes):
        _promote(pipeline, acc, first_row, tick + steps, tick + work.steps)
        turn.pass_on()
    if not is_zeroed and steps == 0:  # a piece of Stream-K can be empty
        wgmma.clear(acc)


class _Stage(NamedTuple):
    """What a promoted step needs before it can start."""

    a: Int32
    b: Int32
    scales: list[Float32]

    @staticmethod
    def at(pipeline: Pipeline, tick: Uint32, first_row: Int32) -> "_Stage":
        a, b = pipeline.operands(tick)
        return _Stage(a, b, scales.read(pipeline.spec, pipeline.scales(tick), first_row))


@cute.jit
def _promote(
    pipeline: Pipeline, acc: cute.Tensor, first_row: Int32, begin: Uint32, end: Uint32
) -> None:
    pipeline.wait_full(begin, begin < end)
    stage = _Stage.at(pipeline, begin, first_row)
    for step in cutlass.range(end - begin, unroll=1):
        tick = begin + step
        stage = _add_stage(pipeline, acc, first_row, stage, tick, tick + 1 < end)
        pipeline.release(tick, Boolean(True))


def _add_stage(
    pipeline: Pipeline,
    acc: cute.Tensor,
    first_row: Int32,
    stage: _Stage,
    tick: Uint32,
    has_next: Boolean,
) -> _Stage:
    """Adds a stage's product, scaled, to `acc`. The other consumer's WGMMAs fill the gaps.

    Returns the next stage, which it waits for while its own last WGMMAs run. Without a next, what
    it returns is never used.
    """
    spec, cols = pipeline.spec, pipeline.spec.promoted_cols
    product = cute.make_rmem_tensor((cols // 2, 1), Float32)
    parts = list(itertools.product(range(spec.slabs), range(0, spec.tile_n, cols)))
    for slab, col in parts:
        row = first_row + slab * WGMMA_ROWS
        wgmma.multiply_stage(spec, product, stage.a, stage.b, row, col, accumulate=False)
        if (slab, col) == parts[-1]:
            pipeline.wait_full(tick + 1, has_next)
            following = _Stage.at(pipeline, tick + 1, first_row)
        wgmma.wait_all(product)
        addends = [product[index] for index in range(cols // 2)]
        if spec.scale_runs:
            factors = scales.factors(spec, pipeline.scales(tick), stage.scales, slab, col)
            addends = list(map(operator.mul, addends, factors))
        for index, addend in enumerate(addends, start=col // 2):
            acc[index, slab] += addend
    cute.arch.sync_warp()  # one lane will release the stage for all
    return following
