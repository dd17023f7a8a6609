"""From a warp's accumulator straight to rows in global memory, with no buffer between.

Each row has its own address, so they need not be a matrix's. Neighbouring lanes first trade
values, so that four lanes write a whole sector of 32 bytes.
"""

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.elementwise import either
from hopper_gemm.device.wgmma import value_index
from hopper_gemm.device.words import words_of
from hopper_gemm.plan.dtypes import ITEM_BYTES


def store_row(
    acc: cute.Tensor, row: int, factor: Float32, dtype: str, address: Int64, cols: Int32
) -> None:
    """A warp: stores each lane's upper or lower row, times its factor, as far as column `cols`.

    That is a multiple of 8, or 0 or less for a row that is not stored.
    """
    size, quad = ITEM_BYTES[dtype], Int32(cute.arch.lane_idx()) % 4
    is_odd = Boolean(quad % 2 == 1)
    own_col = 2 * quad if size == 4 else either(is_odd, 2 * quad + 6, 2 * quad)
    own, cols_left = address + own_col * size, cols - own_col

    def words(col: int) -> list[Uint32]:
        return words_of([acc[value_index(8 * row, col + n)] * factor for n in range(2)], dtype)

    for col in range(0, 2 * cute.size(acc), 32 // size):
        pair = words(col)
        if size == 2:
            [left], [right] = pair, words(col + 8)
            other = Uint32(cute.arch.shuffle_sync_bfly(either(is_odd, left, right), 1))
            pair = [either(is_odd, other, left), either(is_odd, right, other)]
        store = "@p st.global.v2.b32 [$1], {$2, $3};"
        code = f"{{ .reg .pred p; setp.gt.s32 p, $0, {col}; {store} }}"
        ptx.emit(code, cols_left, own + col * size, *pair)
