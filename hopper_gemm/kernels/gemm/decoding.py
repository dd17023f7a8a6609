"""The mainloop for a packed A, which the consumers decode into registers, where WGMMA takes it.

A *chunk* is some of one slab's K. While one is multiplied the next is decoded, and the one after
that is read from shared memory.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32
from cutlass.cute.nvgpu import warpgroup

from hopper_gemm.device import ptx, wgmma
from hopper_gemm.device.ring import State
from hopper_gemm.device.subtile_buffer import swizzled
from hopper_gemm.kernels.gemm import factors
from hopper_gemm.kernels.gemm.pipeline import Pipeline
from hopper_gemm.kernels.packed.arithmetic import decode
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.hardware import WARP, WARP_ROWS, WARPGROUP, WGMMA_ROWS
from hopper_gemm.plan.packed.decoding import CHUNK_DEPTH
from hopper_gemm.plan.packed.packing import RUN_BYTES
from hopper_gemm.plan.tiles import Subtile

_LOWER = 8  # a lane's second row is so far below its first


class _Word(NamedTuple):
    """A lane's codes of one run, and their factors."""

    codes: Uint32
    factors: list[Uint32]


@cute.jit
def multiply(
    pipeline: Pipeline, acc: cute.Tensor, first_row: Int32, passed: Uint32, steps: Uint32
) -> None:
    """Adds the product of so many stages, after those `passed`, to `acc`."""
    ring = pipeline.ring
    state, reader = ring.at(passed), ring.reader()
    for _ in cutlass.range(steps, unroll=1):
        ring.wait_full(state)
        pipeline.fence_gathered()
        _add_stage(pipeline, acc, first_row, state)
        reader.release(state.stage, Boolean(True))
        state = ring.after(state)


def _add_stage(pipeline: Pipeline, acc: cute.Tensor, first_row: Int32, state: State) -> None:
    """It leaves no WGMMA in flight, to free the stage at once. Another consumer fills the gap."""
    spec, (a, b) = pipeline.spec, pipeline.operands(state)
    chunks = [(slab, k) for k in range(0, spec.tile_k, CHUNK_DEPTH) for slab in range(spec.slabs)]
    reader = _StageReader(spec, a, pipeline.factors(state), first_row)
    following, in_flight = reader.chunk(*chunks[0]), 2 if spec.ctas_per_sm == 1 else 1
    for index, (slab, k) in enumerate(chunks):
        words = following
        if index + 1 < len(chunks):
            following = reader.chunk(*chunks[index + 1])
        if index > in_flight:  # frees an earlier chunk's registers
            warpgroup.wait_group(in_flight)
        wgmma.add_from_registers(spec.b, acc[None, slab], _decoded(spec, words), b, k)
    wgmma.wait(acc)


def _decoded(spec: GemmSpec, words: list[_Word]) -> list[Uint32]:
    """A chunk's weights in WGMMA's order, which takes a pair from each row in turn."""
    assert spec.decoding is not None
    pairs = [decode(spec.decoding, spec.dtype, *word) for word in words]
    runs = zip(pairs[::2], pairs[1::2], strict=True)
    return [
        pair for upper, lower in runs for both in zip(upper, lower, strict=True) for pair in both
    ]


class _StageReader:
    """Reads one lane's part of a stage, and each group's factors only once."""

    def __init__(self, spec: GemmSpec, codes: Int32, factors: Int32, first_row: Int32) -> None:
        thread = Uint32(cute.arch.thread_idx()[0]) % WARPGROUP
        self._spec, self._codes, self._factors, self._lane = spec, codes, factors, thread % WARP
        self._top = Uint32(first_row) + thread // WARP * WARP_ROWS
        self._read: dict[tuple[int, int, int], list[Uint32]] = {}

    def chunk(self, slab: int, k: int) -> list[_Word]:
        """For each run in turn, the upper row's word and then the lower one's."""
        spec, lane, words = self._spec, self._lane, []
        tile, panel = spec.a, Subtile(spec.a.dtype, spec.a.span)
        run_depth = RUN_BYTES * spec.tile_k // tile.depth
        part, down = (slab, 0) if tile.parts == 2 else (0, slab * WGMMA_ROWS)
        for first in range(k, k + CHUNK_DEPTH, 2 * run_depth):
            across, byte = divmod(first // run_depth * RUN_BYTES, tile.span)
            corner = self._codes + (
                part * tile.part_bytes + across * tile.panel_bytes + down * tile.span
            )
            own = swizzled(
                panel, self._top + lane % WARP_ROWS, byte + lane // WARP_ROWS * RUN_BYTES
            )
            for index, codes in enumerate(ptx.load_matrices(corner + own)):
                run, is_lower = divmod(index, 2)
                group = (first + run * run_depth) // spec.group_depth
                words.append(_Word(codes, self._of_group(part, down + is_lower * _LOWER, group)))
        return words

    def _of_group(self, part: int, down: int, group: int) -> list[Uint32]:
        if (key := (part, down, group)) not in self._read:
            row = self._top + self._lane // 4 + down
            self._read[key] = factors.read(self._spec, self._factors, part, row, group)
        return self._read[key]
