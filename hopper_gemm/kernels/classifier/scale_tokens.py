"""Readies the stored exponentials for the two backward GEMMs. A warp takes a token.

The logits' gradient is each row of exponentials times one factor, once the target's entry has been
set to suit. So this finds the factor, sets that entry, and writes the token times its factor.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int64, Uint32

from hopper_gemm.device.arguments import typed
from hopper_gemm.device.elementwise import either, exp, smaller
from hopper_gemm.device.memory import DTYPES, Strided, load_fragment, read, store_fragment, write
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
    """The kernel's addresses and layouts. From `columns` on, each has a float for each token."""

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
    """A warp finds its token's factor, and applies it."""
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
            x, at = cute.make_rmem_tensor(items, DTYPES[spec.dtype]), (token, col)
            x.fill(0)
            load_fragment(x, Strided(arguments.x, arguments.x_layout), at, spec.is_aligned)
            x.store((x.load().to(Float32) * factor).to(x.element_type))
            store_fragment(
                x, Strided(arguments.scaled, arguments.scaled_layout), at, spec.is_aligned
            )


def _factor(arguments: Arguments, token: Uint32, column: Float32) -> tuple[Float32, Float32]:
    """A token's factor, and its target's entry, which may have a gradient where no other has."""
    vectors = arguments.shifts, arguments.others, arguments.of_target, arguments.of_others
    shift, others, of_target, of_others = (read(address, token) for address in vectors)
    of_target = either(column >= 0, of_target, 0)
    factor = of_others * exp(shift - others)
    least = of_target * SMALLEST_SHARE * exp(smaller(shift - others, Float32(HEADROOM)))
    factor = either(cute.math.absf(factor) < cute.math.absf(least), least, factor)
    return factor, either(factor == 0, 0, of_target / factor)


@cute.jit
def launch(spec: Constexpr[ScaleTokensSpec], arguments: Arguments, stream: CUstream) -> None:
    """Launches a warp for each token."""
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
