"""A contiguous tensor times one number that lies on the device, in fp32 and rounded once.

PyTorch takes three times as long over this, since it vectorises neither a cast nor a broadcast.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64

from hopper_gemm.device.arguments import typed
from hopper_gemm.device.elementwise import either
from hopper_gemm.device.memory import DTYPES, read, vector, write
from hopper_gemm.plan.classifier.softmax import RescaleSpec
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.integers import ceil_div

_THREADS = 256
_ITEMS = 8  # of a thread


class Arguments(NamedTuple):
    """The kernel's three addresses, and how many items there are."""

    source: Int64
    target: Int64  # may be the source
    factor: Int64
    count: Int64


@cute.kernel
def rescale(spec: Constexpr[RescaleSpec], arguments: Arguments) -> None:
    """A thread scales one vector; the last one, an item at a time."""
    # From the end, which the GEMM ahead wrote last, and L2 may still hold.
    cta = cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0]
    first = (Int64(cta) * _THREADS + cute.arch.thread_idx()[0]) * _ITEMS
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    factor, count = read(arguments.factor), arguments.count
    if cutlass.const_expr(spec.source_dtype == spec.dtype):
        is_done = (factor == 1) & (arguments.source == arguments.target)
        count = either(is_done, Int64(0), count)
    if first + _ITEMS <= count:
        _rescale_vector(spec, arguments, first, factor)
    else:
        for index in cutlass.range(first, count, unroll=1):
            value = read(arguments.source, index, DTYPES[spec.source_dtype]).to(Float32)
            write(arguments.target, index, value * factor, spec.dtype)


def _rescale_vector(spec: RescaleSpec, arguments: Arguments, first: Int64, factor: Float32) -> None:
    """Scales the whole vector that starts at item `first`."""

    def items_of(address: Int64, dtype: str) -> cute.Tensor:
        return vector(DTYPES[dtype], address + first * ITEM_BYTES[dtype], _ITEMS)

    source = items_of(arguments.source, spec.source_dtype)
    target = items_of(arguments.target, spec.dtype)
    target.store((source.load().to(Float32) * factor).to(target.element_type))


@cute.jit
def launch(spec: Constexpr[RescaleSpec], arguments: Arguments, stream: CUstream) -> None:
    """Launches a thread for each vector."""
    rescale.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    rescale(spec, arguments).launch(
        grid=(Int32(ceil_div(arguments.count, _THREADS * _ITEMS)), 1, 1),
        block=(_THREADS, 1, 1),
        use_pdl=True,
        stream=stream,
    )


def signature(spec: RescaleSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    return spec, typed(Arguments)
