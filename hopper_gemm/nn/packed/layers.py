"""`PackedLinear`, and what it shares with the packed `Conv1D`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from hopper_gemm.gemm.checks import DTYPE_NAMES
from hopper_gemm.gemm.packed import Packed
from hopper_gemm.nn.layers import LAYERS
from hopper_gemm.nn.obstacles import enter_layer, is_patched, is_served, packed_obstacle
from hopper_gemm.nn.packed.holder import Holder
from hopper_gemm.nn.roles.converted import Unscriptable
from hopper_gemm.ops.packed.linear import packed_linear
from hopper_gemm.ops.packed.product import dequantized
from hopper_gemm.ops.packed.weight import PackedWeight

_CURE = "Call hopper_gemm.nn.revert(model) first, which dequantises the weights."


@torch.compiler.allow_in_graph  # so that Dynamo need not look inside a `Packed`
def _linear(x: Tensor, weights: list[Packed], bias: Tensor | None) -> Any:
    return packed_linear(x, weights, bias)


def dense_of(weight: Packed) -> Tensor:
    """The weight's values in its dtype, which may be any, and on any device."""
    if is_served(weight.codes) and weight.dtype in DTYPE_NAMES:
        return dequantized(weight, weight.dtype)
    return plain_dense_of(weight)


def plain_dense_of(weight: Packed) -> Tensor:
    """The same by PyTorch alone, which every transform and tracer can follow."""
    stored = weight.reference().to(weight.dtype)
    return stored if weight.order is None else stored.index_select(-1, weight.order.argsort())


class PackedLayer(Unscriptable, Holder):
    """A linear layer whose weight is packed. It takes the place of `_replaces`."""

    _is_packed = True
    _float8 = ""
    _dense_names = ("weight",)
    _replaces: Any
    bias: Any

    @property
    def weight(self) -> Any:
        return LayerWeight(self._held(), LAYERS[type(self)].is_transposed)

    def _multiply(self, x: Tensor) -> Any:
        weight, bias = self._held(), self.bias
        if is_patched(self._replaces):
            return self._replaces.forward(self, x)
        if packed_obstacle(x, weight, bias):
            return functional.linear(x, plain_dense_of(weight), bias)
        return _linear(x, [weight], bias)

    def _packing_repr(self) -> str:
        format, group_size, _ = self._packings[""]
        return f"weights={format}, group_size={group_size}"


class PackedLinear(PackedLayer, nn.Linear):  # type: ignore[override]
    """A `torch.nn.Linear` that `convert` has packed. PEFT goes by that base class."""

    _replaces = nn.Linear

    def forward(self, input: Tensor) -> Any:
        return self._multiply(input)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._packing_repr()}"


enter_layer(PackedLinear)


class LayerWeight(PackedWeight):
    """A packed layer's `weight`, for other code that takes it for a tensor.

    To read it dequantises it. To change it is an error, since that would change only the copy.
    """

    __slots__ = ("_is_transposed",)
    requires_grad = False

    def __init__(self, packed: Packed, is_transposed: bool) -> None:
        self._packed, self._is_transposed = packed, is_transposed

    def __reduce__(self) -> Any:
        return PackedWeight(self._packed).__reduce_ex__(1)

    @property
    def shape(self) -> torch.Size:
        """That of the dense weight. A `Conv1D`'s is (in, out)."""
        return self._packed.shape[::-1] if self._is_transposed else self._packed.shape

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        dense = dense_of(self._packed) if dtype is None else super().dequantize(dtype)
        return dense.T if self._is_transposed else dense

    def new_empty(self, *size: Any, dtype: torch.dtype | None = None) -> Tensor:
        return self._packed.codes.new_empty(*size, dtype=dtype or self.dtype)

    @property
    def data(self) -> NoReturn:
        raise RuntimeError(
            f"a packed weight cannot be changed in place, as merging an adapter would. {_CURE}"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"this weight is packed, and so has no {name}. {_CURE}")

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.dequantize() @ other

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        is_in_place = name.endswith("_") and not name.endswith("__")
        changed = [kwargs.get("out"), *[*args, *kwargs.values()][:is_in_place]]
        if any(isinstance(x, cls) for x in changed):
            raise RuntimeError(f"a packed weight cannot be changed by {name}. {_CURE}")
        return function(*_densified(args), **{key: _densified(x) for key, x in kwargs.items()})


def _densified(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_densified, value))
    return value.dequantize() if isinstance(value, LayerWeight) else value
