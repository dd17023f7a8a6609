"""The lazy values that a block's parts hand to each other, and the fused calls that they become.

In `x + mlp(norm(x))`, the norm gives a `Normed`, the MLP a `Branch`, and the sum runs the kernels.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hopper_gemm.nn.layers import DROPOUTS, base_layer, dropout_rate, layer_of, width_of
from hopper_gemm.nn.lazy.value import Lazy, computed
from hopper_gemm.nn.obstacles import call_obstacle, is_ordinary, layers_obstacle
from hopper_gemm.ops.block.attention import attention_output
from hopper_gemm.ops.block.feed_forward import feed_forward
from hopper_gemm.ops.block.parts import Ending, Layer, Norm
from hopper_gemm.torch_private import SUBMODULES, is_any_autocast_enabled


class Normed(Lazy):
    """`module(x)`, for an RMSNorm whose result may take the dtype of `x`."""

    def __init__(self, x: Tensor, module: Any, rms: Norm) -> None:
        self.x, self.module, self.rms = x, module, rms

    @property
    def shape(self) -> torch.Size:
        return self.x.shape

    def size(self, dim: int | None = None) -> Any:
        return self.x.shape if dim is None else self.x.shape[dim]

    def compute(self) -> Any:
        return self.module(self.x)


def input_and_norm(value: Any) -> tuple[Any, Norm | None]:
    """A sublayer's input, and the norm that is still to be applied to it."""
    if isinstance(value, Normed) and value.known is None:
        return value.x, value.rms
    return computed(value), None


class Expansion(NamedTuple):
    """The first half of an MLP: the arguments of `feed_forward` that make its hidden values."""

    norm: Norm | None
    layers: list[Layer]
    activation: str


class Hidden(Lazy):
    """`module(x)`, for a module that is only the first half of an MLP, as in BERT."""

    def __init__(self, x: Tensor, module: Any, expansion: Expansion, float8: str) -> None:
        self.x, self.module, self.expansion, self.float8 = x, module, expansion, float8

    def compute(self) -> Any:
        return self.module(self.x)


class ResidualStream:
    """The residual stream within one call of a block: what a sublayer leaves for a later op."""

    passed: tuple[Tensor, Tensor] | None = None  # `attention_input`'s `x`, in and out


class Branch(Lazy):
    """`scale * norm(layer(x))`, or an MLP that ends so, waiting for its residual."""

    def __init__(
        self,
        stream: ResidualStream,
        x: Tensor,
        layer: Layer,
        float8: str,
        expansion: Expansion | None = None,
        norm: tuple[Any, Norm] | None = None,  # the module, and what it computes
        scale: float = 1.0,
    ) -> None:
        self.stream, self.x, self.layer, self.float8 = stream, x, layer, float8
        self.expansion, self.post_norm, self.scale = expansion, norm, scale

    def normed(self, module: Any) -> "Branch | None":
        if self.known is not None or self.post_norm is not None or self.scale != 1:
            return None
        norm = module._for_gemm(self.x, width_of(self.layer))
        source = self.stream, self.x, self.layer, self.float8, self.expansion
        return None if norm is None else Branch(*source, (module, norm))

    def __mul__(self, other: Any) -> Any:
        if self.known is not None or type(other) not in (int, float):
            return self.tensor() * computed(other)
        source = self.stream, self.x, self.layer, self.float8, self.expansion
        return Branch(*source, self.post_norm, self.scale * other)

    __rmul__ = __mul__

    def plus(self, other: Any) -> Any:
        if self.known is None and isinstance(other, Branch):
            return Sum(self, other)
        other = computed(other)
        if self.known is None and self._takes(other):
            return self._run(other, self.post_norm[1] if self.post_norm else None, self.scale)
        return self.tensor() + other

    def compute(self) -> Any:
        if self.post_norm is None:
            return self._run(None, None, self.scale)
        result = self.post_norm[0](self._run(None, None, 1.0))  # the module knows its dtype
        return result if self.scale == 1 else result * self.scale

    def _takes(self, residual: Any) -> bool:
        """Whether the sum has the shape and the dtype of `residual`, as an epilogue's would."""
        if not is_ordinary(residual):
            return False
        if residual.shape != (*self.x.shape[:-1], width_of(self.layer)):
            return False
        dtype = self.x.dtype
        if is_any_autocast_enabled():
            if residual.dtype == torch.float32:
                return True
            if not self.x.is_meta and torch.is_autocast_enabled(self.x.device.type):
                dtype = torch.get_autocast_dtype(self.x.device.type)
        if self.post_norm is not None:
            dtype = self.post_norm[0]._result_dtype(dtype)
        return residual.dtype is dtype

    def _run(self, residual: Tensor | None, norm: Norm | None, scale: float) -> Any:
        stream, ending = self.stream, Ending(self.layer, norm, scale)
        if stream.passed is not None and residual is stream.passed[0]:
            residual = stream.passed[1]
        if self.expansion is None:
            return attention_output(self.x, ending, residual, self.float8)
        return feed_forward(self.x, *self.expansion, ending, residual, self.float8)


class Sum(Lazy):
    """Two branches that run side by side, as in GPT-NeoX, waiting for their residual."""

    def __init__(self, first: Branch, second: Branch) -> None:
        self.first, self.second = first, second

    def plus(self, other: Any) -> Any:
        if self.known is not None:
            return self.known + computed(other)
        return self.first.plus(self.second.plus(computed(other)))

    def compute(self) -> Any:
        return self.first.plus(self.second.tensor())


def branch_of(owner: nn.Module, name: str, stream: ResidualStream, value: Any) -> Branch | None:
    """The result of `owner`'s layer of this name, unless that layer must be called."""
    is_hidden = isinstance(value, Hidden) and value.known is None
    x = value.x if is_hidden else computed(value)
    if not is_ordinary(x) or layers_obstacle(owner, (name,), x):
        return None
    module = getattr(owner, SUBMODULES)[name]
    layer, float8 = layer_of(module), base_layer(module)._float8
    if not is_hidden:
        return Branch(stream, x, layer, float8)
    return Branch(stream, x, layer, float8, value.expansion) if value.float8 == float8 else None


def dropped(dropout: Any, branch: Branch) -> Any:
    """`dropout(branch)`, which is still lazy if the dropout does nothing."""
    if type(dropout) in DROPOUTS and not (dropout_rate(dropout) or call_obstacle(dropout, None)):
        return branch
    return dropout(branch.tensor())
