"""Copies block scales, of any strides, into the records that the GEMM loads."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Constexpr, Float32, Int64, Uint32

from hopper_gemm.device.arguments import typed
from hopper_gemm.plan.gemm.scales import THREADS, PackSpec, Source


@cute.kernel
def pack_scales(sources: Any, addresses: Any, target: Int64) -> None:
    """A thread copies one scale of each source."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    index = Uint32(cute.arch.block_idx()[0]) * THREADS + Uint32(cute.arch.thread_idx()[0])
    for which in cutlass.range_constexpr(len(sources)):
        source = sources[which]
        grid, layout = source.grid, source.grid.layout
        block, entry = index // source.per_block, index % source.per_block
        # Past the edge, any scale will do.
        row = min((grid.first_line + entry * source.run) >> grid.line_shift, layout.rows - 1)
        place = entry // source.per_tile * source.record + entry % source.per_tile
        if block < layout.cols:
            scale = _at(addresses[which], row * layout.row_stride + block * layout.col_stride)[0]
            packed = _at(target, source.target.first + block * source.target.pitch + place)
            packed[0] = scale


def _at(address: Int64, index: Int64) -> cute.Tensor:
    pointer = cute.make_ptr(Float32, address + Int64(index) * 4, AddressSpace.gmem)
    return cute.make_tensor(pointer, 1)


@cute.jit
def launch(
    spec: Constexpr[PackSpec], sources: Any, ctas: Uint32, target: Int64, *of_call: Any
) -> None:
    """Packs scales into `target`. `of_call` is the address of each source, and then the stream."""
    pack_scales.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    pack_scales(sources, of_call[:-1], target).launch(
        grid=(ctas, 1, 1), block=(THREADS, 1, 1), use_pdl=True, stream=of_call[-1]
    )


def signature(spec: PackSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    sources, addresses = (typed(Source, 0),) * spec.sources, (Int64(0),) * spec.sources
    return spec, sources, Uint32(0), Int64(0), *addresses
