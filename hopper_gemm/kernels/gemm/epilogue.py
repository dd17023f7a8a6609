"""From a warp's accumulators, through the epilogue and shared memory, to the outputs.

Each warp buffers and stores its own 16 rows, so warps wait for one another only for an absmax.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import elementwise, float8, ptx, tma
from hopper_gemm.device.memory import Strided
from hopper_gemm.device.tile_store import store_by_thread, store_by_tma, write
from hopper_gemm.kernels.gemm.absmax import Exchange
from hopper_gemm.kernels.gemm.deferred_store import Backlog
from hopper_gemm.kernels.gemm.fragment import Chunk, Words, unpack
from hopper_gemm.kernels.gemm.reductions import Totals
from hopper_gemm.plan.gemm.schedule import Tile
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.hardware import WGMMA_ROWS
from hopper_gemm.plan.program import DISCARD

_FEW_SUMS = 144  # a thread that holds no more has registers for a second chunk's inputs


class EpilogueArguments(NamedTuple):
    inputs: Sequence[Strided]
    scalars: Sequence[Float32]
    matrices: Sequence[Strided]  # the result, then any other outputs of its shape
    partials: Sequence[Strided]  # of each reduction

    def condition(self) -> Boolean:
        """Of a conditional program."""
        [word] = ptx.load_if(0, Int32(1), self.inputs[-1].address, 4)
        return cute.arch.make_warp_uniform(Int32(word)) != 0


@dataclass(frozen=True)
class Output:
    """One warp's way out."""

    spec: Constexpr[GemmSpec]
    arguments: EpilogueArguments
    maps: Sequence[Int64]  # the addresses of the matrices' tensor maps
    buffers: Int32  # this warp's, in shared memory
    first_row: Int32  # this warp's, within a tile
    exchange: Exchange | None
    backlog: Backlog | None

    @staticmethod
    def open(
        spec: GemmSpec,
        arguments: EpilogueArguments,
        maps: tma.Maps,
        buffers: Int32,
        first_row: Int32,
        exchange: Exchange | None,
    ) -> "Output":
        addresses = list(map(tma.address_of, maps.matrices))
        backlog = Backlog.allocate(spec, addresses[0], buffers) if spec.defers_store else None
        return Output(spec, arguments, addresses, buffers, first_row, exchange, backlog)

    def is_needed(self, tile: Tile) -> Boolean:
        """False for rows outside the matrix, unless other warps wait for their absmax."""
        if self.exchange:
            return Boolean(True)
        first, bounds = self._chunk(tile, 0), self.arguments.matrices[0].layout
        return (first.top < bounds.rows) & (first.left < bounds.cols)

    def prefetch(self, tile: Tile, matrices: bool) -> None:
        """Asks for this warp's part of the inputs that are matrices, or of the others.

        A chunk waits for its loads, and with DRAM's latency those waits outlast a mainloop.
        """
        spec = self.spec
        for form, source in zip(spec.epilogue.inputs, self.arguments.inputs, strict=True):
            if (form.by_row and form.by_col) == matrices:
                for slab in range(spec.slabs):
                    first = self._chunk(tile, slab * spec.row_chunks)
                    first.prefetch(form, source, spec.out_cols, "L2" if matrices else "L1")

    def store(self, tile: Tile, item: Uint32, acc: cute.Tensor) -> None:
        """Runs the epilogue, and sends its results on their way, or else into the backlog."""
        spec, program = self.spec, self.spec.epilogue.program
        self.prefetch(tile, matrices=True)
        chunks = [self._chunk(tile, index) for index in range(spec.chunks)]
        evaluated = self._evaluate_each(chunks, acc)
        if program.block:
            results = [values[program.matrices[0]] for values in evaluated]
            for index, values in enumerate(self._scaled(chunks, results, item)):
                self._send(index, chunks[index], [values])
            return
        targets = zip(program.reductions, self.arguments.partials, strict=True)
        reductions = [
            (node, Totals(kind, spec.epilogue.keeps_rows(kind), partials))
            for (node, kind), partials in targets
        ]
        for index, (chunk, nodes) in enumerate(zip(chunks, evaluated, strict=True)):
            if program.delivery != DISCARD:
                self._send(index, chunk, [nodes[node] for node in program.matrices])
            ends_rows = (index + 1) % spec.row_chunks == 0
            for node, totals in reductions:
                totals.add(chunk, nodes[node], ends_rows)

    def skip(self) -> None:
        """In place of `store`. The backlog is empty already, and this only frees its registers."""
        if self.backlog:
            self.backlog.clear()

    def finish(self) -> None:
        """Stores what still waits, and keeps shared memory alive until TMA has read it."""
        if self.backlog:
            self.backlog.flush()
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    def _chunk(self, tile: Tile, index: int) -> Chunk:
        spec = self.spec
        slab, across = divmod(index, spec.row_chunks)
        top = tile.row * spec.tile_m + self.first_row + slab * WGMMA_ROWS
        left = tile.col * spec.out_cols + across * spec.chunk_cols
        return Chunk(tile, top, left, spec.chunk_cols, self.arguments.matrices[0].layout)

    def _evaluate_each(
        self, chunks: list[Chunk], acc: cute.Tensor
    ) -> Iterator[list[list[Float32]]]:
        spec = self.spec
        requested: list[list[Words]] = []
        for index, chunk in enumerate(chunks):
            # Loads run a chunk ahead where they can.
            has_room = (spec.slabs * spec.tile_n // 2) - index * len(chunk.places) <= _FEW_SUMS
            for ahead in range(len(requested), min(index + 1 + has_room, len(chunks))):
                # What is the same all along a row is loaded once.
                starts_rows = ahead % spec.row_chunks == 0
                pairs = enumerate(zip(spec.epilogue.inputs, self.arguments.inputs, strict=True))
                requested.append(
                    [
                        chunks[ahead].request(form, source)
                        if form.by_col or starts_rows
                        else requested[-1][which]
                        for which, (form, source) in pairs
                    ]
                )
            yield self._evaluate(acc, index, chunk, requested[index])

    def _scaled(
        self, chunks: list[Chunk], results: list[list[Float32]], item: Uint32
    ) -> Iterator[list[Float32]]:
        """Writes each block's scale, and yields each chunk's values, divided by theirs."""
        block = self.spec.epilogue.program.block
        assert block
        count = block[1] // self.spec.chunk_cols
        for first in range(0, len(chunks), count):
            group = list(zip(chunks, results, strict=True))[first:][:count]
            maxima = [
                float8.absmax(x) for x in zip(*(c.row_absmax(v) for c, v in group), strict=True)
            ]
            if self.exchange:
                maxima = [self.exchange.agree(float8.larger(*maxima), item)]
            else:
                maxima = [float8.largest_of_lanes(largest, (1, 2)) for largest in maxima]
            scales, factors = zip(
                *(float8.scale_for(x, self.spec.out_dtype) for x in maxima), strict=True
            )
            chunks[first].write_scales(scales, block, self.arguments.partials[0])
            for chunk, values in group:
                yield [
                    value * factors[-1 if row else 0]
                    for (row, _), value in zip(chunk.places, values, strict=True)
                ]

    def _evaluate(
        self, acc: cute.Tensor, index: int, chunk: Chunk, words: list[Words]
    ) -> list[list[Float32]]:
        """The values of each of the program's nodes."""
        spec, forms = self.spec, self.spec.epilogue.inputs
        slab, across = divmod(index, spec.row_chunks)
        elements = []
        for value, place in enumerate(chunk.places, start=across * len(chunk.places)):
            leaves = {
                # A gated tile has its gates in its left half, so a lane holds both of each pair.
                "product": [
                    acc[value + part * spec.out_cols // 2, slab] for part in range(spec.b.parts)
                ],
                "input": [unpack(*pair, place) for pair in zip(forms, words, strict=True)],
                "scalar": self.arguments.scalars,
            }
            if spec.epilogue.program.reads_columns:
                leaves["column"] = [chunk.index(place, 0 if spec.epilogue.is_transposed else 1)]
            elements.append(elementwise.evaluate(spec.epilogue.program.nodes, leaves))
        return [list(values) for values in zip(*elements, strict=True)]

    def _send(self, index: int, chunk: Chunk, matrices: list[list[Float32]]) -> None:
        spec = self.spec
        if self.backlog:
            self.backlog.put(index, chunk, *matrices)
            return
        if index == 0 or index >= spec.chunk_buffers:
            cute.arch.cp_async_bulk_wait_group(spec.chunk_buffers - 1 if index else 0, read=True)
            cute.arch.sync_warp()
        first = index % spec.chunk_buffers * len(matrices)
        buffers = [self.buffers + (first + n) * spec.chunk_bytes for n in range(len(matrices))]
        for values, buffer in zip(matrices, buffers, strict=True):
            write(spec, values, buffer)
        if spec.tma_store:
            store_by_tma(spec, self.maps, chunk.corner, buffers)
        else:
            cute.arch.sync_warp()
            for matrix, buffer in zip(self.arguments.matrices, buffers, strict=True):
                store_by_thread(spec, buffer, matrix, chunk.tile, chunk.top, chunk.left)
