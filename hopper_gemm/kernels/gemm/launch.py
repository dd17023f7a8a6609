"""The GEMM's host side: it encodes the tensor maps, and launches the kernel once or twice."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int64, Uint32

from hopper_gemm.device.arguments import typed
from hopper_gemm.device.elementwise import either
from hopper_gemm.device.im2col import im2col_map, typed_im2col
from hopper_gemm.device.loader import operand_map
from hopper_gemm.device.memory import Strided
from hopper_gemm.device.tile_store import output_map
from hopper_gemm.device.tma import TensorMap
from hopper_gemm.kernels.gemm.epilogue import EpilogueArguments
from hopper_gemm.kernels.gemm.factors import Factors
from hopper_gemm.kernels.gemm.fixup import Workspace
from hopper_gemm.kernels.gemm.groups import GroupArguments
from hopper_gemm.kernels.gemm.kernel import gemm
from hopper_gemm.kernels.gemm.pipeline import Maps
from hopper_gemm.kernels.gemm.scales import Scales
from hopper_gemm.kernels.gemm.sections import Sections
from hopper_gemm.plan.gemm.addresses import Addresses, address_count
from hopper_gemm.plan.gemm.elastic import Elastic
from hopper_gemm.plan.gemm.groups import Groups
from hopper_gemm.plan.gemm.schedule import Launch, Schedule
from hopper_gemm.plan.gemm.spec import GemmArguments, GemmSpec, PackedScales
from hopper_gemm.plan.layout import Gap, Layout

Parts = list[Strided]


@cute.jit
def launch(spec: Constexpr[GemmSpec], arguments: GemmArguments, *of_call: Any) -> None:
    """Runs one GEMM. `of_call` is its flattened `Addresses`, the epilogue's scalars, the stream."""
    gemm.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    schedule, stream = arguments.schedule, of_call[-1]
    a_parts, b_parts, further, factors, scales, epilogue, workspace, groups = bind(
        spec, arguments, of_call[:-1]
    )
    out_maps = []
    if cutlass.const_expr(spec.tma_store):
        out_maps = list(map(output_map, epilogue.matrices, spec.matrix_subtiles))
    for index in cutlass.range(arguments.launches):
        own = _either(index == 0, arguments.first, arguments.second)
        maps = Maps(
            _operand_maps(spec, arguments, "a", a_parts, own.a_lines),
            _operand_maps(spec, arguments, "b", b_parts, own.b_lines),
            Sections.of(spec, own, arguments, further),
            Factors.of(spec, factors, arguments.group_shift),
            out_maps,
        )
        elastic, im2col = arguments.elastic, arguments.im2col
        gemm(
            spec, maps, scales, epilogue, workspace, elastic, im2col, schedule, own, groups
        ).launch(
            grid=(own.workers, schedule.block_m, schedule.block_n),
            block=(spec.threads, 1, 1),
            cluster=(own.cluster_k.value, own.cluster_m, own.cluster_n),
            smem=spec.smem_bytes,
            min_blocks_per_mp=spec.ctas_per_sm,
            preferred_smem_carveout=100,  # or the DSL would ask a card for it
            use_pdl=True,
            stream=stream,
        )


def signature(spec: GemmSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    program, layout = spec.epilogue.program, typed(Layout)
    ranks = [spec.unfolding.rank] if spec.unfolding else []
    images = tuple(typed(Layout, rank) for rank in ranks)
    arguments = GemmArguments(
        a=images if spec.unfolded == "a" else (layout,) * spec.a.parts,
        b=images if spec.unfolded == "b" else (layout,) * spec.b.parts,
        further=(layout,) * spec.further_operands,
        factors=(layout,) * len(spec.factor_boxes),
        group_shift=(typed(int),) * bool(spec.decoding),
        groups=(typed(Groups),) * spec.scans_offsets,
        scales=(typed(PackedScales),) * len(spec.scale_runs),
        inputs=(layout,) * len(spec.epilogue.inputs),
        matrices=(layout,) * len(program.matrices),
        partials=(layout,) * len(program.reductions),
        gaps=(typed(Gap),) * spec.gaps,
        im2col=tuple(map(typed_im2col, ranks)),
        elastic=typed(Elastic),
        schedule=typed(Schedule),
        launches=typed(int),
        first=typed(Launch),
        second=typed(Launch),
    )
    addresses, scalars = [Int64(0)] * address_count(spec), [Float32(0)] * program.scalars
    return spec, arguments, *addresses, *scalars


def bind(
    spec: GemmSpec, arguments: GemmArguments, numbers: Sequence[Any]
) -> tuple[Parts, Parts, Parts, Parts, Scales, EpilogueArguments, Workspace, GroupArguments]:
    """Pairs each address with its layout. `numbers` has the addresses, and then the scalars."""

    def tensors(addresses: Sequence[Int64], layouts: Sequence[Layout]) -> Parts:
        return [Strided(*pair) for pair in zip(addresses, layouts, strict=True)]

    count = address_count(spec)
    addresses = Addresses.unflatten(spec, numbers[:count])
    epilogue = EpilogueArguments(
        inputs=tensors(addresses.inputs, arguments.inputs),
        scalars=list(numbers[count:]),
        matrices=tensors(addresses.out, arguments.matrices),
        partials=tensors(addresses.reductions, arguments.partials),
        gaps=arguments.gaps,
    )
    a, b = tensors(addresses.a, arguments.a), tensors(addresses.b, arguments.b)
    return (
        [] if spec.gathered == "a" else a,
        [] if spec.gathered == "b" else b,
        tensors(addresses.further, arguments.further),
        tensors(addresses.factors, arguments.factors),
        Scales(addresses.scales, arguments.scales),
        epilogue,
        Workspace(addresses.workspace, addresses.counters),
        GroupArguments.of(spec, addresses.groups, arguments.groups, a[0], b[0]),
    )


def _operand_maps(
    spec: GemmSpec, arguments: GemmArguments, name: str, parts: Parts, lines: Uint32
) -> list[TensorMap]:
    tile = getattr(spec, name)
    if name == spec.unfolded:
        return [im2col_map(parts[0], arguments.im2col[0], tile, lines)]
    return [operand_map(part, tile, lines) for part in parts]


def _either(condition: Boolean, chosen: Any, other: Any) -> Any:
    """One of two launches, chosen at run time, so that the kernel is traced only once."""
    if not isinstance(chosen, tuple):
        return either(condition, chosen, other)
    return type(chosen)(*(_either(condition, *pair) for pair in zip(chosen, other, strict=True)))
