"""The addresses of one call of the GEMM, by name.

They cross into compiled code as separate arguments, since TVM FFI takes 0.3 us to convert a tuple
and 0.65 us to convert this record. `flatten` and `unflatten` are the two sides of that crossing,
and nothing else knows the order.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from hopper_gemm.plan.gemm.spec import GemmSpec

Address = TypeVar("Address")  # a stand-in tensor while a call is prepared; an integer in a kernel
_SINGLES = 3  # the fields that are one address


class Addresses(NamedTuple, Generic[Address]):
    """Where a call's tensors lie, as the kernel takes them: after any swap or repacking."""

    a: Sequence[Address]  # of each part
    b: Sequence[Address]
    further: Sequence[Address]  # the stack, and then each further term's A and B
    out: Sequence[Address]  # the result, then the further output matrices
    inputs: Sequence[Address]  # the epilogue's
    reductions: Sequence[Address]  # their partial results
    scales: Address  # the packed block scales, or 0
    workspace: Address  # Stream-K's partial sums, or 0
    counters: Address  # Stream-K's, or 0
    groups: Sequence[Address] = ()  # their table or offsets, then the index of any gathered operand
    factors: Sequence[Address] = ()  # of a packed A

    def flatten(self) -> tuple[Address, ...]:
        """Every address: the lists in the order of the fields, and then the others."""
        a, b, further, out, inputs, reductions, *singles, groups, factors = self
        return *a, *b, *further, *out, *inputs, *reductions, *groups, *factors, *singles

    @staticmethod
    def unflatten(spec: GemmSpec, flat: Sequence[Address]) -> "Addresses[Address]":
        """The inverse of `flatten`, for a call of this kernel."""
        rest = iter(flat)
        lists = (tuple(islice(rest, length)) for length in _lengths(spec))
        a, b, further, out, inputs, reductions, groups, factors = lists
        scales, workspace, counters = rest
        return Addresses(
            a, b, further, out, inputs, reductions, scales, workspace, counters, groups, factors
        )


def address_count(spec: GemmSpec) -> int:
    """How many addresses a call of this kernel flattens to."""
    return sum(_lengths(spec)) + _SINGLES


def _lengths(spec: GemmSpec) -> tuple[int, ...]:
    """The lengths of the fields that are lists."""
    program = spec.epilogue.program
    of_epilogue = program.matrices, spec.epilogue.inputs, program.reductions
    last = bool(spec.grouping) + bool(spec.gathered), len(spec.factor_boxes)
    return spec.a.parts, spec.b.parts, spec.further_operands, *map(len, of_epilogue), *last
