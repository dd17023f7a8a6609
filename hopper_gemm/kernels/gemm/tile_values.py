"""An epilogue's program on a lane's part of a finished tile."""

import functools
import operator
from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Float32

from hopper_gemm.device.elementwise import across_lanes
from hopper_gemm.device.memory import Strided
from hopper_gemm.device.operations import Evaluator
from hopper_gemm.device.wgmma import value_index
from hopper_gemm.kernels.gemm.fragment import Fragment, Words, unpack
from hopper_gemm.plan.gemm.spec import GemmSpec

# A slab; and a row and column in it, counted from those of the lane's first value.
Element = tuple[int, int, int]

_FEW_SUMS = 144  # a thread that holds no more has registers for a second subtile's inputs
_MANY_INPUTS = 3  # past so many, it takes half as few


class TileValues(Evaluator[Element]):
    """Evaluates the epilogue's program on one lane's accumulators.

    A lane holds two rows of each slab, and in each a pair of columns out of every 8. So it holds
    both of two partners, and four neighbouring lanes hold a whole group.
    """

    def __init__(
        self,
        spec: GemmSpec,
        inputs: Sequence[Strided],
        scalars: Sequence[Float32],
        fragments: list[Fragment],
        acc: cute.Tensor,
    ) -> None:
        super().__init__(spec.epilogue.program, scalars)
        self._spec, self._inputs, self._fragments, self._acc = spec, inputs, fragments, acc
        self._loaded: dict[tuple[int, int], Words] = {}
        self._means: dict[tuple[int, ...], Float32] = {}

    def of_subtile(self, index: int) -> dict[int, list[Float32]]:
        """The values of each node that is written out. With room, loads run a subtile ahead."""
        spec, places = self._spec, self._fragments[index].places
        live_sums = spec.sums - index * len(places)
        has_many = sum(form.by_col for form in spec.epilogue.inputs) > _MANY_INPUTS
        last = index + 1 if live_sums <= (_FEW_SUMS // 2 if has_many else _FEW_SUMS) else index
        for subtile in range(index, min(last + 1, spec.subtiles)):
            for which in range(len(self._inputs)):
                self._words(which, subtile)
        slab, across = divmod(index, spec.row_subtiles)
        values: dict[int, list[Float32]] = {node: [] for node, _ in spec.epilogue.program.results}
        for row, col in places:
            for node, own in values.items():
                own.append(self.value(node, (slab, row, across * spec.subtile.cols + col)))
        return values

    def leaf(self, kind: str, argument: int, element: Element) -> Float32:
        spec, (slab, row, col) = self._spec, element
        if kind == "product" and spec.a.parts == 2:  # the gates are the first slab
            return self._acc[value_index(row, col), argument]
        if kind == "product":  # any gates are the left half
            return self._acc[value_index(row, col + argument * spec.out_cols), slab]
        if kind == "leads":
            return Float32(float(col // argument % 2 == 0))
        across, in_subtile = divmod(col, spec.subtile.cols)
        subtile, place = slab * spec.row_subtiles + across, (row, in_subtile)
        if kind == "input":
            return unpack(spec.epilogue.inputs[argument], self._words(argument, subtile), place)
        is_kernels_row = (kind == "row") != spec.epilogue.is_transposed
        return self._fragments[subtile].index(place, axis=0 if is_kernels_row else 1)

    def partner(self, element: Element, distance: int) -> Element:
        slab, row, col = element
        return slab, row, col + (distance if col // distance % 2 == 0 else -distance)

    def group_mean(self, node: int, width: int, element: Element) -> Float32:
        slab, row, col = element
        first = col - col % width
        if (key := (node, width, slab, row, first)) not in self._means:
            own_cols = (x for x in range(first, first + width) if x % 8 < 2)
            own = functools.reduce(
                operator.add, (self.value(node, (slab, row, x)) for x in own_cols)
            )
            self._means[key] = across_lanes(operator.add, own, (1, 2)) * (1 / width)
        return self._means[key]

    def _words(self, which: int, subtile: int) -> Words:
        """A subtile's loads of an input, started once. What is the same along a row is shared."""
        form, across = self._spec.epilogue.inputs[which], subtile % self._spec.row_subtiles
        if not form.by_col:
            subtile, across = subtile - across, 0
        if (which, subtile) not in self._loaded:
            fragment, offset = self._fragments[subtile], across * self._spec.subtile.cols
            self._loaded[which, subtile] = fragment.request(form, self._inputs[which], offset)
        return self._loaded[which, subtile]
