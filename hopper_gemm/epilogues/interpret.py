"""A traced `apply` on PyTorch tensors, with the meaning that the kernel gives each operation."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hopper_gemm.plan.program import LEAVES, Program

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "div": operator.truediv,
    "max": lambda value, other: value.clamp(min=other),
    "min": lambda value, other: value.clamp(max=other),
    "where": lambda value, condition, other: value.where(condition != 0, other),
}


def interpret(program: Program, leaves: Mapping[str, Sequence[Any]]) -> list[torch.Tensor]:
    """The program's results. A leaf is a tensor or a number."""
    like = leaves["product"][0]
    values: list[torch.Tensor] = []
    for operation, *arguments in program.nodes:
        if operation == "column":
            values.append(torch.arange(like.shape[-1], dtype=like.dtype, device=like.device))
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
