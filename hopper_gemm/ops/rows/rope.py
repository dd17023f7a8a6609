"""`rope`."""

from torch import Tensor

from hopper_gemm.ops.block import plain
from hopper_gemm.ops.block.parts import Rotation


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """`x * cos + rotate_half(x) * sin`, on the first `cos.shape[-1]` elements of each head."""
    return plain.rotated(x, Rotation(cos, sin, interleaved))
