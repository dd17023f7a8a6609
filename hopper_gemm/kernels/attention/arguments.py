"""How attention's launches take their arguments: sizes, a layout for each tensor, the addresses."""

from collections.abc import Sequence
from typing import Any

from cutlass import Int64

from hopper_gemm.device.arguments import typed
from hopper_gemm.device.memory import Strided
from hopper_gemm.plan.layout import Layout


def bind(kind: Any, layouts: Sequence[Layout], of_call: Sequence[Any]) -> Any:
    """The tensors, as a named tuple of this kind. The stream follows their addresses."""
    return kind(*(Strided(*pair) for pair in zip(of_call[:-1], layouts, strict=True)))


def stand_ins(sizes: Any, tensors: Any) -> tuple[Any, ...]:
    """Of all arguments between the spec and the stream. Sizes are signed, as masks need them."""
    count = len(tensors._fields)
    return typed(sizes, signed=True), (typed(Layout),) * count, *[Int64(0)] * count
