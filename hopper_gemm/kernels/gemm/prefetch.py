"""The producer's prefetches into L2, for the times at which all SMs would wait for DRAM together.

One is the start of a call. The other is the end of a tile, when an epilogue reads its matrices: the
producer asks for those during the tile's last K steps.
"""

from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.memory import Strided
from hopper_gemm.kernels.gemm.pipeline import Maps, Pipeline, corner_of
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.gemm.schedule import Tile, WorkTile
from hopper_gemm.plan.hardware import LINE_BYTES
from hopper_gemm.plan.integers import ceil_div

_STEPS = 32  # each asks for an equal part of the tile's rows


@cute.jit
def prefetch_weights(
    pipeline: Pipeline, maps: Maps, tile: Tile, work: WorkTile, is_first: Boolean
) -> None:
    """One warp: asks for the first stages of a packed weight, while the kernel ahead still runs.

    That kernel may even be writing the weight: L2 is coherent, and nothing is read from it yet.
    """
    steps = cutlass.min(work.steps, pipeline.spec.steps_ahead) * is_first
    for step in cutlass.range(steps, unroll=1):
        with cute.arch.elect_one():
            pipeline.prefetch_a(maps, tile, work.k_step(step))


@cute.jit
def prefetch_matrices(
    pipeline: Pipeline, inputs: Sequence[Strided], tile: Tile, steps_left: Uint32
) -> None:
    """One warp: asks for this step's rows of each matrix, a cache line from each lane."""
    forms = pipeline.spec.epilogue.inputs
    if cutlass.const_expr(any(x.is_matrix and not x.period for x in forms)):  # noqa: SIM102
        if steps_left < _STEPS:
            _ask(pipeline, inputs, tile, steps_left)


def _ask(pipeline: Pipeline, inputs: Sequence[Strided], tile: Tile, part: Uint32) -> None:
    spec = pipeline.spec
    top, left = corner_of(spec, pipeline.elastic, tile)
    cols = spec.out_cols if pipeline.width is None else pipeline.width
    lane, rows = Uint32(cute.arch.lane_idx()), spec.out_rows // _STEPS
    for form, source in zip(spec.epilogue.inputs, inputs, strict=True):
        if form.is_matrix and not form.period:
            item_bytes = ITEM_BYTES[form.dtype]
            line_cols = LINE_BYTES // item_bytes
            line = cutlass.min(lane // rows, ceil_div(cols, line_cols) - 1)
            row = top + part * rows + lane % rows
            col = left + line * line_cols
            row = cutlass.min(row, source.layout.rows - 1)
            col = cutlass.min(col, source.layout.cols - 1)
            ptx.emit("prefetch.global.L2 [$0];", source.at(tile.batch, row, col, item_bytes))
