"""`Lazy`: a tensor that has not been computed, in the hope that its next use can be fused."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor


class Lazy:
    """A tensor that is computed on first use.

    A subclass overrides the few operations that it can absorb, and any other computes the tensor.
    So a stock `forward` is right on every branch, also on those that conversion did not see.
    """

    known: Tensor | None = None
    travels = False  # from module to module, so that only an operation computes it

    def compute(self) -> Tensor:
        raise NotImplementedError

    def tensor(self) -> Tensor:
        if self.known is None:
            self.known = self.compute()
        return self.known

    def plus(self, other: Any) -> Any:
        return self.tensor() + computed(other, True)

    def __add__(self, other: Any) -> Any:
        return self.plus(other)

    __radd__ = __add__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # `tensor + lazy` comes here. Under Dynamo, so does `lazy + tensor`.
        if function in (Tensor.add, Tensor.__add__) and len(args) == 2 and not kwargs:
            left, right = args
            return left.plus(right) if isinstance(left, Lazy) else right.plus(left)
        return function(*computed(args, True), **computed(kwargs or {}, True))


def computed(value: Any, is_operand: bool = False) -> Any:
    """`value`, with a tensor for each `Lazy` in it."""
    if isinstance(value, Lazy):
        return value if value.travels and not is_operand else value.tensor()
    if type(value) is dict:
        return {key: computed(each, is_operand) for key, each in value.items()}
    if type(value) is tuple or type(value) is list:
        items = [computed(each, is_operand) for each in value]
        return items if type(value) is list else tuple(items)
    return value


def _computing(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return function(*computed(operands[::-1] if is_reflected else operands, True))

    return method


# Python looks for operators in the class alone, never through `__getattr__`.
for _name in ("sub", "mul", "truediv", "matmul", "pow"):
    setattr(Lazy, f"__{_name}__", _computing(getattr(operator, _name)))
    setattr(Lazy, f"__r{_name}__", _computing(getattr(operator, _name), is_reflected=True))
for _name in ("neg", "abs", "getitem", "setitem", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Lazy, f"__{_name}__", _computing(getattr(operator, _name)))
for _function in (bool, len, iter):
    setattr(Lazy, f"__{_function.__name__}__", _computing(_function))
