"""The GEMM's host side: it encodes the tensor maps, and launches the kernel once or twice."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int64

from hopper_gemm.device import tma
from hopper_gemm.device.arguments import typed
from hopper_gemm.device.memory import Strided
from hopper_gemm.kernels.gemm.epilogue import EpilogueArguments
from hopper_gemm.kernels.gemm.fixup import Workspace
from hopper_gemm.kernels.gemm.kernel import gemm
from hopper_gemm.kernels.gemm.scales import Scales
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.gemm.schedule import Launch, Schedule
from hopper_gemm.plan.gemm.spec import GemmArguments, GemmSpec, PackedScales
from hopper_gemm.plan.hardware import TMA_ALIGNMENT, WARP_ROWS
from hopper_gemm.plan.integers import round_up, select
from hopper_gemm.plan.layout import Layout
from hopper_gemm.plan.tiles import OperandTile


@cute.jit
def launch(
    spec: Constexpr[GemmSpec],
    arguments: GemmArguments,
    a: Int64,
    b: Int64,
    out: Int64,
    more: Any,
    partials: Int64,
    counters: Int64,
    stream: CUstream,
) -> None:
    """`more` is None, or has the addresses of any second B, of any packed scales, and of the other
    layouts in `arguments`; and then the epilogue's scalars.
    """
    gemm.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    schedule, workspace = arguments.schedule, Workspace(partials, counters)
    b_parts, scales, epilogue = _unpack(arguments, b, out, more)
    out_maps = _out_maps(spec, epilogue.matrices)
    for index in cutlass.range(arguments.launches):
        own = _either(index == 0, arguments.first, arguments.second)
        maps = tma.Maps(
            _operand_map(Strided(a, arguments.a), spec.a, own.a_lines),
            [_operand_map(part, spec.b, own.b_lines) for part in b_parts],
            out_maps,
        )
        gemm(spec, maps, scales, epilogue, workspace, schedule, own).launch(
            grid=(own.workers, schedule.block_m, schedule.block_n),
            block=(spec.threads, 1, 1),
            cluster=(1, own.cluster_m, own.cluster_n),
            smem=spec.smem_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )


def signature(spec: GemmSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    program, layout, address = spec.epilogue.program, typed(Layout), Int64(0)
    counts = spec.b.parts, len(spec.epilogue.inputs), len(program.matrices), len(program.reductions)
    groups = [(layout,) * count for count in counts]
    groups.insert(1, (typed(PackedScales),) * len(spec.scale_runs))
    arguments = GemmArguments._make([layout, *groups, *map(typed, (Schedule, int, Launch, Launch))])
    more = (address,) * (sum(counts) - 2 + bool(spec.scale_runs)) + (Float32(0),) * program.scalars
    return spec, arguments, *[address] * 3, more or None, address, address


def _unpack(
    arguments: GemmArguments, b: Int64, out: Int64, more: Sequence[Any] | None
) -> tuple[list[Strided], Scales, EpilogueArguments]:
    rest = iter(more or ())

    def take(layouts: Sequence[Layout], *first: Int64) -> list[Strided]:
        addresses = [*first, *(next(rest) for _ in layouts[len(first) :])]
        return list(map(Strided, addresses, layouts))

    b_parts = take(arguments.b, b)
    scales = Scales(next(rest) if arguments.scales else Int64(0), arguments.scales)
    inputs = take(arguments.inputs)
    matrices, partials = take(arguments.matrices, out), take(arguments.partials)
    return b_parts, scales, EpilogueArguments(inputs, list(rest), matrices, partials)


def _either(is_first: Boolean, first: Launch, second: Launch) -> Launch:
    return Launch(*(select(is_first, *pair) for pair in zip(first, second, strict=True)))


def _operand_map(operand: Strided, tile: OperandTile, lines: int) -> tma.TensorMap:
    row_major = operand.layout if tile.k_major else operand.layout.transposed()
    return tma.tensor_map(operand.address, tile.dtype, row_major, lines, tile.span)


def _out_maps(spec: GemmSpec, matrices: Sequence[Strided]) -> list[tma.TensorMap]:
    unit = TMA_ALIGNMENT // ITEM_BYTES[spec.out_dtype]  # rows that end within one may be padded
    return [
        tma.tensor_map(
            address,
            spec.out_dtype,
            layout._replace(cols=round_up(layout.cols, unit)),
            WARP_ROWS,
            spec.chunk_span,
        )
        for address, layout in matrices
        if spec.tma_store
    ]
