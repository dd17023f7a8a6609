"""The block scales of a K step, on their way through shared memory.

They may have any strides, which TMA cannot address, so a warp of their own gathers them. A stage
has one for each row of the tile, then one for each run of columns.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.plan.schedule import Tile
from hopper_gemm.plan.spec import WARP, WARP_ROWS, WARPGROUP, GemmSpec, ScaleGrid


class Scales(NamedTuple):
    address: Int64
    grid: ScaleGrid


def gather(spec: GemmSpec, sources: Sequence[Scales], tile: Tile, k: Uint32, stage: Int32) -> None:
    """Starts the copies: of A's scales, then of those of each part of B."""
    _copy(sources[0], tile.row * spec.tile_m, spec.tile_m, 1, k, stage)
    count = spec.out_cols // spec.scale_cols
    for part, source in enumerate(sources[1:]):
        target = stage + 4 * (spec.tile_m + part * count)
        _copy(source, tile.col * spec.out_cols, count, spec.scale_cols, k, target)


def factors(spec: GemmSpec, stage: Int32, first_row: Int32, first_col: int) -> list[Float32]:
    """For each value that this thread holds of a promoted product, the product of its scales."""
    thread = Int32(Uint32(cute.arch.thread_idx()[0]) % WARPGROUP)
    warp, lane = thread >> 5, thread & 31
    rows = _floats(stage + 4 * (first_row + warp * WARP_ROWS + (lane >> 2)), 9)
    own_col = (lane & 3) * 2 if spec.scale_cols == 1 else 0
    cols = _floats(stage + 4 * (spec.tile_m + own_col), spec.tile_n // spec.scale_cols, 8)
    return [
        rows[8 * (i // 2 % 2)] * cols[(first_col + 8 * (i // 4) + i % 2) // spec.scale_cols]
        for i in range(spec.promoted_cols // 2)
    ]


@cute.jit
def _copy(
    source: Scales,
    first: Uint32,
    count: Constexpr[int],
    step: Constexpr[int],
    k: Uint32,
    target: Int32,
) -> None:
    grid, layout = source.grid, source.grid.layout
    column = source.address + (k >> grid.depth_shift) * layout.col_stride * 4
    for index in cutlass.range(cute.arch.lane_idx(), count, WARP, unroll=1):
        line = grid.first_line + first + Uint32(index) * step
        row = min(line >> grid.line_shift, layout.rows - 1)  # past the edge, any scale will do
        address = column + row * layout.row_stride * 4
        ptx.emit("cp.async.ca.shared.global [$0], [$1], 4;", target + 4 * index, address)


def _floats(address: Int32, count: int, alignment: int = 4) -> cute.Tensor:
    pointer = cute.make_ptr(Float32, address, cute.AddressSpace.smem, assumed_align=alignment)
    return cute.make_tensor(pointer, count)
