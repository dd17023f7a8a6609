"""Sums each token's rows, one from each of its experts, in fp32 and in the order of its ids.

It gathers them, so it needs no atomics, and the bits repeat.
"""

import math
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int64, Uint32

from hopper_gemm.device.arguments import typed
from hopper_gemm.device.elementwise import either
from hopper_gemm.device.memory import DTYPES, Strided, load_fragment, read, store_fragment
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.experts.routing import SUM_THREADS, SumSpec
from hopper_gemm.plan.hardware import TMA_ALIGNMENT
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.layout import Layout

_IN_FLIGHT = 4  # rows that a thread loads at once


class Arguments(NamedTuple):
    """All tensors are contiguous."""

    tokens: Uint32
    top_k: Uint32
    width: Uint32
    rows: Int64
    places: Int64
    weights: Int64
    last_ends: Int64  # two: of the last expert's rows, and of the dropped pairs
    out: Int64


@cute.kernel
def weighted_sum(spec: Constexpr[SumSpec], arguments: Arguments, token_ctas: Uint32) -> None:
    """A thread takes 16 bytes of one token."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    cta, items = Uint32(cute.arch.block_idx()[0]), _items(spec)
    token, thread = cta // token_ctas, Uint32(cute.arch.thread_idx()[0])
    col = (cta % token_ctas * SUM_THREADS + thread) * items
    total = cute.make_rmem_tensor(items, Float32)
    total.fill(0)
    for turn in cutlass.range(ceil_div(arguments.top_k, _IN_FLIGHT), unroll=1):
        _add_rows(spec, arguments, total, token, col, Uint32(turn) * _IN_FLIGHT)
    rounded = cute.make_rmem_tensor(items, DTYPES[spec.dtype])
    rounded.store(total.load().to(rounded.element_type))
    out = _matrix(arguments.out, arguments.tokens, arguments.width)
    store_fragment(rounded, out, (token, col), spec.is_aligned)


def _add_rows(
    spec: SumSpec,
    arguments: Arguments,
    total: cute.Tensor,
    token: Uint32,
    col: Uint32,
    first: Uint32,
) -> None:
    """Adds the token's rows from choice `first` on, as many as can be in flight."""
    computed, dropped = (Uint32(read(arguments.last_ends, index, Uint32)) for index in (0, 1))
    rows, terms = _matrix(arguments.rows, computed, arguments.width), []
    for choice in (first + index for index in range(_IN_FLIGHT)):
        pair = token * arguments.top_k + cutlass.min(choice, arguments.top_k - 1)
        place, weight = Uint32(read(arguments.places, pair, Uint32)), Float32(1)
        if spec.weight_dtype:
            weight = read(arguments.weights, pair, DTYPES[spec.weight_dtype]).to(Float32)
        place_or_none = either(choice < arguments.top_k, place, computed)
        weight = either(place_or_none < computed, weight, either(place < dropped, 0, math.nan))
        terms.append((place_or_none, weight))
    loaded = [cute.make_rmem_tensor(_items(spec), DTYPES[spec.dtype]) for _ in terms]
    for values, (place, _) in zip(loaded, terms, strict=True):
        values.fill(0)
        load_fragment(values, rows, (place, col), spec.is_aligned)
    for values, (_, weight) in zip(loaded, terms, strict=True):
        total.store(total.load() + values.load().to(Float32) * weight)


def _matrix(address: Int64, rows: Uint32, width: Uint32) -> Strided:
    return Strided(address, Layout(rows, width, Int64(width), Int64(1)))


def _items(spec: SumSpec) -> int:
    return TMA_ALIGNMENT // ITEM_BYTES[spec.dtype]


@cute.jit
def launch(spec: Constexpr[SumSpec], arguments: Arguments, stream: CUstream) -> None:
    """Launches the CTAs of each token side by side."""
    weighted_sum.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    token_ctas = ceil_div(arguments.width, SUM_THREADS * _items(spec))
    weighted_sum(spec, arguments, token_ctas).launch(
        grid=(arguments.tokens * token_ctas, 1, 1),
        block=(SUM_THREADS, 1, 1),
        use_pdl=True,
        stream=stream,
    )


def signature(spec: SumSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    return spec, typed(Arguments)
