"""Global memory, by address: single items, and the fragments that a thread holds of a row."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Constexpr, Float32, Int64, Uint32

from hopper_gemm.plan.dtypes import FLOAT8_MAX
from hopper_gemm.plan.layout import Layout

DTYPES = {
    "bfloat16": cutlass.BFloat16,
    "float16": cutlass.Float16,
    "float32": cutlass.Float32,
    "tfloat32": cutlass.TFloat32,  # TMA rounds fp32 as it loads; WGMMA alone would truncate
    **dict.fromkeys([*FLOAT8_MAX, "uint8"], cutlass.Uint8),  # these are only moved
}

Batch = tuple[Uint32, Uint32]  # a matrix's index along the inner batch axis, and along the outer
Coord = tuple[Uint32, Uint32]  # an element's row and column


class Strided(NamedTuple):
    """A tensor in global memory."""

    address: Int64
    layout: Layout

    def at(self, batch: Batch, row: Uint32, col: Uint32, item_bytes: int) -> Int64:
        """An element's address."""
        layout = self.layout
        (inner, outer), (inner_stride, outer_stride) = batch, layout.batch_strides
        matrix = inner * inner_stride + outer * outer_stride
        items = matrix + row * layout.row_stride + col * layout.col_stride
        return self.address + items * item_bytes


def vector(dtype: Any, address: Int64, count: int) -> cute.Tensor:
    """Items that are moved in accesses of up to 16 bytes, and are aligned for that."""
    alignment = min(16, count * dtype.width // 8)
    pointer = cute.make_ptr(dtype, address, AddressSpace.gmem, assumed_align=alignment)
    return cute.make_tensor(pointer, count)


def read(address: Int64, index: Any = 0, dtype: Any = Float32) -> Any:
    """One item of an array."""
    return vector(dtype, address + Int64(index) * (dtype.width // 8), 1)[0]


def write(address: Int64, index: Any, value: Float32, dtype: str = "float32") -> None:
    """Rounds `value` into one item of an array."""
    kind = DTYPES[dtype]
    vector(kind, address + Int64(index) * (kind.width // 8), 1)[0] = value.to(kind)


def load_fragment(
    values: cute.Tensor, matrix: Strided, at: Coord, as_vector: bool, step: int = 1
) -> None:
    """Loads every `step`-th element of a row, from `at` on. Values past the edge stay as they are.

    `as_vector` promises that they are contiguous and aligned, and all inside or all outside.
    """
    _copy_fragment(values, matrix, at, step, as_vector, is_load=True)


def store_fragment(
    values: cute.Tensor, matrix: Strided, at: Coord, as_vector: bool, step: int = 1
) -> None:
    """The reverse of `load_fragment`."""
    _copy_fragment(values, matrix, at, step, as_vector, is_load=False)


@cute.jit
def _copy_fragment(
    values: cute.Tensor,
    matrix: Strided,
    at: Coord,
    step: Constexpr[int],
    as_vector: Constexpr[bool],
    is_load: Constexpr[bool],
) -> None:
    """Copies between registers and the part of a row that lies inside the matrix."""
    (address, layout), (row, col) = matrix, at
    dtype, count = values.element_type, cute.size(values)
    address += (row * layout.row_stride + col * layout.col_stride) * (dtype.width // 8)
    if cutlass.const_expr(as_vector):
        memory = vector(dtype, address, count)
    else:
        pointer = cute.make_ptr(dtype, address, AddressSpace.gmem)
        memory = cute.make_tensor(pointer, cute.make_layout(count, stride=step * layout.col_stride))
    origin, destination = (memory, values) if is_load else (values, memory)
    if cutlass.const_expr(as_vector):
        if (row < layout.rows) & (col < layout.cols):
            cute.autovec_copy(origin, destination)
    else:
        for index in cutlass.range_constexpr(count):
            if (row < layout.rows) & (col + index * step < layout.cols):
                destination[index] = origin[index]
