"""A packed A's scales and zero points: the producer loads them into a stage, beside the codes."""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Uint32

from hopper_gemm.device import ptx, tma
from hopper_gemm.device.memory import Batch, Strided
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.gemm.spec import GemmSpec


class Factors(NamedTuple):
    """A tensor map for each of `GemmSpec.factor_boxes`. Most kernels have none."""

    maps: Sequence[tma.TensorMap]
    group_shift: Sequence[Uint32]  # one, beside any maps

    @staticmethod
    def of(spec: GemmSpec, tensors: Sequence[Strided], group_shift: Sequence[Uint32]) -> "Factors":
        """Host: encodes the maps."""
        maps = [
            tma.tensor_map(
                address, box.dtype, layout, box.groups, box.rows * ITEM_BYTES[box.dtype], False
            )
            for (address, layout), box in zip(tensors, spec.factor_boxes, strict=True)
        ]
        return Factors(maps, group_shift)

    def load(
        self, spec: GemmSpec, row: Uint32, k: Uint32, batch: Batch, stage: Int32, full: cute.Pointer
    ) -> None:
        """One thread: starts loading those of the tile at (`row`, `k`)."""
        for tensor_map, box in zip(self.maps, spec.factor_boxes, strict=True):
            corner = row, k >> self.group_shift[0], *batch
            tma.load(tma.address_of(tensor_map), corner, stage + box.offset, Int32(full.toint()))

    def prefetch(self, row: Uint32, k: Uint32, batch: Batch) -> None:
        """The same, only as far as L2."""
        for tensor_map in self.maps:
            tma.prefetch(tma.address_of(tensor_map), (row, k >> self.group_shift[0], *batch))


def read(spec: GemmSpec, stage: Int32, part: int, row: Uint32, group: int) -> list[Uint32]:
    """The factors of one of a stage's groups. `row` is counted within its part."""
    factors = []
    for box in spec.factor_boxes[part :: spec.a.parts]:
        item, size = group * box.rows + Int32(row), ITEM_BYTES[box.dtype]
        factors.append(ptx.load_shared_item(stage + box.offset + item * size, size))
    return factors
