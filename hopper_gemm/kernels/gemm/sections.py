"""Operands that lie in several matrices: a stack of weights along N, and further terms along K.

Only the producer knows of them. For each stage it picks the tensor maps to load by.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Boolean, Int64, Uint32

from hopper_gemm.device import tma
from hopper_gemm.device.elementwise import either
from hopper_gemm.device.loader import operand_map
from hopper_gemm.device.memory import Strided
from hopper_gemm.plan.gemm.schedule import Launch
from hopper_gemm.plan.gemm.spec import GemmArguments, GemmSpec
from hopper_gemm.plan.integers import round_up


class Source(NamedTuple):
    """Where a stage comes from."""

    maps: Sequence[Int64]  # the addresses of the tensor maps of each part of A, and of B
    col: Uint32  # in that B
    k: Uint32

    def unless(self, condition: Boolean, other: "Source") -> "Source":
        maps = [either(condition, *pair) for pair in zip(other.maps, self.maps, strict=True)]
        col, k = either(condition, other.col, self.col), either(condition, other.k, self.k)
        return Source(maps, col, k)


class Sections(NamedTuple):
    """The further operands' tensor maps, and where each starts. Most kernels have none."""

    maps: Sequence[tma.TensorMap]  # the stack's, and then each term's of A and of B
    first_cols: Sequence[Uint32]  # of each matrix of the stack
    first_ks: Sequence[Uint32]  # of each term. The one before is padded to whole K steps.

    @staticmethod
    def of(
        spec: GemmSpec, launch: Launch, arguments: GemmArguments, further: Sequence[Strided]
    ) -> "Sections":
        """Host: encodes the maps."""
        of_a = range(spec.stacked, len(further), 1 + spec.b.parts)
        maps = [
            operand_map(x, spec.a, launch.a_lines)
            if index in of_a
            else operand_map(x, spec.b, launch.b_lines)
            for index, x in enumerate(further)
        ]
        widths = [x.rows for x in (arguments.b[0], *arguments.further[: spec.stacked])]
        lefts = [arguments.a[0], *(arguments.further[index] for index in of_a)]
        depths = [round_up(x.cols, spec.tile_k) for x in lefts]
        return Sections(maps, *(list(itertools.accumulate(x[:-1])) for x in (widths, depths)))

    def source(
        self, spec: GemmSpec, first: Sequence[tma.TensorMap], col: Uint32, k: Uint32
    ) -> Source:
        """Where the stage at (`col`, `k`) of the whole product lies. `first` is A's and B's."""
        further = map(tma.address_of, self.maps)
        source = Source(list(map(tma.address_of, first)), col, k)
        for start in self.first_cols:
            stacked = Source([source.maps[0], next(further)], col - start, k)
            source = source.unless(col >= start, stacked)
        for start in self.first_ks:
            term = Source(list(itertools.islice(further, 1 + spec.b.parts)), col, k - start)
            source = source.unless(k >= start, term)
        return source
