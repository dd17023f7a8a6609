"""What a grouped product adds to the kernel's arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Int64, Uint32

from hopper_gemm.device.gather import Gathered
from hopper_gemm.device.memory import Strided
from hopper_gemm.kernels.gemm.group_table import ScannedTable, Table
from hopper_gemm.plan.gemm.groups import SCHEDULES, Groups
from hopper_gemm.plan.gemm.schedule import Schedule
from hopper_gemm.plan.gemm.spec import GemmSpec


class GroupArguments(NamedTuple):
    """Both are None in a product without groups."""

    table: Table | ScannedTable | None = None
    gathered: Gathered | None = None

    @staticmethod
    def of(
        spec: GemmSpec, addresses: Sequence[Int64], sizes: Sequence[Groups], a: Strided, b: Strided
    ) -> "GroupArguments":
        """Host: from the `groups` of `Addresses` and of `GemmArguments`, and the operands."""
        if not spec.grouping:
            return GroupArguments()
        table = ScannedTable(addresses[0], *sizes) if sizes else Table(addresses[0])
        if not spec.gathered:
            return GroupArguments(table)
        (address, layout), tile = (a, spec.a) if spec.gathered == "a" else (b, spec.b)
        lines = layout if tile.k_major else layout.transposed()
        pitch = Uint32(lines.row_stride * tile.item_bytes)
        return GroupArguments(table, Gathered(address, pitch, lines.cols, addresses[1]))

    def schedule(self, spec: GemmSpec, dense: Schedule) -> Any:
        """The kernel's source of work. That of groups may be asked only once the table is there."""
        return dense if self.table is None else SCHEDULES[spec.group_axis](dense, self.table)
