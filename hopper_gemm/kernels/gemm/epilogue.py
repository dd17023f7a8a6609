"""From a warp's accumulators, through the epilogue's program, to the outputs.

Each warp finishes its own 16 rows of each slab, so warps wait for one another only for an absmax.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import ptx, tma
from hopper_gemm.device.elementwise import larger
from hopper_gemm.device.memory import Strided
from hopper_gemm.device.tile_store import TileStore
from hopper_gemm.kernels.float8 import scaling
from hopper_gemm.kernels.gemm.absmax import BlockAbsmax
from hopper_gemm.kernels.gemm.deferred_store import DeferredStore
from hopper_gemm.kernels.gemm.fragment import Fragment
from hopper_gemm.kernels.gemm.pipeline import corner_of
from hopper_gemm.kernels.gemm.reductions import Reduction
from hopper_gemm.kernels.gemm.tile_values import TileValues
from hopper_gemm.plan.gemm.elastic import Elastic
from hopper_gemm.plan.gemm.groups import COLUMNS, ROWS, clipped
from hopper_gemm.plan.gemm.schedule import Tile
from hopper_gemm.plan.gemm.spec import BY_ITEMS, GemmSpec
from hopper_gemm.plan.hardware import WGMMA_ROWS
from hopper_gemm.plan.layout import Gap, Window
from hopper_gemm.plan.program import DISCARD


class EpilogueArguments(NamedTuple):
    """What the epilogue reads and writes."""

    inputs: Sequence[Strided]
    scalars: Sequence[Float32]
    matrices: Sequence[Strided]  # the result, then any other outputs of its shape
    partials: Sequence[Strided]  # of each reduction
    gaps: Sequence[Gap]  # between the rows of the matrices

    def condition(self) -> Boolean:
        """Whether a conditional program runs: its last input is not zero."""
        [word] = ptx.load_if(0, Int32(1), self.inputs[-1].address, 4)
        return cute.arch.make_warp_uniform(Int32(word)) != 0


@dataclass(frozen=True)
class WarpEpilogue:
    """One consumer warp's part of the epilogue, for all of its tiles."""

    spec: Constexpr[GemmSpec]
    arguments: EpilogueArguments
    maps: Sequence[Int64]  # the addresses of the matrices' tensor maps
    store: TileStore
    first_row: Int32  # this warp's, within a tile
    elastic: Elastic | None
    block_absmax: BlockAbsmax | None
    deferred: DeferredStore | None

    @staticmethod
    def of(
        spec: GemmSpec,
        arguments: EpilogueArguments,
        maps: Sequence[tma.TensorMap],
        store: TileStore,
        first_row: Int32,
        elastic: Elastic | None,
        block_absmax: BlockAbsmax | None,
    ) -> "WarpEpilogue":
        """A warp's epilogue, with its registers for a deferred store."""
        addresses, deferred = list(map(tma.address_of, maps)), None
        if spec.defers_store:
            deferred = DeferredStore.allocate(store, addresses[0], spec.subtiles)
        return WarpEpilogue(
            spec, arguments, addresses, store, first_row, elastic, block_absmax, deferred
        )

    def is_needed(self, tile: Tile) -> Boolean:
        """Whether this warp has rows inside the matrix, or other warps wait for its absmax."""
        if self.block_absmax is not None:
            return Boolean(True)
        first, window = self._fragment(tile, 0), self._window(tile)
        return window.holds(
            cutlass.max(first.top, window.top), cutlass.max(first.left, window.left)
        )

    def prefetch(self, tile: Tile, matrices: bool) -> None:
        """Asks for this warp's part of the inputs that are matrices, or of the others.

        A subtile waits for its loads, and with DRAM's latency those waits outlast a mainloop.
        """
        spec = self.spec
        for form, source in zip(spec.epilogue.inputs, self.arguments.inputs, strict=True):
            if form.is_matrix == matrices and not form.period:
                for slab in range(spec.out_slabs):
                    first = self._fragment(tile, slab * spec.row_subtiles)
                    first.prefetch(form, source, spec.out_cols, "L2" if matrices else "L1")

    def run(self, tile: Tile, work_index: Uint32, acc: cute.Tensor) -> None:
        """Runs the program on a finished tile, and stores its results or defers that."""
        spec, program = self.spec, self.spec.epilogue.program
        self.prefetch(tile, matrices=True)
        fragments = [self._fragment(tile, index) for index in range(spec.subtiles)]
        new_values = functools.partial(
            TileValues, spec, self.arguments.inputs, self.arguments.scalars, fragments, acc
        )
        if spec.is_elastic:
            for slab in range(spec.out_slabs):  # none can use what another's branches have loaded
                self._run_to_edge(new_values(), fragments, slab * spec.row_subtiles)
            return
        evaluated = map(new_values().of_subtile, range(spec.subtiles))
        if program.block is not None:
            results = [nodes[program.matrices[0]] for nodes in evaluated]
            for index, scaled in enumerate(self._scaled(fragments, results, work_index)):
                self._send(index, fragments[index], [scaled])
            return
        targets = zip(program.reductions, self.arguments.partials, strict=True)
        reductions = [
            (node, Reduction(kind, spec.epilogue.keeps_rows(kind), partials))
            for (node, kind), partials in targets
        ]
        for index, (fragment, nodes) in enumerate(zip(fragments, evaluated, strict=True)):
            if program.delivery != DISCARD:
                self._send(index, fragment, [nodes[node] for node in program.matrices])
            ends_rows = (index + 1) % spec.row_subtiles == 0
            for node, reduction in reductions:
                reduction.add(fragment, nodes[node], ends_rows)

    def skip(self) -> None:
        """Takes the place of `run`. No store waits by now, so this only frees its registers."""
        if self.deferred is not None:
            self.deferred.clear()

    def finish(self) -> None:
        """Stores what still waits, and keeps shared memory alive until TMA has read it."""
        if self.deferred is not None:
            self.deferred.flush()
        self.store.drain()

    def _run_to_edge(self, values: TileValues, fragments: list[Fragment], index: int) -> None:
        """Runs a slab's subtiles from `index` on, as far as an elastic tile reaches."""
        nodes, following = values.of_subtile(index), index + 1
        matrices = [nodes[node] for node in self.spec.epilogue.program.matrices]
        self._send(index, fragments[index], matrices)
        if across := following % self.spec.row_subtiles:
            rest = functools.partial(self._run_to_edge, values, fragments, following)
            assert self.elastic is not None
            _run_if(self.elastic.width > across * self.spec.subtile.cols, rest)

    def _fragment(self, tile: Tile, index: int) -> Fragment:
        """This lane's part of the warp's subtile `index`. They run along each slab, in order."""
        spec = self.spec
        slab, across = divmod(index, spec.row_subtiles)
        top, left = corner_of(spec, self.elastic, tile)
        top, left = top + self.first_row + slab * WGMMA_ROWS, left + across * spec.subtile.cols
        window = self._window(tile)
        bounds = self.arguments.matrices[0].layout._replace(rows=window.bottom, cols=window.right)
        return Fragment(tile, top, left, spec.subtile.cols, bounds)

    def _window(self, tile: Tile) -> Window:
        """The part of the result that a tile may store."""
        result = self.arguments.matrices[0].layout
        if tile.span is not None and self.spec.group_axis == ROWS:
            return Window(0, 0, tile.span.end, result.cols)
        if tile.span is not None and self.spec.group_axis == COLUMNS:
            return Window(0, 0, result.rows, tile.span.end)
        if self.elastic is None:
            return Window(0, 0, result.rows, result.cols)
        return self.elastic.window(tile, self.spec.out_rows, result)

    def _scaled(
        self, fragments: list[Fragment], results: list[list[Float32]], work_index: Uint32
    ) -> Iterator[list[Float32]]:
        """Writes each FP8 block's scale, and yields each fragment's values, divided by theirs."""
        block = self.spec.epilogue.program.block
        assert block is not None
        count = block[1] // self.spec.subtile.cols
        for first in range(0, len(fragments), count):
            group = list(zip(fragments, results, strict=True))[first : first + count]
            maxima = self._absmax(group, work_index)
            scales, factors = zip(
                *(scaling.scale_for(x, self.spec.out_dtype) for x in maxima), strict=True
            )
            fragments[first].write_scales(scales, block, self.arguments.partials[0])
            of_upper, of_lower = factors[0], factors[-1]
            for fragment, values in group:
                yield [
                    value * (of_upper if row == 0 else of_lower)
                    for (row, _), value in zip(fragment.places, values, strict=True)
                ]

    def _absmax(
        self, group: list[tuple[Fragment, list[Float32]]], work_index: Uint32
    ) -> list[Float32]:
        """The absmax of each of a lane's two rows over these subtiles; or one, of a tall block."""
        of_subtiles = [fragment.row_absmax(values) for fragment, values in group]
        upper, lower = map(scaling.absmax, zip(*of_subtiles, strict=True))
        if self.block_absmax is not None:
            return [self.block_absmax.reduce(larger(upper, lower, skip_nan=True), work_index)]
        return [scaling.absmax_of_lanes(own, (1, 2)) for own in (upper, lower)]

    def _send(self, index: int, fragment: Fragment, matrices: list[list[Float32]]) -> None:
        """Sends one subtile of each output matrix on its way."""
        if self.deferred is not None:
            self.deferred.put(index, self._box(fragment), *matrices)
            return
        buffers = self.store.stage(index, matrices)
        if self.spec.tma_store:
            self.store.store_by_tma(buffers, self.maps, self._box(fragment))
        else:
            targets, window = self.arguments.matrices, self._window(fragment.tile)
            as_vectors, gaps = self.spec.store != BY_ITEMS, self.arguments.gaps
            self.store.store_by_threads(buffers, targets, fragment.corner, window, as_vectors, gaps)

    def _box(self, fragment: Fragment) -> Sequence[int]:
        """Where the tensor maps have a subtile."""
        if fragment.tile.span is None or self.spec.group_axis != ROWS:
            return fragment.corner
        top, batch = clipped(fragment.top, fragment.tile.span.end)
        return fragment.left, top, *batch


@cute.jit
def _run_if(condition: Boolean, action: Constexpr[Callable[[], None]]) -> None:
    if condition:
        action()
