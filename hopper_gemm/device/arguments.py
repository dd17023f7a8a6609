"""Stand-ins for a kernel's arguments, which tell the compiler how wide each integer is."""

from typing import Any

from cutlass import Float32, Int32, Int64, Uint32, Uint64

from hopper_gemm.plan.integers import Divisor
from hopper_gemm.plan.layout import BATCH_RANK, Gap, Layout


def typed(record: Any, batch_rank: int = BATCH_RANK, signed: bool = False) -> Any:
    """A stand-in for one of the plan's named tuples. Strides have 64 bits: tensors pass 2^31."""
    size, stride = Int32(0) if signed else Uint32(0), Int64(0)
    if record is float:
        return Float32(0)
    if record is int:
        return size
    if record in (Float32, Int32, Int64, Uint32):
        return record(0)
    if record is Layout:
        return Layout(size, size, stride, stride, (size,) * batch_rank, (stride,) * batch_rank)
    if record is Divisor:
        return Divisor(size, Uint64(0), size)
    if record is Gap:
        return Gap(typed(Divisor), stride)
    return record(*(typed(field, batch_rank, signed) for field in record.__annotations__.values()))
