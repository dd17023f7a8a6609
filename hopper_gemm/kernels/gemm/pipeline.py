"""The GEMM's pipeline: one ring, whose stages each hold a K step of A, of B and of their scales.

The CTAs of a cluster's row multiply the same tile of A, and those of a column the same tile of B.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Uint32

from hopper_gemm.device import cluster, gather, tma
from hopper_gemm.device.im2col import Im2colLoader
from hopper_gemm.device.loader import Loader
from hopper_gemm.device.memory import Batch
from hopper_gemm.device.ring import Ring, State
from hopper_gemm.device.wgmma import Mma
from hopper_gemm.kernels.gemm import scales
from hopper_gemm.kernels.gemm.factors import Factors
from hopper_gemm.kernels.gemm.groups import GroupArguments
from hopper_gemm.kernels.gemm.scales import Scales
from hopper_gemm.kernels.gemm.sections import Sections
from hopper_gemm.plan.config import MAX_STAGES
from hopper_gemm.plan.convolution.im2col import Im2col
from hopper_gemm.plan.gemm.elastic import Elastic, slice_start
from hopper_gemm.plan.gemm.groups import COLUMNS, DEPTH, ROWS, clipped
from hopper_gemm.plan.gemm.schedule import Launch, Tile
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.hardware import SWIZZLE_PERIOD, TMA_ALIGNMENT
from hopper_gemm.plan.packed.decoding import BOX_ALIGNMENT

Corner = tuple[Uint32, Uint32, Batch]  # of a stage in an operand: a row, a K and a matrix


class Maps(NamedTuple):
    """The GEMM's tensor maps."""

    a: Sequence[tma.TensorMap]  # one for each part, and none for a gathered operand
    b: Sequence[tma.TensorMap]
    sections: Sections
    factors: Factors
    matrices: Sequence[tma.TensorMap]  # none where threads store them


def corner_of(spec: GemmSpec, elastic: Elastic | None, tile: Tile) -> tuple[Uint32, Uint32]:
    """The first row and column of the result that a tile multiplies."""
    if elastic is not None:
        return elastic.corner(tile, spec.out_rows)
    top, left = tile.row * spec.out_rows, tile.col * spec.out_cols
    if tile.span is not None and spec.group_axis == ROWS:
        top += tile.span.begin
    if tile.span is not None and spec.group_axis == COLUMNS:
        left += tile.span.begin
    return top, left


def _coordinates(spec: GemmSpec, tile: Tile, top: Uint32, left: Uint32, k: Uint32) -> list[Corner]:
    """Where the tensor maps of A and of B have a stage."""
    in_a = top, k // (8 // spec.decoding.bits) if spec.decoding else k, tile.batch
    if tile.span is None:
        return [in_a, (left, k, tile.batch)]
    if spec.group_axis == COLUMNS:
        col, batch = clipped(left, tile.span.end)
        return [in_a, (col, k, batch)]
    if spec.group_axis == ROWS:
        row, batch = clipped(top, tile.span.end)
        return [(row, k, batch), (left, k, tile.batch)]
    k, batch = clipped(tile.span.begin + k, tile.span.end)
    return [(top, k, batch), (left, k, batch)]


