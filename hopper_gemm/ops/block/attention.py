"""The two sides of attention."""

from collections.abc import Sequence

from torch import Tensor

from hopper_gemm.ops.block import plain
from hopper_gemm.ops.block.parts import Ending, Folded, Heads, Layer, Norm


def attention_input(
    x: Tensor, norm: Norm | None, layers: Sequence[Layer], heads: Heads, float8: str = ""
) -> tuple[Tensor, ...]:
    """The queries, keys and values, each as (..., heads * size); and `x` again, for the residual.

    `layers` are Q's, K's and V's, or one that has all their rows. The `x` that is returned has its
    gradient added in an epilogue.
    """
    return plain.attention_input(x, norm, layers, heads, float8)


def attention_output(
    attended: Tensor,
    ending: Ending,
    residual: Tensor | None,
    next_norm: Norm | None = None,
    float8: str = "",
) -> tuple[Tensor, Folded | None]:
    """The ending of `attended`; and, where that can be folded, `next_norm` for `feed_forward`."""
    return plain.ended(attended, ending, residual, float8), None
