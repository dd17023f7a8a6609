"""Sorts a few pairs of a token and an expert by the expert, in one launch.

A warp finds a pair's place, or an expert's end, by counting the pairs that come before it.
`ops/experts/routing.py` says what the results mean.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, Uint32

from hopper_gemm.device.arguments import typed
from hopper_gemm.device.elementwise import either, sum_of_warp
from hopper_gemm.device.memory import read, vector
from hopper_gemm.plan.experts.routing import SORT_WARPS, SortSpec
from hopper_gemm.plan.hardware import WARP
from hopper_gemm.plan.integers import ceil_div


class Arguments(NamedTuple):
    """The ids are contiguous. The last three are written."""

    pairs: Uint32
    top_k: Uint32
    experts: Uint32
    ids: Int64
    ends: Int64
    tokens: Int64
    places: Int64


@cute.kernel
def sort(spec: Constexpr[SortSpec], arguments: Arguments) -> None:
    """The first warps take a pair each, and the others an end."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    pairs, lane = arguments.pairs, Uint32(cute.arch.lane_idx())
    own = Uint32(cute.arch.block_idx()[0]) * SORT_WARPS + Uint32(cute.arch.warp_idx())
    # An end is like a pair that comes after all the real ones.
    key = either(own < pairs, _key(spec, arguments, cutlass.min(own, pairs - 1)), own - pairs)
    before = Uint32(0)
    for other in cutlass.range(lane, pairs, WARP, unroll=4):
        others_key = _key(spec, arguments, Uint32(other))
        before += Uint32((others_key < key) | ((others_key == key) & (other < own)))
    before = sum_of_warp(before)
    if (lane == 0) & (own < pairs):
        _write(arguments.places, own, before)
        _write(arguments.tokens, before, own // arguments.top_k)
    if (lane == 0) & (own >= pairs) & (key <= arguments.experts):
        _write(arguments.ends, key, before)


def _key(spec: SortSpec, arguments: Arguments, pair: Uint32) -> Uint32:
    """The pair's expert; or the number of experts if it is dropped, and one more if it is bad."""
    given = Int64(read(arguments.ids, pair, Int64 if spec.id_bytes == 8 else Int32))
    experts = Int64(arguments.experts)
    key = either((given < -1) | (given > experts), experts + 1, given)
    return Uint32(either(given == -1, experts, key))


def _write(address: Int64, index: Uint32, value: Uint32) -> None:
    vector(Uint32, address + Int64(index) * 4, 1)[0] = value


@cute.jit
def launch(spec: Constexpr[SortSpec], arguments: Arguments, stream: CUstream) -> None:
    """Launches a warp for each pair, and for each end."""
    sort.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    sort(spec, arguments).launch(
        grid=(ceil_div(arguments.pairs + arguments.experts + 1, SORT_WARPS), 1, 1),
        block=(SORT_WARPS * WARP, 1, 1),
        use_pdl=True,
        stream=stream,
    )


def signature(spec: SortSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    return spec, typed(Arguments)
