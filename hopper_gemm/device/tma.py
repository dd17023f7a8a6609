"""Tensor maps, and the copies that use them."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import cutlass
from cutlass import Int16, Int32, Int64, Uint32
from cutlass.experimental import cuda

from hopper_gemm.device import ptx
from hopper_gemm.plan.dtypes import FLOAT8_MAX, ITEM_BYTES
from hopper_gemm.plan.hardware import TMA_ALIGNMENT
from hopper_gemm.plan.layout import Layout

TensorMap: TypeAlias = cuda.TensorMap

DTYPES = {
    "bfloat16": cutlass.BFloat16,
    "float16": cutlass.Float16,
    "float32": cutlass.Float32,
    "tfloat32": cutlass.TFloat32,  # TMA rounds fp32 as it loads; WGMMA alone would truncate
    **dict.fromkeys(FLOAT8_MAX, cutlass.Uint8),  # these are only moved
}


class Maps(NamedTuple):
    a: TensorMap
    b: Sequence[TensorMap]  # one for each part
    matrices: Sequence[TensorMap]  # none where threads store them


def tensor_map(address: Int64, dtype: str, layout: Layout, box_rows: int, span: int) -> TensorMap:
    """Maps row-major matrices, for swizzled boxes of `box_rows` rows of `span` bytes."""
    items_per_unit = TMA_ALIGNMENT // ITEM_BYTES[dtype]
    strides = (layout.row_stride, *layout.batch_strides)
    encoded = cuda.create_tensor_map_tiled(
        address,
        DTYPES[dtype],
        global_dims=[Int64(size) for size in (layout.cols, layout.rows, *layout.batches)],
        global_strides=[stride // items_per_unit for stride in strides],
        box_dims=[span // ITEM_BYTES[dtype], box_rows, 1, 1],
        swizzle=cuda.TensorMapSwizzle[f"s{span}b" if span > TMA_ALIGNMENT else "none"],
        l2_promotion=cuda.TensorMapL2Promotion.l2_128b,
    )
    return TensorMap(encoded.value)  # without its box, which the DSL expects to be a constant


def prefetch_maps(maps: Maps) -> None:
    for tensor_map in (maps.a, *maps.b, *maps.matrices):
        ptx.emit("prefetch.tensormap [$0];", address_of(tensor_map))


def load(
    tensor_map: TensorMap,
    corner: Sequence[int],
    smem: Int32,
    barrier: Int32,
    receivers: Uint32 | None = None,
) -> None:
    """Loads a box, here or at the same address in each CTA of the mask `receivers`."""
    code = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = [smem, address_of(tensor_map), *map(Int32, corner), barrier]
    box = f"[$0], [$1, {ptx.vector(2, 4)}], [$6]"
    if receivers is None:
        ptx.emit(f"{code} {box};", *operands)
    else:
        ptx.emit(f"{code}.multicast::cluster {box}, $7;", *operands, Int16(receivers))


def store(map_address: Int64, corner: Sequence[int], smem: Int32, adds: bool) -> None:
    copy, operation = ("cp.reduce", ".add") if adds else ("cp", "")
    ptx.emit(
        f"{copy}.async.bulk.tensor.4d.global.shared::cta{operation}.bulk_group "
        f"[$0, {ptx.vector(1, 4)}], [$5];",
        map_address,
        *map(Int32, corner),
        smem,
    )


def address_of(tensor_map: TensorMap) -> Int64:
    return Int64(tensor_map.get_ptr().toint())
