"""Each token's logit for its target, ahead of the GEMM, and from that the shift of its row.

A warp takes a token. One whose target is not among these classes takes class 0's logit as its
shift, without the bias, which may ban that class.
"""

import math
import operator
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int64, Uint32

from hopper_gemm.device.arguments import typed
from hopper_gemm.device.elementwise import across_lanes, either, larger
from hopper_gemm.device.memory import DTYPES, Strided, load_fragment, read, write
from hopper_gemm.plan.classifier.softmax import (
    HEADROOM,
    LOWEST_SHIFT,
    TOKEN_WARPS,
    VECTOR_BYTES,
    TargetLogitsSpec,
)
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.hardware import WARP
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.layout import Layout


class Arguments(NamedTuple):
    """The kernel's addresses, layouts and scalars."""

    x: Int64
    x_layout: Layout
    weight: Int64
    weight_layout: Layout
    bias: Int64  # or 0
    targets: Int64
    cap: Float32  # or 0
    scale: Float32
    logits: Int64  # written, as are all that follow; -inf where there is no target
    shifts: Int64
    columns: Int64  # the targets as floats, or -1
    flags: Int64  # whether each of two passes should run


@cute.kernel
def target_logits(spec: Constexpr[TargetLogitsSpec], arguments: Arguments) -> None:
    """A warp multiplies its token by its target's row of the weight."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    token = Uint32(cute.arch.block_idx()[0]) * TOKEN_WARPS + Uint32(cute.arch.warp_idx())
    lane = Uint32(cute.arch.lane_idx())
    if token < arguments.x_layout.rows:
        target = read(arguments.targets, token, Int64)
        has_target = (target >= 0) & (target < arguments.weight_layout.rows)
        row = Uint32(target) * has_target  # or else class 0
        logit = across_lanes(operator.add, _dot(spec, arguments, token, row))
        if has_target & (arguments.bias != 0):
            logit += read(arguments.bias, row, DTYPES[spec.dtype]).to(Float32)
        if arguments.cap != 0:
            logit = arguments.cap * cute.math.tanh(logit / arguments.cap)
        logit *= arguments.scale
        if lane == 0:
            write(arguments.logits, token, either(has_target, logit, -math.inf))
            shift = logit + either(has_target, HEADROOM, 0)
            write(arguments.shifts, token, larger(shift, Float32(LOWEST_SHIFT), skip_nan=True))
            write(arguments.columns, token, either(has_target, Float32(row), -1))
        if (token == 0) & (lane < 2):
            write(arguments.flags, lane, Float32(1 - lane))


@cute.jit
def _dot(
    spec: Constexpr[TargetLogitsSpec], arguments: Arguments, token: Uint32, row: Uint32
) -> Float32:
    """This lane's part of the dot product of a token and a row of the weight."""
    items = VECTOR_BYTES // ITEM_BYTES[spec.dtype]
    first = Uint32(cute.arch.lane_idx()) * items
    tokens = Strided(arguments.x, arguments.x_layout)
    weight = Strided(arguments.weight, arguments.weight_layout)
    total = Float32(0)
    for col in cutlass.range(first, arguments.x_layout.cols, WARP * items, unroll=4):
        x, w = (cute.make_rmem_tensor(items, DTYPES[spec.dtype]) for _ in range(2))
        x.fill(0)
        w.fill(0)
        load_fragment(x, tokens, (token, col), spec.is_aligned)
        load_fragment(w, weight, (row, col), spec.is_aligned)
        for index in cutlass.range_constexpr(items):
            total += x[index].to(Float32) * w[index].to(Float32)
    return total


@cute.jit
def launch(spec: Constexpr[TargetLogitsSpec], arguments: Arguments, stream: CUstream) -> None:
    """Launches a warp for each token."""
    target_logits.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    target_logits(spec, arguments).launch(
        grid=(ceil_div(arguments.x_layout.rows, TOKEN_WARPS), 1, 1),
        block=(TOKEN_WARPS * WARP, 1, 1),
        use_pdl=True,
        stream=stream,
    )


def signature(spec: TargetLogitsSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    return spec, typed(Arguments, batch_rank=0)
