"""The parts of a block, as plain records of tensors and numbers."""

from typing import Any, NamedTuple

from torch import Tensor


class Adapter(NamedTuple):
    """LoRA, which adds `scale * dropout(x) @ down.T @ up.T` to a layer's result."""

    down: Tensor  # (rank, in)
    up: Tensor  # (out, rank)
    scale: float
    dropout: float = 0.0  # the probability; 0 outside training


class Layer(NamedTuple):
    """A linear layer."""

    weight: Any  # (out, in): a tensor with any strides, or a `Packed`
    bias: Tensor | None = None
    adapter: Adapter | None = None


class Norm(NamedTuple):
    """RMSNorm over the last axis: `x * rsqrt(mean(x * x) + eps) * (offset + weight)`."""

    weight: Tensor
    eps: float
    offset: float = 0.0  # Gemma's is 1


class Rotation(NamedTuple):
    """RoPE. The tables have a row for each token, and a column for each element that turns."""

    cos: Tensor  # they broadcast to (*x.shape[:-1], rotary size), and take no gradient
    sin: Tensor
    interleaved: bool = False  # pairs are neighbours, rather than half the rotary size apart


class Heads(NamedTuple):
    """How the projections' columns divide into heads, and what is done to each query and key."""

    size: int
    counts: tuple[int, int, int]  # of queries, keys and values
    norms: tuple[Norm, Norm] | None = None  # of each query and each key, with one eps and offset
    rotation: Rotation | None = None


class Ending(NamedTuple):
    """How a sublayer ends: `residual + scale * norm(layer(x))`."""

    layer: Layer
    norm: Norm | None = None
    scale: float = 1.0
