"""A small square of a matrix that one thread holds in registers."""

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Constexpr, Int64, Uint32

from hopper_gemm.device.memory import vector
from hopper_gemm.plan.layout import Layout


@cute.jit
def move(
    values: cute.Tensor,
    address: Int64,
    layout: Layout,
    at: tuple[Uint32, Uint32],
    step: Constexpr[int],
    as_vector: Constexpr[bool],
    is_load: Constexpr[bool],
) -> None:
    """Loads or stores the part of one line of a patch that lies inside the matrix."""
    row, col = at
    dtype, count = values.element_type, cute.size(values)
    item_bytes = dtype.width // 8
    address += (row * layout.row_stride + col * layout.col_stride) * item_bytes
    if cutlass.const_expr(as_vector):
        memory = vector(dtype, address, count)
        if (row < layout.rows) & (col < layout.cols):
            cute.autovec_copy(*((memory, values) if is_load else (values, memory)))
    else:
        pointer = cute.make_ptr(dtype, address, AddressSpace.gmem)
        memory = cute.make_tensor(pointer, cute.make_layout(count, stride=step * layout.col_stride))
        origin, destination = (memory, values) if is_load else (values, memory)
        for index in cutlass.range_constexpr(count):
            if (row < layout.rows) & (col + index * step < layout.cols):
                destination[index] = origin[index]
