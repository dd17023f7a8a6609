"""A loader that unfolds a convolution's input as it loads it, by TMA's im2col mode."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32
from cutlass._mlir import ir
from cutlass._mlir.dialects import cuda as cuda_dialect
from cutlass._mlir.dialects import llvm

from hopper_gemm.device import tma
from hopper_gemm.device.arguments import typed
from hopper_gemm.device.elementwise import either
from hopper_gemm.device.loader import Corner, Loader
from hopper_gemm.device.memory import Strided
from hopper_gemm.plan.convolution.im2col import Im2col, Sweep
from hopper_gemm.plan.integers import Divisor
from hopper_gemm.plan.tiles import OperandTile

# The driver's numbers.
_DATA_TYPES = {"float16": 6, "bfloat16": 9}
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_ZEROS = 0, 2, 0

_MAP_WORDS, _MAP_ALIGNMENT = 16, 64
# Drivers up to CUDA 13.1 set this bit of a map's second word even for a tensor that is smaller than
# this, where it can make a load fault. CUTLASS clears it too.
_LARGE_TENSOR_BIT, _LARGE_TENSOR_BYTES = 1 << 21, 128 << 10


@dataclass(frozen=True)
class Im2colLoader(Loader):
    """`Loader`, where a tile's lines are pixels. Each of its panels may be of another tap."""

    im2col: Im2col = field(kw_only=True)

    def _load_panels(
        self, tensor_map: Int64, corner: Corner, address: Int32, barrier: Int32, mask: Uint32 | None
    ) -> None:
        tile, (along, across, *batch) = self.tile, corner
        pixel = self.im2col.pixel(across + self.first_line, batch)
        for panel in range(tile.line_bytes // tile.span):
            tap = self.im2col.tap(along + panel * tile.span // tile.item_bytes)
            box = tap.channel + batch[0] * self.im2col.group_channels, *pixel
            target = address + Int32(panel * self._panel_bytes + self.first_line * tile.span)
            tma.load(tensor_map, box, target, barrier, mask, tap.offsets)


def im2col_map(images: Strided, im2col: Im2col, tile: OperandTile, lines: Uint32) -> tma.TensorMap:
    """Host: `operand_map` for an unfolded input. DSL 4.8 cannot encode it, so the driver does."""
    layout, sweeps = images.layout, im2col.sweeps
    sizes = layout.cols, layout.rows, *layout.batches
    strides = [stride * tile.item_bytes for stride in (layout.row_stride, *layout.batch_strides)]
    words = cutlass.Array(
        Int64, _MAP_WORDS, space=cutlass.AddressSpace.rmem, alignment=_MAP_ALIGNMENT
    )
    _call_driver(
        "cuTensorMapEncodeIm2col",
        _address_of(words),
        Int32(_DATA_TYPES[tile.dtype]),
        Int32(len(sizes)),
        images.address,
        _array(Int64, sizes),
        _array(Int64, strides),
        _array(Int32, [sweep.lower for sweep in sweeps]),
        _array(Int32, [sweep.upper for sweep in sweeps]),
        Int32(tile.span // tile.item_bytes),
        Int32(lines),
        _array(Int32, [1, *(sweep.stride for sweep in sweeps), 1]),
        *map(Int32, (_NO_INTERLEAVE, _SWIZZLES[tile.span], _PROMOTE_128_BYTES, _FILL_ZEROS)),
    )
    steps = zip(sizes, (tile.item_bytes, *strides), strict=True)
    is_small = sum((Int64(size) - 1) * stride for size, stride in steps) < _LARGE_TENSOR_BYTES
    words[1] = either(is_small, words[1] & ~_LARGE_TENSOR_BIT, words[1])
    return tma.TensorMap(cuda_dialect.cast(ir.Type.parse("!cuda.tensor_map"), words.ir_value()))


def typed_im2col(rank: int) -> Im2col:
    """As `typed` gives."""
    sweep = typed(Sweep)._replace(lower=Int32(0), upper=Int32(0), tap_pitch=Int32(0))
    return Im2col((sweep,) * rank, typed(Divisor), *[typed(int)] * 4)


def _call_driver(name: str, *arguments: Int32 | Int64) -> None:
    function = cute.ffi(name=name, params_types=list(map(type, arguments)), return_type=Int32)
    status = Int32(function(*arguments)).ir_value()
    cuda_dialect.result_assert_success(cuda_dialect.cast(cuda_dialect.ResultType.get(), status))


def _array(dtype: Any, values: Sequence[Any]) -> Int64:
    """The address of these values, on the host's stack."""
    array = cutlass.Array(dtype, len(values), space=cutlass.AddressSpace.rmem)
    for index, value in enumerate(values):
        array[index] = dtype(value)
    return _address_of(array)


def _address_of(array: Any) -> Int64:
    return Int64(llvm.ptrtoint(Int64.mlir_type, array.ir_value()))
