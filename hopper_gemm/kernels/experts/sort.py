"""Sorts the pairs of a token and an expert by the expert, in one launch.

Each key has a CTA, whose warps share the pairs out. They count those with a smaller key and those
with their own, and then place the latter. `ops/experts/routing.py` says what the results mean.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.arguments import typed
from hopper_gemm.device.elementwise import either, sum_of_warp
from hopper_gemm.device.memory import read
from hopper_gemm.plan.experts.routing import SortSpec
from hopper_gemm.plan.hardware import WARP
from hopper_gemm.plan.integers import Divisor, ceil_div


class Arguments(NamedTuple):
    """The ids are contiguous. The last three are written."""

    pairs: Uint32
    top_k: Divisor
    experts: Uint32
    ids: Int64
    ends: Int64
    tokens: Int64
    places: Int64


@cute.kernel
def sort(spec: Constexpr[SortSpec], arguments: Arguments, turns: Uint32) -> None:
    """A warp takes `turns` times `spec.turn` consecutive pairs."""
    counts = cutlass.memory.SmemAllocator().allocate_tensor(Uint32, cute.make_layout((WARP, 2)))
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    key, lane = Uint32(cute.arch.block_idx()[0]), Uint32(cute.arch.lane_idx())
    warp, warps = Uint32(cute.arch.warp_idx()), Uint32(cute.arch.block_dim()[0]) // WARP
    first = warp * turns * spec.turn + lane
    smaller, equal = Uint32(0), Uint32(0)
    for turn in cutlass.range(turns, unroll=1):
        keys = _keys(spec, arguments, first + Uint32(turn) * spec.turn)
        smaller += sum(Uint32(other < key) for other in keys)
        equal += sum(Uint32(other == key) for other in keys)
    smaller, equal = sum_of_warp(smaller), sum_of_warp(equal)
    counts[warp, 0], counts[warp, 1] = smaller, equal
    cute.arch.sync_threads()

    begin = sum_of_warp(Uint32(counts[lane, 0]) * (lane < warps))
    end = begin + sum_of_warp(Uint32(counts[lane, 1]) * (lane < warps))
    place = begin + sum_of_warp(Uint32(counts[lane, 1]) * (lane < warp))
    _write_if((warp + lane == 0) & (key <= arguments.experts), arguments.ends, key, end)
    for turn in cutlass.range(turns * (equal > 0), unroll=1):
        place = _place(spec, arguments, key, first + Uint32(turn) * spec.turn, place)


def _place(
    spec: SortSpec, arguments: Arguments, key: Uint32, first: Uint32, place: Uint32
) -> Uint32:
    """Places one turn's pairs that have this key, from `place` on. Returns the next place."""
    for index, other in enumerate(_keys(spec, arguments, first)):
        pair, lanes = first + index * WARP, Uint32(cute.arch.vote_ballot_sync(other == key))
        own = place + Uint32(cute.arch.popc(lanes & Uint32(cute.arch.lanemask_lt())))
        _write_if(other == key, arguments.places, pair, own)
        _write_if(other == key, arguments.tokens, own, arguments.top_k.floor(pair))
        place += Uint32(cute.arch.popc(lanes))
    return place


def _keys(spec: SortSpec, arguments: Arguments, first: Uint32) -> list[Uint32]:
    """A lane's keys in one turn. Past the last pair they are larger than any CTA's."""
    pairs, last = [first + step for step in range(0, spec.turn, WARP)], arguments.pairs - 1
    keys = [_key(spec, arguments, cutlass.min(pair, last)) for pair in pairs]
    return [
        key + Uint32(pair > last) * (arguments.experts + 2)
        for pair, key in zip(pairs, keys, strict=True)
    ]


def _key(spec: SortSpec, arguments: Arguments, pair: Uint32) -> Uint32:
    """The pair's expert; or the number of experts if it is dropped, and one more if it is bad."""
    given = Int64(read(arguments.ids, pair, Int64 if spec.id_bytes == 8 else Int32))
    experts = Int64(arguments.experts)
    key = either((given < -1) | (given > experts), experts + 1, given)
    return Uint32(either(given == -1, experts, key))


def _write_if(condition: Boolean, address: Int64, index: Uint32, value: Uint32) -> None:
    ptx.store_if(condition, address + Int64(index) * 4, value.bitcast(Float32))


@cute.jit
def launch(spec: Constexpr[SortSpec], arguments: Arguments, stream: CUstream) -> None:
    """Launches a CTA for each expert, for the dropped pairs, and for the bad ones."""
    sort.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    warps = cutlass.min(ceil_div(arguments.pairs, spec.turn), WARP)
    sort(spec, arguments, ceil_div(arguments.pairs, warps * spec.turn)).launch(
        grid=(arguments.experts + 2, 1, 1),
        block=(warps * WARP, 1, 1),
        max_number_threads=(WARP * WARP, 1, 1),
        use_pdl=True,
        stream=stream,
    )


def signature(spec: SortSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    return spec, typed(Arguments)
