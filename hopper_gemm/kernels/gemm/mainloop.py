"""A consumer's loop over K."""

import itertools
import operator
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32
from cutlass.cute.nvgpu import warpgroup

from hopper_gemm.device import wgmma
from hopper_gemm.device.ring import Reader, State
from hopper_gemm.device.roles import OrderBarrier
from hopper_gemm.kernels.gemm import decoding, scales, splitting
from hopper_gemm.kernels.gemm.deferred_store import DeferredStore
from hopper_gemm.kernels.gemm.pipeline import Pipeline
from hopper_gemm.plan.gemm.schedule import WorkTile
from hopper_gemm.plan.hardware import WGMMA_ROWS
from hopper_gemm.plan.program import PLAIN


@cute.jit
def multiply(
    pipeline: Pipeline,
    acc: cute.Tensor,
    first_row: Int32,
    passed: Uint32,
    work: WorkTile,
    order: OrderBarrier,
    deferred: DeferredStore | None,
) -> None:
    """Sets `acc` to the product of a work tile's stages, which follow so many `passed`.

    Meanwhile it finishes any deferred store, even where K has fewer steps than that has subtiles.
    """
    spec, ring = pipeline.spec, pipeline.ring
    # The first WGMMA overwrites `acc`, but ptxas cannot tell. Left unset, `acc` stays live through
    # the epilogue, and makes it spill; and with promotion, the WGMMAs are serialised.
    is_zeroed = spec.promotes or spec.decoding is not None or spec.epilogue.program != PLAIN
    if cutlass.const_expr(is_zeroed):
        acc.fill(0.0)
    if cutlass.const_expr(spec.splits_operands):
        splitting.multiply(pipeline, acc, first_row, passed, work.steps)
        return
    if cutlass.const_expr(spec.decoding is not None):
        decoding.multiply(pipeline, acc, first_row, passed, work.steps)
        return
    state, reader, steps = ring.at(passed), ring.reader(), 0
    order.wait()
    if cutlass.const_expr(not spec.promotes_every_step):
        steps = work.unpromoted if spec.promotes else work.steps
        previous = state.stage
        for step in cutlass.range(steps, unroll=1):
            holds_previous = step > 0
            if cutlass.const_expr(spec.releases_early):
                holds_previous = ring.wait_or_release(state, reader, previous, holds_previous)
            else:
                ring.wait_full(state)
            pipeline.start_mma(acc, pipeline.operands(state), first_row, 0, accumulate=step > 0)
            # One step stays in flight, so the tensor cores never wait; the one before it is done.
            warpgroup.wait_group(1)
            reader.release(previous, holds_previous)
            previous, state = state.stage, ring.after(state)
            if cutlass.const_expr(deferred is not None):
                deferred.advance()  # type: ignore[union-attr]
        if cutlass.const_expr(deferred is not None):
            deferred.flush()  # type: ignore[union-attr]
        if cutlass.const_expr(not spec.promotes):
            order.arrive()
        wgmma.wait(acc)
        reader.release(previous, steps > 0)
    if cutlass.const_expr(spec.promotes):
        _promote(pipeline, reader, acc, first_row, state, work.steps - steps)
        order.arrive()
    if not is_zeroed and steps == 0:  # a split of Stream-K can be empty
        wgmma.clear(acc)


class _Stage(NamedTuple):
    """What a promoted step needs before it can start."""

    a: Int32
    b: Int32
    scales: list[Float32]

    @staticmethod
    def at(pipeline: Pipeline, state: State, first_row: Int32) -> "_Stage":
        """Reads a stage that has landed."""
        a, b = pipeline.operands(state)
        return _Stage(a, b, scales.read(pipeline.spec, pipeline.scales(state), first_row))


@cute.jit
def _promote(
    pipeline: Pipeline,
    reader: Reader,
    acc: cute.Tensor,
    first_row: Int32,
    state: State,
    steps: Uint32,
) -> None:
    """Adds so many stages, from `state` on, to `acc`, one at a time, in full fp32."""
    pipeline.ring.wait_full(state, steps > 0)
    stage = _Stage.at(pipeline, state, first_row)
    for step in cutlass.range(steps, unroll=1):
        stage = _add_stage(pipeline, acc, first_row, stage, state, step + 1 < steps)
        reader.release(state.stage, Boolean(True))
        state = pipeline.ring.after(state)


def _add_stage(
    pipeline: Pipeline,
    acc: cute.Tensor,
    first_row: Int32,
    stage: _Stage,
    state: State,
    has_next: Boolean,
) -> _Stage:
    """Adds a stage's product, scaled, to `acc`. The other consumer's WGMMAs fill the gaps.

    Returns the next stage, which it waits for while its own last WGMMAs run. Without a next, what
    it returns is never used.
    """
    spec, cols = pipeline.spec, pipeline.spec.promoted_cols
    product = wgmma.accumulator(1, cols)
    sections = list(itertools.product(range(spec.slabs), range(0, spec.tile_n, cols)))
    for slab, col in sections:
        row = first_row + slab * WGMMA_ROWS
        pipeline.start_mma(product, (stage.a, stage.b), row, col, accumulate=False)
        if (slab, col) == sections[-1]:
            pipeline.ring.wait_full(pipeline.ring.after(state), has_next)
            following = _Stage.at(pipeline, pipeline.ring.after(state), first_row)
        wgmma.wait(product)
        if pipeline.width is not None:
            wgmma.add_columns(acc[None, slab], product, pipeline.width)
            continue
        addends = [product[index] for index in range(cols // 2)]
        if spec.scale_runs:
            factors = scales.factors(spec, pipeline.scales(state), stage.scales, slab, col)
            addends = list(map(operator.mul, addends, factors))
        for index, addend in enumerate(addends, start=col // 2):
            acc[index, slab] += addend
    cute.arch.sync_warp()  # one lane will release the stage for all
    return following
