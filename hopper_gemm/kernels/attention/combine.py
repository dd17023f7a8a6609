"""Adds up the splits of a forward pass, in their order, each by its share of the softmax."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.elementwise import across_lanes, either, exp, larger
from hopper_gemm.device.memory import Strided
from hopper_gemm.device.words import words_of
from hopper_gemm.kernels.attention.arguments import bind, stand_ins
from hopper_gemm.plan.attention.spec import COMBINE_WARPS, MAX_SPLITS, CombineSpec
from hopper_gemm.plan.hardware import WARP
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.layout import Layout

_ITEMS = 8  # of a row, for each lane
_IN_FLIGHT = 4  # splits


class _Tensors(NamedTuple):
    partial: Strided  # a batch entry for each split of each entry
    partial_lse: Strided
    out: Strided
    lse: Strided


class _Row(NamedTuple):
    head: Uint32
    entry: Uint32
    row: Uint32


@cute.kernel
def combine(spec: Constexpr[CombineSpec], splits: Int32, tensors: _Tensors) -> None:
    """A warp takes a row."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    out, lane = tensors.out, Int32(cute.arch.lane_idx())
    index = Uint32(cute.arch.block_idx()[0]) * COMBINE_WARPS + Uint32(cute.arch.warp_idx())
    (heads, batch), rows = out.layout.batches, out.layout.rows
    own = _Row(index // rows % heads, index // rows // heads, index % rows)
    if own.entry < batch:
        shift, total = _totals(tensors, own, splits)
        sums = cute.make_rmem_tensor(_ITEMS, Float32)
        sums.fill(0.0)
        for first in cutlass.range(0, splits, _IN_FLIGHT, unroll=1):
            _add_splits(tensors, own, splits, first, shift, sums)
        _store(spec, tensors, own, sums, either(total == 0, 0, 1 / total))
        lse = shift + ptx.compute("lg2.approx.ftz", total) * math.log(2)
        ptx.store_if(lane == 0, tensors.lse.at(own[:2], own.row, 0, 4), lse)


def _lse(tensors: _Tensors, own: _Row, splits: Int32, split: Int32) -> Float32:
    address = tensors.partial_lse.at((own.head, own.entry * splits + split), own.row, 0, 4)
    [word] = ptx.load_if(0, splits - split, address, 4)
    return either(split < splits, word.bitcast(Float32), -math.inf)


def _totals(tensors: _Tensors, own: _Row, splits: Int32) -> tuple[Float32, Float32]:
    """The largest of the splits' log-sum-exps, and the sum of their weights beside that one's."""
    lane = Int32(cute.arch.lane_idx())
    first, second = (_lse(tensors, own, splits, lane + x) for x in range(0, MAX_SPLITS, WARP))
    shift = across_lanes(larger, larger(first, second))
    shift = either(shift == -math.inf, 0, shift)
    return shift, across_lanes(operator.add, exp(first - shift) + exp(second - shift))


def _add_splits(
    tensors: _Tensors, own: _Row, splits: Int32, first: Int32, shift: Float32, sums: cute.Tensor
) -> None:
    partial, col, terms = tensors.partial, Int32(cute.arch.lane_idx()) * _ITEMS, []
    for split in (first + n for n in range(_IN_FLIGHT)):
        address = partial.at((own.head, own.entry * splits + split), own.row, col, 4)
        wanted = (Int32(partial.layout.cols) - col) * (split < splits)
        words = [word for half in (0, 16) for word in ptx.load_if(0, wanted, address + half, 16)]
        terms.append((_lse(tensors, own, splits, split), words))
    for lse, words in terms:
        for index, word in enumerate(words):
            sums[index] += word.bitcast(Float32) * exp(lse - shift)


def _store(
    spec: CombineSpec, tensors: _Tensors, own: _Row, sums: cute.Tensor, factor: Float32
) -> None:
    out, col = tensors.out, Uint32(cute.arch.lane_idx()) * _ITEMS
    words = words_of([sums[index] * factor for index in range(_ITEMS)], spec.dtype)
    ptx.store_vector_if(col < out.layout.cols, out.at(own[:2], own.row, col, 2), words)


@cute.jit
def launch(
    spec: Constexpr[CombineSpec], splits: Int32, layouts: Sequence[Layout], *of_call: Any
) -> None:
    combine.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    tensors = bind(_Tensors, layouts, of_call)
    layout = tensors.out.layout
    combine(spec, splits, tensors).launch(
        grid=(ceil_div(layout.rows * layout.batches[0] * layout.batches[1], COMBINE_WARPS), 1, 1),
        block=(COMBINE_WARPS * WARP, 1, 1),
        use_pdl=True,
        stream=of_call[-1],
    )


def signature(spec: CombineSpec) -> tuple[Any, ...]:
    return spec, *stand_ins(int, _Tensors)
