"""Global memory, by address."""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import AddressSpace, Float32, Int64, Uint32

from hopper_gemm.device.tma import DTYPES
from hopper_gemm.plan.gemm.schedule import Tile
from hopper_gemm.plan.layout import Layout


def vector(dtype: Any, address: Int64, count: int) -> cute.Tensor:
    """Items that are moved in accesses of up to 16 bytes, and are aligned for that."""
    alignment = min(16, count * dtype.width // 8)
    pointer = cute.make_ptr(dtype, address, AddressSpace.gmem, assumed_align=alignment)
    return cute.make_tensor(pointer, count)


def read(address: Int64, index: Any = 0, dtype: Any = Float32) -> Any:
    return vector(dtype, address + Int64(index) * (dtype.width // 8), 1)[0]


def write(address: Int64, index: Any, value: Float32, dtype: str = "float32") -> None:
    kind = DTYPES[dtype]
    vector(kind, address + Int64(index) * (kind.width // 8), 1)[0] = value.to(kind)


class Strided(NamedTuple):
    """A tensor in global memory."""

    address: Int64
    layout: Layout

    def at(self, tile: Tile, row: Uint32, col: Uint32, item_bytes: int) -> Int64:
        layout = self.layout
        inner, outer = layout.batch_strides
        offset = tile.inner_batch * inner + tile.outer_batch * outer
        return (
            self.address + (offset + row * layout.row_stride + col * layout.col_stride) * item_bytes
        )
