"""Copies block scales, of any strides, into the records that the GEMM loads."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Constexpr, Float32, Int64, Uint32

from hopper_gemm.device.arguments import typed
from hopper_gemm.kernels.gemm.group_table import Table
from hopper_gemm.plan.gemm.scales import THREADS, GroupSizes, PackSpec, Source


@cute.kernel
def pack_scales(sources: Any, addresses: Any, target: Int64, groups: Any) -> None:
    """A thread copies one scale of each source."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    index = Uint32(cute.arch.block_idx()[0]) * THREADS + Uint32(cute.arch.thread_idx()[0])
    for which in cutlass.range_constexpr(len(sources)):
        source = sources[which]
        grid, layout = source.grid, source.grid.layout
        block, entry = index // source.per_block, index % source.per_block
        first, line = _matrix_and_line(source, entry, groups, is_a=which == 0)
        # Past the edge, any scale will do.
        row = min((grid.first_line + line) >> grid.line_shift, layout.rows - 1)
        place = entry // source.per_tile * source.record + entry % source.per_tile
        if block < layout.cols:
            at = first + row * layout.row_stride + block * layout.col_stride
            scale = _at(addresses[which], at)[0]
            packed = _at(target, source.target.first + block * source.target.pitch + place)
            packed[0] = scale


def _matrix_and_line(
    source: Source, entry: Uint32, groups: tuple[Table, GroupSizes] | None, is_a: bool
) -> tuple[Int64, Uint32]:
    """Where the scales of an entry's matrix start, and the entry's line in that matrix."""
    if groups is None:
        return Int64(0), entry * source.run
    table, sizes = groups
    if is_a:  # past the table's length, this is any line at all
        per_row = sizes.block_m * source.per_tile
        band = table.entry(entry // per_row)
        return Int64(0), band.begin + entry - band.first * per_row
    per_group = sizes.tiles_n * source.per_tile
    return Int64(entry // per_group) * sizes.stride, entry % per_group * source.run


def _at(address: Int64, index: Int64) -> cute.Tensor:
    pointer = cute.make_ptr(Float32, address + Int64(index) * 4, AddressSpace.gmem)
    return cute.make_tensor(pointer, 1)


@cute.jit
def launch(
    spec: Constexpr[PackSpec], sources: Any, ctas: Uint32, sizes: Any, target: Int64, *of_call: Any
) -> None:
    """Packs scales into `target`. `of_call` has the sources' addresses, any table's, the stream."""
    pack_scales.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    groups = (Table(of_call[-2]), sizes) if cutlass.const_expr(spec.is_grouped) else None
    pack_scales(sources, of_call[: spec.sources], target, groups).launch(
        grid=(ctas, 1, 1), block=(THREADS, 1, 1), use_pdl=True, stream=of_call[-1]
    )


def signature(spec: PackSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    sources = (typed(Source, 0),) * spec.sources
    addresses = (Int64(0),) * (spec.sources + spec.is_grouped)
    return spec, sources, Uint32(0), typed(GroupSizes), Int64(0), *addresses
