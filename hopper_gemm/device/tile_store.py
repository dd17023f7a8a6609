"""A chunk of the output in shared memory, where it waits to be stored."""

from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import float8, ptx, tma
from hopper_gemm.device.memory import Strided
from hopper_gemm.plan.dtypes import FLOAT8_MAX, ITEM_BYTES
from hopper_gemm.plan.gemm.schedule import Tile
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.hardware import WARP, WARP_ROWS
from hopper_gemm.plan.integers import select
from hopper_gemm.plan.program import ADD


def write(spec: GemmSpec, values: list[Float32], buffer: Int32) -> None:
    """Rounds a lane's values, and writes them to shared memory."""
    lane = Uint32(cute.arch.lane_idx())
    if spec.out_dtype == "float32":
        for pair in range(len(values) // 2):
            offset = _pair_offset(spec, lane, pair)
            ptx.emit("st.shared.v2.f32 [$0], {$1, $2};", buffer + offset, *values[2 * pair :][:2])
        return
    if spec.out_dtype in FLOAT8_MAX:
        for pair, packed in enumerate(float8.pairs(values, spec.out_dtype)):
            ptx.emit("st.shared.b16 [$0], $1;", buffer + _pair_offset(spec, lane, pair), packed)
        return
    write_words(spec, rounded(spec, values), buffer)


def rounded(spec: GemmSpec, values: list[Float32]) -> cute.Tensor:
    """To a 16-bit type, two in a word."""
    wide = cute.make_rmem_tensor(len(values), Float32)
    for index, value in enumerate(values):
        wide[index] = value
    narrow = cute.make_rmem_tensor(len(values), tma.DTYPES[spec.out_dtype])
    narrow.store(wide.load().to(narrow.element_type))
    return cute.recast_tensor(narrow, Int32)


def write_words(spec: GemmSpec, words: cute.Tensor, buffer: Int32) -> None:
    lane = Uint32(cute.arch.lane_idx())
    for square in range(cute.size(words) // 4):
        offset = _swizzled(spec, lane % 16, square * 16 + lane // 16 * 8)
        code = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {ptx.vector(1, 4)};"
        ptx.emit(code, buffer + offset, *(words[4 * square + i] for i in range(4)))


def store_by_tma(
    spec: GemmSpec, maps: Sequence[Int64], corner: Sequence[int], buffers: Sequence[Int32]
) -> None:
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_warp()
    with cute.arch.elect_one():
        for tensor_map, buffer in zip(maps, buffers, strict=True):
            tma.store(tensor_map, corner, buffer, spec.epilogue.program.delivery == ADD)
    cute.arch.cp_async_bulk_commit_group()


def _pair_offset(spec: GemmSpec, lane: Uint32, pair: int) -> Int32:
    return _swizzled(spec, lane // 4 + pair % 2 * 8, pair // 2 * 8 + lane % 4 * 2)


def _swizzled(spec: GemmSpec, row: Uint32, col: Uint32) -> Int32:
    """An element's offset in a chunk, as TMA lays it out: free of bank conflicts."""
    span = spec.chunk_span
    pattern = row * span // 128 % (span // 16) * 16
    return Int32(row * span + (col * ITEM_BYTES[spec.out_dtype] ^ pattern))


@cute.jit
def store_by_thread(
    spec: Constexpr[GemmSpec], buffer: Int32, matrix: Strided, tile: Tile, top: Uint32, left: Uint32
) -> None:
    """For outputs that TMA cannot address. Lanes run along the smaller stride."""
    layout, cols = matrix.layout, spec.chunk_cols
    dtype, item_bytes = tma.DTYPES[spec.out_dtype], ITEM_BYTES[spec.out_dtype]
    first = matrix.at(tile, top, left, item_bytes)
    lane = Uint32(cute.arch.lane_idx())
    downwards = layout.row_stride < layout.col_stride
    for sweep in cutlass.range(Uint32(WARP_ROWS * cols // WARP), unroll=4):
        index = sweep * WARP + lane
        row = select(downwards, index % WARP_ROWS, index // cols)
        col = select(downwards, index // WARP_ROWS, index % cols)
        source = cute.make_ptr(dtype, buffer + _swizzled(spec, row, col), AddressSpace.smem)
        value = cute.make_tensor(source, 1)[0]
        address = first + (row * layout.row_stride + col * layout.col_stride) * item_bytes
        target = cute.make_ptr(dtype, address, AddressSpace.gmem)
        if (top + row < layout.rows) & (left + col < layout.cols):
            if cutlass.const_expr(spec.epilogue.program.delivery == ADD):
                ptx.emit("red.global.add.f32 [$0], $1;", address, value)
            else:
                cute.make_tensor(target, 1)[0] = value
