"""Global memory, by address."""

from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Float32, Int64

from hopper_gemm.device.tma import DTYPES


def array(dtype: Any, address: Int64, count: int = 1, alignment: int | None = None) -> cute.Tensor:
    """Indices past `count` work too; only a copy of the whole array needs it."""
    pointer = cute.make_ptr(dtype, address, AddressSpace.gmem, assumed_align=alignment)
    return cute.make_tensor(pointer, count)


def write(dtype: str, address: Int64, value: Float32) -> None:
    array(DTYPES[dtype], address)[0] = value.to(DTYPES[dtype])
