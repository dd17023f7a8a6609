"""`Request`: the one description of a product that every op hands to the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from hopper_gemm.epilogues.base import Chain, Epilogue, flatten
from hopper_gemm.epilogues.recipe import Recipe, recipe_of
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.packed.packing import Packing
from hopper_gemm.plan.program import STORE

Tensor = torch.Tensor

NO_EPILOGUE = recipe_of("")


@dataclass(slots=True)
class Operand:
    """One side of a product."""

    data: Tensor
    scales: Tensor | None = None  # of packed data; or of FP8, whose shape says what shares one
    partner: "Operand | None" = None  # the up weight, where a gated `b` is a pair
    index: Tensor | None = None  # int32: it is `data`'s lines in this order, along the groups' axis
    zeros: Tensor | None = None  # the zero points of packed data

    def parts(self) -> list["Operand"]:
        """Itself, and then any partner."""
        return [self] if self.partner is None else [self, self.partner]


class Sections(NamedTuple):
    """The further matrices of a product of matrices, which the kernel reads where they lie.

    The product is `a @ cat([b, *stack], 1)`, plus that of each of `terms`.
    """

    stack: Sequence[Tensor] = ()
    terms: Sequence[tuple[Tensor, Tensor]] = ()


class Options(NamedTuple):
    """All that a request's plan depends on, apart from its tensors and the process's settings."""

    recipe: Recipe = NO_EPILOGUE
    out_dtype: torch.dtype | None = None
    config: Config | None = None
    float8: str = ""  # a training recipe, by which both operands are quantised first
    fast_accum: bool = False
    transposes_b: bool = False  # `b` is N x K, as a layer's weight is: `.T` costs a microsecond
    delivery: str = STORE
    keeps_partials: bool = False  # a reduction comes back as its partial results, along axis 0
    check: Callable[["Request"], Any] | None = None  # the op's own, in its arguments' names
    trusts_offsets: bool = False  # they are sound and contiguous, and no row past them is read
    packing: Packing | None = None  # `b` holds codes, scales and zero points: see `unpacking.py`


DEFAULT_OPTIONS = Options()


@dataclass(slots=True)
class Request:
    """`out, *outs = epilogue(a @ b, inputs, scalars)`. Outputs that are not given are allocated."""

    a: Operand
    b: Operand
    options: Options = DEFAULT_OPTIONS
    out: Tensor | None = None
    inputs: Sequence[Tensor] = ()  # the epilogue's
    scalars: Sequence[float] = ()
    outs: Sequence[Tensor] = ()  # an op's own buffers for the further outputs. Nothing checks them.
    sections: Sections | None = None  # with no scales, and with `b` as K x N
    # Where each group ends: along the rows of `a` if `b` has a matrix for each, and else along K.
    offs: Tensor | None = None

    @staticmethod
    def with_epilogue(
        a: Operand,
        b: Operand,
        epilogue: Epilogue | Chain,
        out: Tensor | None = None,
        **options: Any,
    ) -> "Request":
        """A request whose recipe, inputs and scalars are those of an epilogue."""
        key, inputs, scalars = flatten(epilogue)
        return Request(a, b, Options(recipe_of(key), **options), out, inputs, scalars)

    def tensors(self) -> tuple[Tensor | None, ...]:
        """Every tensor, or None in the place of one that it lacks. The order is `map`'s."""
        a, b, up = self.a, self.b, self.b.partner
        is_simple = up is None and b.scales is None and self.sections is None
        if is_simple and self.out is None and self.offs is None and not self.outs:
            return a.data, b.data, *self.inputs  # the commonest kind spares the memo seven Nones
        further: tuple[Tensor | None, ...]
        further = (None, None, None) if up is None else (up.data, up.scales, up.zeros)
        if self.sections is not None:
            stack, terms = self.sections
            further += (*stack, None, *(x for term in terms for x in term), None)
        outputs = self.out, *self.inputs, *self.outs
        groups = () if self.offs is None else (None, a.index, b.index, self.offs)
        return a.data, a.scales, b.data, b.scales, b.zeros, *further, *outputs, *groups

    def map(self, function: Callable[[Tensor], Tensor]) -> "Request":
        """The same request, with `function(tensor)` for each tensor in turn."""
        a, b = _mapped(self.a, function), _mapped(self.b, function)
        sections = self.sections and Sections(
            [function(x) for x in self.sections.stack],
            [(function(left), function(right)) for left, right in self.sections.terms],
        )
        out = None if self.out is None else function(self.out)
        inputs, outs = [function(x) for x in self.inputs], [function(x) for x in self.outs]
        a.index, b.index, offs = (
            None if x is None else function(x) for x in (self.a.index, self.b.index, self.offs)
        )
        return Request(a, b, self.options, out, inputs, self.scalars, outs, sections, offs)

    def joined(self) -> "Request":
        """The same request without sections, on copies of its matrices that are put together."""
        if self.sections is None:
            return self
        stack, terms = self.sections
        a, parts = self.a.data, [part.data for part in self.b.parts()]
        if stack:  # as a layer's weights lie
            parts = [torch.cat([x.T for x in (*parts, *stack)]).T]
        for left, right in terms:
            a = torch.cat([a, left], 1)
            pairs = zip(parts, right.tensor_split(len(parts), 1), strict=True)
            parts = [torch.cat(pair) for pair in pairs]
        b = Operand(parts[0], partner=Operand(parts[1]) if parts[1:] else None)
        return replace(self, a=Operand(a), b=b, sections=None)

    def with_options(self, **changes: Any) -> "Request":
        """The same request under other options, and without the op's check, which it has passed."""
        return replace(self, options=self.options._replace(check=None, **changes))

    def without_check(self) -> "Request":
        return self.with_options()

    def upright(self) -> "Request":
        """The same request, with `b` as K x N."""
        if not self.options.transposes_b:
            return self
        return replace(self.with_options(transposes_b=False), b=_mapped(self.b, torch.t))

    def is_empty(self) -> bool:
        """Whether it has nothing to multiply."""
        tensors = self.a.data, self.b.data, self.a.index, self.b.index, self.offs
        return any(x is not None and x.numel() == 0 for x in tensors)


def _mapped(operand: Operand, function: Callable[[Tensor], Tensor]) -> Operand:
    data = function(operand.data)
    scales = None if operand.scales is None else function(operand.scales)
    zeros = None if operand.zeros is None else function(operand.zeros)
    partner = None if operand.partner is None else _mapped(operand.partner, function)
    return Operand(data, scales, partner, zeros=zeros)
