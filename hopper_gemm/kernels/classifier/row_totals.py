"""From the logits GEMM's partial results to each row's logsumexp, without the target.

A row whose maximum is too far from its shift gets that maximum as its new shift, and raises the
flag that has the GEMM, and this kernel, run again. A lane takes a token, and a warp some parts.
"""

import math
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int64, Uint32

from hopper_gemm.device.arguments import typed
from hopper_gemm.device.elementwise import either, larger
from hopper_gemm.device.memory import read, write
from hopper_gemm.plan.classifier.softmax import (
    LOWEST_SHIFT,
    MAX_DISTANCE,
    SMALLEST_SUM,
    RowTotalsSpec,
)
from hopper_gemm.plan.hardware import WARP
from hopper_gemm.plan.integers import ceil_div

_WARPS = 32
_BATCH = 8  # parts that a warp loads at once, with no branch between them


class Arguments(NamedTuple):
    """The kernel's two sizes, and its addresses."""

    tokens: Uint32
    parts: Uint32
    maxima: Int64  # parts x tokens
    sums: Int64
    shifts: Int64
    others: Int64
    flag: Int64  # of this pass
    next_flag: Int64


@cute.kernel
def row_totals(arguments: Arguments) -> None:
    """Adds up the partial results of 32 tokens."""
    smem = cutlass.memory.SmemAllocator()
    of_warps = smem.allocate_tensor(Float32, cute.make_layout((WARP, _WARPS, 2)))
    lane, warp = Uint32(cute.arch.lane_idx()), Uint32(cute.arch.warp_idx())
    token = Uint32(cute.arch.block_idx()[0]) * WARP + lane
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    is_wanted = (token < arguments.tokens) & (read(arguments.flag) != 0)

    maximum, total = Float32(-math.inf), Float32(0)
    parts = arguments.parts * is_wanted  # none for a token that is not
    for first in cutlass.range(warp, parts, _BATCH * _WARPS, unroll=1):
        for step in cutlass.range_constexpr(_BATCH):
            part = first + step * _WARPS
            is_inside = part < parts  # if not, the first is read again, which changes no maximum
            index = Int64(either(is_inside, part, first)) * arguments.tokens + token
            maximum = larger(maximum, read(arguments.maxima, index))
            total += either(is_inside, read(arguments.sums, index), 0)
    of_warps[lane, warp, 0], of_warps[lane, warp, 1] = maximum, total
    cute.arch.sync_threads()

    if is_wanted & (warp == 0):
        for other in cutlass.range_constexpr(1, _WARPS):
            maximum = larger(maximum, of_warps[lane, other, 0])
            total += of_warps[lane, other, 1]
        shift = read(arguments.shifts, token)
        logarithm = cute.math.log(larger(total, Float32(SMALLEST_SUM)))
        write(arguments.others, token, shift + logarithm)
        if cute.math.absf(maximum - shift) > MAX_DISTANCE:
            write(arguments.shifts, token, larger(maximum, Float32(LOWEST_SHIFT)))
            write(arguments.next_flag, 0, Float32(1))


@cute.jit
def launch(spec: Constexpr[RowTotalsSpec], arguments: Arguments, stream: CUstream) -> None:
    """Launches a CTA for each 32 tokens."""
    row_totals.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    row_totals(arguments).launch(
        grid=(ceil_div(arguments.tokens, WARP), 1, 1),
        block=(_WARPS * WARP, 1, 1),
        use_pdl=True,
        stream=stream,
    )


def signature(spec: RowTotalsSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    return spec, typed(Arguments)
