"""Autograd for a sublayer: a record of tensors that knows its forward and its backward pass.

A sublayer is two nodes of the graph. The first owns the inputs, runs all but the last kernel, and
saves; so a checkpoint, which stops recomputing at the last save, is spared that kernel. The second
owns the outputs, and hands their gradients to the first. That has a single output, as pipeline
schedules that split the backward pass need.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from hopper_gemm.ops.pytorch.checkpointing import has_saved_tensor_hooks
from hopper_gemm.ops.pytorch.dispatch import (
    gradients_of,
    needs_grad,
    needs_pytorchs_backward,
    wanted,
)
from hopper_gemm.ops.pytorch.pipelining import kept_alive
from hopper_gemm.torch_private import backward_keeps_graph, backward_pass_id, release_saved_tensors

Result = TypeVar("Result")
Kept = dict[str, Tensor]  # what a forward pass keeps for backward, beyond its inputs
Grads = Sequence[Any]  # of the outputs; None for those that were not used

_UNFINISHED = -2  # no backward pass's id


class Backward:
    """One backward pass through a sublayer, which collects the gradients of its tensors."""

    def __init__(
        self, tensors: Sequence[Tensor], needed: Sequence[bool], kept: Kept, owns_kept: bool
    ) -> None:
        self.kept = kept  # to pop one frees it
        self.owns_kept = owns_kept  # nobody will read them again, so they may be overwritten
        self.memo: dict[str, Any] | None = None
        self.gradients: list[Tensor | None] = [None] * len(tensors)
        self._tensors, self._needed = tensors, needed

    def wants(self, *parts: Any) -> bool:
        """Whether this pass is to find the gradient of any tensor in these."""
        return any(self._needed[self._index(x)] for x in tensors_in(parts))

    def add(self, tensor: Tensor, gradient: Tensor) -> None:
        index = self._index(tensor)
        earlier = self.gradients[index]
        self.gradients[index] = gradient if earlier is None else earlier + gradient

    def once(self, name: str, compute: Callable[[], Result]) -> Result:
        """`compute()`, unless an earlier half of a split pass has left its result."""
        if self.memo is None:
            return compute()
        if name not in self.memo:
            self.memo[name] = compute()
        result: Result = self.memo[name]
        return result

    def _index(self, tensor: Tensor) -> int:
        return next(index for index, own in enumerate(self._tensors) if own is tensor)


class Sublayer(Protocol):
    """An MLP or one side of attention: a named tuple, with its tensors in tuples at any depth."""

    def begin(self, kept: Kept | None) -> Any:
        """Runs all that backward needs, into `kept` unless that is None. `finish` gets the rest."""

    def finish(self, begun: Any, residual: Tensor | None) -> Sequence[Tensor]:
        """The outputs. The residual is added to the first."""

    def backward(self, grads: Grads, backward: Backward) -> None:
        """Adds the gradients that are wanted, from those of the outputs."""

    def plain(self) -> Sequence[Tensor]:
        """The outputs, without the residual, by ops that autograd can see."""


def run(sublayer: Sublayer, residual: Tensor | None) -> Sequence[Tensor]:
    """A sublayer's outputs."""
    if not torch.is_grad_enabled() or not needs_grad(residual, *tensors_in(sublayer)):
        return sublayer.finish(sublayer.begin(None), residual)
    if torch.compiler.is_exporting():  # an exported graph keeps no `Function`'s backward pass
        first, *others = sublayer.plain()
        return first if residual is None else residual + first, *others
    begun: list[Any] = []
    parcels: dict[int, _Parcel] = {}
    link = kept_alive(_Begin.apply(sublayer, begun, parcels, *tensors_in(sublayer)))
    outputs: Sequence[Tensor] = _Finish.apply(
        link, residual, lambda: sublayer.finish(begun.pop(), residual), parcels
    )
    return outputs


def tensors_in(part: Any) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, (tuple, list)):
        for each in part:
            yield from tensors_in(each)


def _mapped(part: Any, kind: type, replace: Callable[[], Any]) -> Any:
    """The same tuples and lists, with a replacement for each instance of `kind`, in order."""
    if not isinstance(part, (tuple, list)):
        return replace() if isinstance(part, kind) else part
    parts = [_mapped(each, kind, replace) for each in part]
    return type(part)(parts) if type(part) in (tuple, list) else type(part)(*parts)


class _Gap:
    """Stands for a tensor, which only `save_for_backward` may hold."""


def filled(outline: Any, tensors: Sequence[Tensor], kind: type = _Gap) -> Any:
    """The outline, with the next of `tensors` in the place of each instance of `kind`."""
    rest = iter(tensors)
    return _mapped(outline, kind, lambda: next(rest))


class _Parcel(NamedTuple):
    """What the second node hands to the first, in one backward pass."""

    grads: Grads
    memo: dict[str, Any]


class _Begin(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        sublayer: Sublayer,
        begun: list[Any],
        parcels: dict[int, _Parcel],
        *tensors: Tensor,
    ) -> Tensor:
        kept: Kept = {}
        begun.append(sublayer.begin(kept))
        ctx.outline, ctx.names, ctx.parcels = _mapped(sublayer, Tensor, _Gap), list(kept), parcels
        ctx.owns_kept = not has_saved_tensor_hooks()  # a hook may keep what it is given
        ctx.save_for_backward(*tensors, *kept.values())
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        needed = wanted(ctx)[3:]
        # The second half of a split pass starts here, and so finds the first half's parcel.
        parcel = ctx.parcels.pop(_pass_id(), None) or ctx.parcels[_UNFINISHED]
        ctx.parcels.pop(_UNFINISHED, None)
        if all(grad is None for grad in parcel.grads):
            return (None,) * (3 + len(needed))
        saved = list(ctx.saved_tensors)
        tensors, kept = (
            saved[: len(needed)],
            dict(zip(ctx.names, saved[len(needed) :], strict=True)),
        )
        del saved
        if needs_pytorchs_backward(*parcel.grads):
            gradients = gradients_of(
                lambda *own: filled(ctx.outline, own).plain(), tensors, needed, parcel.grads
            )
            return None, None, None, *gradients
        is_last = not torch.compiler.is_dynamo_compiling() and not backward_keeps_graph()
        backward = Backward(tensors, needed, kept, owns_kept=ctx.owns_kept and is_last)
        if is_last:
            release_saved_tensors(ctx)
        elif needed != list(ctx.needs_input_grad[3:]):
            ctx.parcels[_UNFINISHED] = parcel
        if parcel.memo or _UNFINISHED in ctx.parcels:
            backward.memo = parcel.memo
        filled(ctx.outline, tensors).backward(parcel.grads, backward)
        return None, None, None, *backward.gradients


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        link: Tensor,
        residual: Tensor | None,
        finish: Callable[[], Sequence[Tensor]],
        parcels: dict[int, _Parcel],
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.parcels, ctx.link = parcels, link.detach()
        return tuple(finish())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if wanted(ctx)[0]:
            ctx.parcels[_pass_id()] = _Parcel(grads, {})
        return ctx.link, grads[0] if ctx.needs_input_grad[1] else None, None, None


def _pass_id() -> int:
    """Two threads may run backward through one graph at once."""
    return 0 if torch.compiler.is_dynamo_compiling() else backward_pass_id()
