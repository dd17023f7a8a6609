"""Readies the stored exponentials for the two backward GEMMs. A warp takes a token.

The logits' gradient is each row of exponentials times one factor, once the target's entry has been
set to suit. So this finds the factor, sets that entry, and writes the token times its factor.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int64, Uint32

from hopper_gemm.device import tma
from hopper_gemm.device.arguments import typed
from hopper_gemm.device.elementwise import OPERATIONS, either
from hopper_gemm.device.memory import read, write
from hopper_gemm.device.patch import move
from hopper_gemm.plan.classifier.softmax import (
    HEADROOM,
    SMALLEST_SHARE,
    TOKEN_WARPS,
    VECTOR_BYTES,
    ScaleTokensSpec,
)
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.hardware import WARP
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.layout import Layout


class Arguments(NamedTuple):
    x: Int64
    x_layout: Layout
    scaled: Int64
    scaled_layout: Layout  # with no columns, where it is not wanted
    exponentials: Int64
    pitch: Int64
    columns: Int64
    shifts: Int64
    others: Int64
    of_target: Int64
    of_others: Int64
    factors: Int64  # written


@cute.kernel
def scale_tokens(spec: Constexpr[ScaleTokensSpec], arguments: Arguments) -> None:
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    token = Uint32(cute.arch.block_idx()[0]) * TOKEN_WARPS + Uint32(cute.arch.warp_idx())
    items = VECTOR_BYTES // ITEM_BYTES[spec.dtype]
    first = Uint32(cute.arch.lane_idx()) * items
    if token < arguments.x_layout.rows:
        column = read(arguments.columns, token)
        factor, entry = _factor(arguments, token, column)
        if cute.arch.lane_idx() == 0:
            write(arguments.factors, token, factor)
            if column >= 0:
                index = token * arguments.pitch + Uint32(column)
                write(arguments.exponentials, index, entry, spec.dtype)
        for col in cutlass.range(first, arguments.scaled_layout.cols, WARP * items, unroll=4):
            x, at = cute.make_rmem_tensor(items, tma.DTYPES[spec.dtype]), (token, col)
            x.fill(0)
            move(x, arguments.x, arguments.x_layout, at, 1, spec.is_aligned, True)
            x.store((x.load().to(Float32) * factor).to(x.element_type))
            move(x, arguments.scaled, arguments.scaled_layout, at, 1, spec.is_aligned, False)


def _factor(arguments: Arguments, token: Uint32, column: Float32) -> tuple[Float32, Float32]:
    """And the target's entry. Where the others have no gradient, the target may still have one."""
    vectors = arguments.shifts, arguments.others, arguments.of_target, arguments.of_others
    shift, others, of_target, of_others = (read(address, token) for address in vectors)
    exp, of_target = OPERATIONS["exp"], either(column >= 0, of_target, 0)
    factor = of_others * exp(shift - others)
    least = of_target * SMALLEST_SHARE * exp(OPERATIONS["min"](shift - others, Float32(HEADROOM)))
    factor = either(cute.math.absf(factor) < cute.math.absf(least), least, factor)
    return factor, either(factor == 0, 0, of_target / factor)


@cute.jit
def launch(spec: Constexpr[ScaleTokensSpec], arguments: Arguments, stream: CUstream) -> None:
    scale_tokens.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    scale_tokens(spec, arguments).launch(
        grid=(ceil_div(arguments.x_layout.rows, TOKEN_WARPS), 1, 1),
        block=(TOKEN_WARPS * WARP, 1, 1),
        use_pdl=True,
        stream=stream,
    )


def signature(spec: ScaleTokensSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    return spec, typed(Arguments, batch_rank=0)
