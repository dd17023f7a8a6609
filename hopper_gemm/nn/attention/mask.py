"""`Mask`: which keys each query sees, in memory that is linear in the length."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopper_gemm.nn.lazy.value import Lazy, computed
from hopper_gemm.ops.attention.request import Inputs, Options
from hopper_gemm.plan.attention.mask import UNBOUNDED
from hopper_gemm.torch_private import version_of


class Pattern(NamedTuple):
    """Without `bounds`, the last query is level with the last key."""

    left: int = UNBOUNDED  # how many keys a query sees on each side of its own
    right: int = UNBOUNDED
    bounds: Tensor | None = None  # as `Inputs` has them
    kept: Tensor | None = None  # bool (batch, 1, 1, keys), where the padding may have gaps
    ends: Tensor | None = None  # of packed sequences, with the batch's rows laid end to end
    longest: int = 0


class Mask(Lazy):
    """Any use but our attention's computes the dense mask that `transformers` would have made."""

    travels = True
    ndim = 4

    def __init__(
        self, pattern: Pattern, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.pattern, self.shape, self.dtype, self.device = pattern, shape, dtype, device

    def applied(self, inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
        left, right, bounds, kept, ends, longest = self._pattern_on(inputs.query.device)
        options = options._replace(left=left, right=right, is_lower_right=True)
        if ends is None:
            return inputs._replace(mask=kept, bounds=bounds), options
        query, key, value = (
            x.transpose(1, 2).flatten(0, 1).transpose(0, 1).unsqueeze(0) for x in inputs[:3]
        )
        return (
            Inputs(query, key, value, inputs.sinks, query_ends=ends, key_ends=ends),
            options._replace(longest_queries=longest, longest_keys=longest),
        )

    def tensor(self) -> Tensor:
        # Dynamo lets no checkpointed layer change an object from outside it.
        is_fresh = self.known is None and torch.compiler.is_compiling()
        return self.compute() if is_fresh else super().tensor()

    def may_be_edited(self) -> bool:
        """Whether the dense mask may have been written to, so that the pattern no longer holds."""
        if self.known is None:
            return False
        if torch.compiler.is_compiling() or self.known.is_inference():  # neither counts writes
            return True
        return bool(version_of(self.known))

    def compute(self) -> Tensor:
        left, right, bounds, kept, ends, _ = self.pattern
        batch, _, queries, keys = self.shape
        rows, columns = (torch.arange(count, device=self.device) for count in (queries, keys))
        edges = (0, keys, keys - queries) if bounds is None else bounds.T[..., None, None, None]
        first, end, diagonal = edges
        level = rows[:, None] + diagonal
        sees = (level - left <= columns) & (columns <= level + right)
        sees = sees & (first <= columns) & (columns < end)
        if kept is not None:
            sees = sees & kept
        if ends is not None:
            places = torch.arange(batch * keys, device=self.device)
            sequence = torch.bucketize(places, ends, right=True).view(batch, 1, 1, keys)
            sees = sees & (sequence == sequence.mT)
        sees = sees.expand(self.shape)
        if self.dtype is torch.bool:
            return sees
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        return torch.where(sees, zero, torch.finfo(self.dtype).min)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Accelerate moves each layer's arguments to its device."""
        if len(args) != 1 or not isinstance(args[0], torch.device | str | int):
            return self.tensor().to(*args, **kwargs)
        if kwargs.keys() - {"non_blocking"} or self.may_be_edited():
            return self.tensor().to(*args, **kwargs)
        device = torch.device(args[0])
        if device == self.device:
            return self
        return Mask(self._pattern_on(device), self.shape, self.dtype, device)

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_") and not name.startswith("_"):  # it writes, so the tensor is kept
            return getattr(Lazy.tensor(self), name)
        return super().__getattr__(name)

    def __setitem__(self, index: Any, value: Any) -> None:
        Lazy.tensor(self)[computed(index, True)] = computed(value, True)

    def __invert__(self) -> Tensor:
        return ~self.tensor()

    def __and__(self, other: Any) -> Any:
        return self.tensor() & other

    def __or__(self, other: Any) -> Any:
        return self.tensor() | other

    def _pattern_on(self, device: torch.device) -> Pattern:
        if device == self.device:
            return self.pattern
        moved: list[Any] = [x.to(device) if isinstance(x, Tensor) else x for x in self.pattern]
        return Pattern(*moved)


def _writing(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(mask: Mask, *operands: Any) -> Any:
        return function(Lazy.tensor(mask), *computed(operands, True))

    return method


for _name in ("iadd", "isub", "imul", "iand", "ior"):
    setattr(Mask, f"__{_name}__", _writing(getattr(operator, _name)))
