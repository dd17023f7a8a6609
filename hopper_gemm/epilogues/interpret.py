"""A traced `apply` on PyTorch tensors, with the meaning that the kernel gives each operation."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hopper_gemm.plan.program import LEAVES, WHOLE_ROW, Program

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "div": operator.truediv,
    "max": lambda value, other: value.clamp(min=other),
    "min": lambda value, other: value.clamp(max=other),
    "where": lambda value, condition, other: value.where(condition != 0, other),
}


def _partner(value: torch.Tensor, distance: int) -> torch.Tensor:
    """A partner past the row's end is zero."""
    cols = value.shape[-1]
    padded = torch.nn.functional.pad(value, (0, -cols % (2 * distance)))
    runs = torch.unflatten(padded, -1, (padded.shape[-1] // (2 * distance), 2, distance))
    return runs.flip(-2).flatten(-3)[..., :cols]


def _group_mean(value: torch.Tensor, width: int) -> torch.Tensor:
    if width == WHOLE_ROW:
        return value.mean(-1, keepdim=True)
    groups = torch.unflatten(value, -1, (value.shape[-1] // width, width))
    return groups.mean(-1, keepdim=True).expand_as(groups).flatten(-2)


_ACROSS_COLUMNS = {"partner": _partner, "group_mean": _group_mean}


def _position(leaf: str, distance: int, like: torch.Tensor) -> torch.Tensor:
    """A leaf that depends only on where the element lies."""
    if leaf == "row":
        return torch.arange(like.shape[-2], device=like.device)[:, None]
    columns = torch.arange(like.shape[-1], device=like.device)
    return columns if leaf == "column" else columns // distance % 2 == 0


def interpret(program: Program, leaves: Mapping[str, Sequence[Any]]) -> list[torch.Tensor]:
    """The program's results. A leaf is a tensor or a number."""
    like = leaves["product"][0]
    values: list[torch.Tensor] = []
    for operation, *arguments in program.nodes:
        if operation in ("row", "column", "leads"):
            values.append(_position(operation, arguments[0], like).to(like.dtype))
        elif operation in _ACROSS_COLUMNS:
            node, count = arguments
            values.append(_ACROSS_COLUMNS[operation](values[node].expand_as(like), count))
        elif operation in LEAVES:
            leaf = (
                float(arguments[0]) if operation == "constant" else leaves[operation][arguments[0]]
            )
            values.append(leaf if isinstance(leaf, torch.Tensor) else like.new_full((), leaf))
        else:
            function = _OPERATIONS.get(operation) or getattr(torch, operation)
            # A comparison gives 0 or 1, not a bool.
            values.append(function(*(values[index] for index in arguments)).to(like.dtype))
    return [values[node] for node, _ in program.results]
