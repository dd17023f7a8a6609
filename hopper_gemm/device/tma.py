"""Tensor maps of columns, rows, and two or three batch axes; and the copies that use them.

The copies are raw PTX. The DSL's TMA atoms fix a box and its multicast when they are compiled, and
ours follow the cluster's shape, which is a run-time value.
"""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from cutlass import Int16, Int32, Int64, Uint32
from cutlass.experimental import cuda

from hopper_gemm.device import ptx
from hopper_gemm.device.memory import DTYPES
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.hardware import TMA_ALIGNMENT
from hopper_gemm.plan.layout import Layout

TensorMap: TypeAlias = cuda.TensorMap


def tensor_map(
    address: Int64,
    dtype: str,
    layout: Layout,
    box_rows: int,
    span: int,
    swizzles: bool = True,
    box_matrices: int = 1,
) -> TensorMap:
    """Maps row-major matrices, for boxes of `box_rows` rows of `span` bytes."""
    items_per_unit = TMA_ALIGNMENT // ITEM_BYTES[dtype]
    strides = (layout.row_stride, *layout.batch_strides)
    encoded = cuda.create_tensor_map_tiled(
        address,
        DTYPES[dtype],
        global_dims=[Int64(size) for size in (layout.cols, layout.rows, *layout.batches)],
        global_strides=[stride // items_per_unit for stride in strides],
        box_dims=[span // ITEM_BYTES[dtype], box_rows, box_matrices, *[1] * (len(strides) - 2)],
        swizzle=cuda.TensorMapSwizzle[f"s{span}b" if swizzles and span > TMA_ALIGNMENT else "none"],
        l2_promotion=cuda.TensorMapL2Promotion.l2_128b,
    )
    return TensorMap(encoded.value)  # without its box, which the DSL expects to be a constant


def prefetch_maps(maps: Iterable[TensorMap]) -> None:
    """Fetches tensor maps into TMA's cache, ahead of their first use."""
    for tensor_map in maps:
        ptx.emit("prefetch.tensormap [$0];", address_of(tensor_map))


def load(
    map_address: Int64,
    corner: Sequence[int],
    smem: Int32,
    barrier: Int32,
    receivers: Uint32 | None = None,
    offsets: Sequence[int] = (),
) -> None:
    """Loads a box, here or at the same address in each CTA of the mask `receivers`.

    With the `offsets` of a tap, the map is one for im2col mode.
    """
    rank, mode = len(corner), ".im2col" if offsets else ""
    code = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes"
    operands = [smem, map_address, *map(Int32, corner), barrier, *map(Int16, offsets)]
    box = f"[$0], [$1, {ptx.vector(2, rank)}], [${rank + 2}]"
    box += f", {ptx.vector(rank + 3, len(offsets))}" if offsets else ""
    if receivers is None:
        ptx.emit(f"{code} {box};", *operands)
    else:
        ptx.emit(f"{code}.multicast::cluster {box}, ${len(operands)};", *operands, Int16(receivers))


def load_bytes(source: Int64, size: Int32 | int, smem: Int32, barrier: Int32) -> None:
    """Loads contiguous memory, which needs no map. All is aligned to 16 bytes."""
    # Raw PTX, since the DSL's bulk copy takes tensors and an atom, where this has two addresses.
    code = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
    ptx.emit(code, smem, source, Int32(size), barrier)


def store_bytes(target: Int64, size: int, smem: Int32, adds: bool) -> None:
    """The reverse, or adds fp32 to what is there. It joins the open bulk group."""
    copy, operation = ("cp.reduce", ".add.f32") if adds else ("cp", "")
    code = f"{copy}.async.bulk.global.shared::cta.bulk_group{operation} [$0], [$1], {size};"
    ptx.emit(code, target, smem)


def prefetch(map_address: Int64, corner: Sequence[int]) -> None:
    """Asks for a box to be brought into L2."""
    code = f"cp.async.bulk.prefetch.tensor.4d.L2.global [$0, {ptx.vector(1, 4)}];"
    ptx.emit(code, map_address, *map(Int32, corner))


def store(map_address: Int64, corner: Sequence[int], smem: Int32, adds: bool) -> None:
    """Stores a box, or adds it to what is there. It joins the open bulk group."""
    copy, operation = ("cp.reduce", ".add") if adds else ("cp", "")
    ptx.emit(
        f"{copy}.async.bulk.tensor.4d.global.shared::cta{operation}.bulk_group "
        f"[$0, {ptx.vector(1, 4)}], [$5];",
        map_address,
        *map(Int32, corner),
        smem,
    )


def address_of(tensor_map: TensorMap) -> Int64:
    """The tensor map's address, which unlike the map can be carried through traced loops."""
    return Int64(tensor_map.get_ptr().toint())
