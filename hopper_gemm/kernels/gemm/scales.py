"""The block scales of a K step: into a stage of shared memory, and from there to the consumers."""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import AddressSpace, Float32, Int32, Int64, Uint32

from hopper_gemm.device import tma, wgmma
from hopper_gemm.plan.gemm.schedule import Tile
from hopper_gemm.plan.gemm.spec import GemmSpec, PackedScales
from hopper_gemm.plan.hardware import WARP, WARP_ROWS, WARPGROUP, WGMMA_ROWS


class Scales(NamedTuple):
    """The packed block scales of a call, in global memory."""

    address: Int64
    operands: Sequence[PackedScales]  # empty where there are none


def load(spec: GemmSpec, scales: Scales, tile: Tile, k: Uint32, stage: Int32, full: Int32) -> None:
    """Starts the copies of the tile's two records."""
    if not spec.scale_runs:
        return
    indices = tile.row, tile.col
    if tile.span is not None:
        indices = tile.span.a_records + tile.row, tile.span.b_records + tile.col
    for packed, index, count in zip(scales.operands, indices, spec.scale_counts, strict=True):
        first = packed.first + index * count + (k >> packed.depth_shift) * packed.pitch
        tma.load_bytes(scales.address + Int64(first) * 4, 4 * count, stage, full)
        stage += 4 * count


def read(spec: GemmSpec, stage: Int32, first_row: Int32) -> list[Float32]:
    """A consumer thread's scales: of its two rows in each slab, then of each run of columns."""
    if not spec.scale_runs:
        return []
    rows, cols = spec.scale_lines
    thread = Uint32(cute.arch.thread_idx()[0]) % WARPGROUP
    first = Uint32(first_row) + thread // WARP * WARP_ROWS + thread % WARP // 4
    of_rows, of_cols = _floats(stage, spec.scale_counts[0]), _of_columns(spec, stage)
    # Where a run of rows has one scale, a lane's two rows lie in the same run.
    two_rows = (0, 8) if rows == 1 else (0, 0)
    downs = [slab * WGMMA_ROWS + down for slab in range(spec.slabs) for down in two_rows]
    # Single columns would not fit in registers, so `factors` reads theirs.
    runs = spec.tile_n // cols if cols > 1 else 0
    own = [of_rows[(first + down) // rows] for down in downs]
    return own + [of_cols[run] for run in range(runs)]


def factors(
    spec: GemmSpec, stage: Int32, own: list[Float32], slab: int, first_col: int
) -> list[Float32]:
    """What to multiply each value of a promoted product by. `own` is from `read`."""
    cols = spec.scale_lines[1]
    of_cols = own[2 * spec.slabs :]
    if cols == 1:  # from this lane's first column on
        of_cols = _of_columns(spec, stage + (cute.arch.lane_idx() & 3) * 8)
    places = map(wgmma.value_coord, range(spec.promoted_cols // 2))
    return [own[2 * slab + row // 8] * of_cols[(first_col + col) // cols] for row, col in places]


def _of_columns(spec: GemmSpec, stage: Int32) -> cute.Tensor:
    """B's scales in a stage, which follow A's."""
    return _floats(stage + 4 * spec.scale_counts[0], spec.scale_counts[1])


def _floats(address: Int32, count: int) -> cute.Tensor:
    pointer = cute.make_ptr(Float32, address, AddressSpace.smem, assumed_align=8)
    return cute.make_tensor(pointer, count)