@dataclass(frozen=True)
class Pipeline:
    """The ring, and what lies in its stages."""

    spec: Constexpr[GemmSpec]
    a: Loader
    b: Loader
    ring: Ring
    first_scales: Int32  # the address of the first stage's, if there are any
    first_factors: Int32  # and those of a packed A
    term_buffers: Int32  # where the consumers split B, if they do
    elastic: Elastic | None = None

    @staticmethod
    def allocate(
        smem: cutlass.memory.SmemAllocator,
        spec: GemmSpec,
        launch: Launch,
        elastic: Elastic,
        im2col: Sequence[Im2col],
    ) -> "Pipeline":
        """The stages and their barriers, which are not initialised yet."""
        row, column = cluster.row_and_column(launch.cluster_m, launch.cluster_n, launch.cluster_k)
        if spec.is_elastic:
            first = _reserve(smem, spec.ring_bytes, SWIZZLE_PERIOD)
            start = slice_start(row.index, launch.a_lines, elastic.a_reach)
            a = Loader(spec.a, first, row.peers, launch.a_lines, start)
            end_of_a = a.address(Int32(elastic.stages.value))
            start = slice_start(column.index, launch.b_lines, elastic.b_reach)
            b = Loader(spec.b, end_of_a, column.peers, launch.b_lines, start, elastic.width)
            ring = Ring.allocate(smem, MAX_STAGES, [a.peers, b.peers], in_use=elastic.stages)
            return Pipeline(spec, a, b, ring, Int32(0), Int32(0), Int32(0), elastic)
        a = Loader.allocate(smem, spec.a, spec.stages, row, launch.a_lines)
        b = Loader.allocate(smem, spec.b, spec.stages, column, launch.b_lines)
        if spec.unfolded == "a":
            a = Im2colLoader(**vars(a), im2col=im2col[0])
        if spec.unfolded == "b":
            b = Im2colLoader(**vars(b), im2col=im2col[0])
        term_buffers = _reserve(smem, spec.term_buffer_bytes, SWIZZLE_PERIOD)
        first_factors = _reserve(smem, spec.stages * spec.factor_bytes, BOX_ALIGNMENT)
        # A warpgroup's WGMMAs end together, and each warp has read its scales before them. Scales
        # of single columns are read afterwards, so each warp must then release for itself.
        ring = Ring.allocate(
            smem, spec.stages, [a.peers, b.peers], by_warp=spec.scales_single_columns
        )
        first_scales = _reserve(smem, spec.stages * spec.scale_bytes, TMA_ALIGNMENT)
        return Pipeline(spec, a, b, ring, first_scales, first_factors, term_buffers)

    @property
    def width(self) -> Uint32 | None:
        """That of an elastic tile."""
        return None if self.elastic is None else self.elastic.width

    @cute.jit
    def fill(self, state: State, maps: Maps, packed: Scales, tile: Tile, k_step: Uint32) -> None:
        """Producer: waits for a free stage, and starts this CTA's loads into it."""
        spec = self.spec
        self.ring.wait_empty(state)
        a, b = self.operands(state)
        full = self.ring.full_barrier(state)
        arriving = self.a.stage_bytes() + self.b.stage_bytes()
        arriving += sum(box.bytes for box in spec.factor_boxes)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, arriving + spec.scale_bytes)
            k = k_step * spec.tile_k
            top, left = corner_of(spec, self.elastic, tile)
            source = maps.sections.source(spec, [*maps.a, *maps.b], left, k)
            in_a, in_b = self._by_tap(_coordinates(spec, tile, top, source.col, source.k))
            self.a.load(source.maps[: len(maps.a)], *in_a, a, full)
            self.b.load(source.maps[len(maps.a) :], *in_b, b, full)
            scales.load(spec, packed, tile, k, self.scales(state), Int32(full.toint()))
            maps.factors.load(spec, top, k, tile.batch, self.factors(state), full)

    def _by_tap(self, corners: list[Corner]) -> list[Corner]:
        """The same, but where a convolution sums over taps: its weight has a matrix for each."""
        for weight, images in enumerate((self.b, self.a)):
            if isinstance(images, Im2colLoader) and images.tile.k_major:
                row, k, (group, _) = corners[weight]
                tap = images.im2col.tap(k)
                corners[weight] = row, tap.channel, (tap.in_weight, group)
        return corners

    def prefetch_a(self, maps: Maps, tile: Tile, k_step: Uint32) -> None:
        """One thread: asks L2 for a stage of a packed A."""
        (top, left), k = corner_of(self.spec, None, tile), k_step * self.spec.tile_k
        in_a, _ = _coordinates(self.spec, tile, top, left, k)
        self.a.prefetch(list(map(tma.address_of, maps.a)), *in_a)
        maps.factors.prefetch(top, k, tile.batch)

    def gather(self, state: State, groups: GroupArguments, tile: Tile, k_step: Uint32) -> None:
        """All of the producer: `fill`, for the gathered operand."""
        spec, k, source, span = self.spec, k_step * self.spec.tile_k, groups.gathered, tile.span
        assert source is not None and span is not None
        top, left = corner_of(spec, None, tile)
        loader, row = (self.a, top) if spec.gathered == "a" else (self.b, left)
        first, along = (span.begin + k, row) if spec.group_axis == DEPTH else (row, k)
        if spec.group_axis == DEPTH:  # each step has new lines, and K may be walked either way
            source.prefetch_index(first, span.end)
        self.ring.wait_empty(state)
        source.load(loader.tile, first, span.end, along, loader.address(state.stage))
        gather.arrive_when_landed(self.ring.full_barrier(state))

    def start_mma(
        self,
        acc: cute.Tensor,
        stage: tuple[Int32, Int32],
        first_row: Int32,
        first_col: int,
        accumulate: Boolean | bool,
    ) -> None:
        """Consumer: `Mma.start`, on what `operands` gave."""
        mma = Mma(self.spec.a, self.spec.b)
        self.fence_gathered()
        if self.width is None:
            mma.start(acc, *stage, first_row, first_col, accumulate)
        else:
            mma.start_elastic(acc, *stage, first_row, self.width, accumulate)

    def fence_gathered(self) -> None:
        """Consumer: threads wrote a gathered operand, and WGMMA reads as TMA does."""
        if self.spec.gathered:
            cute.arch.fence_proxy("async.shared", space="cta")

    def operands(self, state: State) -> tuple[Int32, Int32]:
        """The addresses of a stage's A and B."""
        return self.a.address(state.stage), self.b.address(state.stage)

    def scales(self, state: State) -> Int32:
        """The address of a stage's scales."""
        return self.first_scales + state.stage * self.spec.scale_bytes

    def factors(self, state: State) -> Int32:
        """The address of a stage's factors."""
        return self.first_factors + state.stage * self.spec.factor_bytes


def _reserve(smem: cutlass.memory.SmemAllocator, size: int, alignment: int) -> Int32:
    """The address of so many bytes of shared memory, which may be none."""
    return Int32(smem.allocate(size, alignment).toint() if size else 0)
