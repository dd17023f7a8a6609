"""How a subtile lies in its buffer in shared memory, and how a warp writes it there.

A lane's values come in the order of `wgmma.value_coord`. The writes are raw PTX, since the DSL
derives its own from an MMA atom, and `wgmma.py` has none.
"""

import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.memory import DTYPES
from hopper_gemm.device.wgmma import value_coord
from hopper_gemm.device.words import float8_pairs
from hopper_gemm.plan.dtypes import FLOAT8_MAX
from hopper_gemm.plan.hardware import WARP_ROWS
from hopper_gemm.plan.tiles import Subtile


def rounded(subtile: Subtile, values: list[Float32]) -> cute.Tensor:
    """A fragment of a 16-bit type, with two values in a word."""
    wide = cute.make_rmem_tensor(len(values), Float32)
    for index, value in enumerate(values):
        wide[index] = value
    narrow = cute.make_rmem_tensor(len(values), DTYPES[subtile.dtype])
    narrow.store(wide.load().to(narrow.element_type))
    return cute.recast_tensor(narrow, Int32)


def write_rounded(subtile: Subtile, words: cute.Tensor, buffer: Int32) -> None:
    """Writes what `rounded` gave to a buffer, 16 x 16 elements at a time."""
    lane = Uint32(cute.arch.lane_idx())
    for square in range(cute.size(words) // 4):
        offset = swizzled(subtile, lane % 16, square * 16 + lane // 16 * 8)
        ptx.store_matrices(buffer + offset, [words[4 * square + i] for i in range(4)])


def write(subtile: Subtile, values: list[Float32], buffer: Int32) -> None:
    """Rounds a lane's values, and writes them to a buffer."""
    lane = Uint32(cute.arch.lane_idx())
    if subtile.dtype == "float32":
        for pair in range(len(values) // 2):
            address = buffer + _pair_offset(subtile, lane, pair)
            code = "st.shared.v2.f32 [$0], {$1, $2};"
            ptx.emit(code, address, values[2 * pair], values[2 * pair + 1])
    elif subtile.dtype in FLOAT8_MAX:
        for pair, packed in enumerate(float8_pairs(values, subtile.dtype)):
            address = buffer + _pair_offset(subtile, lane, pair)
            ptx.emit("st.shared.b16 [$0], $1;", address, packed)
    else:
        write_rounded(subtile, rounded(subtile, values), buffer)


def transposed(subtile: Subtile) -> Subtile:
    """The form of a transposed buffer, which has a line for each of the subtile's columns."""
    return Subtile(subtile.dtype, WARP_ROWS * subtile.item_bytes)


def write_transposed(subtile: Subtile, values: list[Float32], buffer: Int32) -> None:
    """`write`, into a transposed buffer."""
    lane, form = Uint32(cute.arch.lane_idx()), transposed(subtile)
    if subtile.dtype == "float32":
        for index, value in enumerate(values):
            row, col = value_coord(index)
            offset = swizzled(form, lane % 4 * 2 + col, lane // 4 + row)
            ptx.emit("st.shared.f32 [$0], $1;", buffer + offset, value)
        return
    words = rounded(subtile, values)
    # Each eight lanes give the addresses of one 8 x 8 matrix's columns.
    first = buffer + swizzled(form, lane // 16 * 8 + lane % 8, lane // 8 % 2 * 8)
    for square in range(cute.size(words) // 4):
        code = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {ptx.vector(1, 4)};"
        ptx.emit(code, first + square * form.bytes, *(words[4 * square + i] for i in range(4)))


def _pair_offset(subtile: Subtile, lane: Uint32, pair: int) -> Int32:
    """The offset in a buffer of a lane's values `2 * pair` and `2 * pair + 1`."""
    row, col = value_coord(2 * pair)
    return swizzled(subtile, lane // 4 + row, col + lane % 4 * 2)


def swizzled(subtile: Subtile, row: Uint32, col: Uint32) -> Int32:
    """An element's offset in a buffer, as TMA lays it out: free of bank conflicts."""
    span = subtile.span
    pattern = row * span // 128 % (span // 16) * 16
    return Int32(row * span + ((col * subtile.item_bytes) ^ pattern))
