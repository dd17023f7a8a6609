"""The mean or sum of plain cross-entropy, a chunk of tokens at a time, with each one's gradient.

PyTorch needs some twenty launches for this. It is one CTA, so that its sums have a fixed order.
"""

import math
import operator
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int64, Uint32

from hopper_gemm.device.arguments import typed
from hopper_gemm.device.elementwise import across_lanes, divide, either
from hopper_gemm.device.memory import read, write
from hopper_gemm.kernels.classifier.summary import loss_of
from hopper_gemm.plan.classifier.softmax import PlainLossSpec
from hopper_gemm.plan.hardware import WARP

_THREADS = WARP * WARP  # so that one warp adds up the sums of all
_BATCH = 8  # targets that a thread loads at once, with no branch between them
_DIVISOR, _TOTAL = 0, 1  # in `carried`


class Arguments(NamedTuple):
    """The kernel's sizes, settings and addresses."""

    tokens: Uint32  # of all chunks
    start: Uint32  # of this one
    stop: Uint32
    vocab: Int64
    ignore_index: Int64
    is_mean: Uint32
    targets: Int64  # of all chunks
    logits: Int64  # this and the next three have a float for each token of the chunk
    others: Int64
    of_target: Int64  # written, as are all that follow
    of_others: Int64
    carried: Int64  # the divisor and the sum of the losses, from each chunk to the next
    loss: Int64  # of the chunks so far


@cute.kernel
def plain_loss(arguments: Arguments) -> None:
    """The first chunk finds the divisor. Each writes its gradients, and adds its losses."""
    smem = cutlass.memory.SmemAllocator()
    counts, losses = (smem.allocate_tensor(Float32, cute.make_layout(WARP)) for _ in range(2))
    thread = Uint32(cute.arch.thread_idx()[0])
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()

    divisor, earlier = Float32(1), Float32(0)
    if arguments.start != 0:
        divisor, earlier = read(arguments.carried, _DIVISOR), read(arguments.carried, _TOTAL)
    elif arguments.is_mean != 0:
        divisor = _sum_of_threads(_count(arguments, thread), counts)

    own = Float32(0)
    for index in cutlass.range(thread, arguments.stop - arguments.start, _THREADS, unroll=1):
        weight = _weight(arguments, arguments.start + index)
        odds = read(arguments.others, index) - read(arguments.logits, index)
        own += either(weight == 0, 0, weight * loss_of(odds))
        missed = divide(Float32(1), 1 + cute.math.exp(-odds))
        of_odds = missed * either(weight == 0, 0, weight / divisor)
        write(arguments.of_target, index, -of_odds)
        write(arguments.of_others, index, of_odds)

    total = earlier + _sum_of_threads(own, losses)  # past its barrier, all have read `carried`
    if thread == 0:
        write(arguments.carried, _DIVISOR, divisor)
        write(arguments.carried, _TOTAL, total)
        write(arguments.loss, 0, total / divisor)


@cute.jit
def _count(arguments: Arguments, thread: Uint32) -> Float32:
    """The sum of the weights of this thread's tokens, in all chunks."""
    count = Float32(0)
    for first in cutlass.range(thread, arguments.tokens, _BATCH * _THREADS, unroll=1):
        for step in cutlass.range_constexpr(_BATCH):
            token = first + step * _THREADS
            is_inside = token < arguments.tokens
            count += either(is_inside, _weight(arguments, either(is_inside, token, first)), 0)
    return count


def _weight(arguments: Arguments, token: Uint32) -> Float32:
    """1; but 0 for an ignored token, and NaN for a target out of range."""
    target = read(arguments.targets, token, Int64)
    is_valid = (target >= 0) & (target < arguments.vocab)
    return either(target == arguments.ignore_index, 0, either(is_valid, 1, math.nan))


@cute.jit
def _sum_of_threads(value: Float32, of_warps: cute.Tensor) -> Float32:
    """Every thread gets the same sum. `of_warps` may be used only once."""
    lane, warp = cute.arch.lane_idx(), cute.arch.warp_idx()  # a shuffle, so not in the branch
    of_warp = across_lanes(operator.add, value)
    if lane == 0:
        of_warps[warp] = of_warp
    cute.arch.sync_threads()
    return across_lanes(operator.add, of_warps[lane])


@cute.jit
def launch(spec: Constexpr[PlainLossSpec], arguments: Arguments, stream: CUstream) -> None:
    """Launches the one CTA."""
    plain_loss.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    plain_loss(arguments).launch(
        grid=(1, 1, 1), block=(_THREADS, 1, 1), use_pdl=True, stream=stream
    )


def signature(spec: PlainLossSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    return spec, typed(Arguments)
