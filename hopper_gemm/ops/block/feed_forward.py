"""An MLP, with the norm before it and the residual after."""

from collections.abc import Sequence

from torch import Tensor

from hopper_gemm.ops.block import plain
from hopper_gemm.ops.block.parts import Ending, Folded, Layer, Norm


def feed_forward(
    x: Tensor,
    norm: Norm | None,
    first: Sequence[Layer],
    activation: str,
    ending: Ending,
    residual: Tensor | None = None,
    folded: Folded | None = None,
    float8: str = "",
) -> Tensor:
    """The ending of `activation(first(norm(x)))`.

    For a gated activation, `first` is the gate and the up projection, or one layer with the rows of
    both. `folded` is what `attention_output` gave for this `x` and `norm`.
    """
    return plain.feed_forward(x, norm, first, activation, ending, residual, float8)
