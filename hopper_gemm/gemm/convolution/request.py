"""What an op asks of the engine: a convolution, or its gradients, into tensors that it brings."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hopper_gemm.epilogues.recipe import Recipe
from hopper_gemm.plan.convolution.geometry import Geometry

Tensor = torch.Tensor


class Forward(NamedTuple):
    """`outs = recipe(convolution(input, weight), bias, residual)`."""

    geometry: Geometry
    recipe: Recipe
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None  # it broadcasts to the result
    outs: Sequence[Tensor]  # dense, and laid out alike
    scalars: Sequence[float] = ()

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.input, self.weight, self.bias, self.residual, *self.outs

    def shapes(self) -> tuple[torch.Size, torch.Size]:
        """The input's, and the weight's."""
        return self.input.shape, self.weight.shape

    def addends(self) -> list[Tensor]:
        """The recipe's inputs, in the result's shape."""
        bias = None if self.bias is None else self.bias[:, *[None] * len(self.geometry.stride)]
        return [x.expand_as(self.outs[0]) for x in (bias, self.residual) if x is not None]


class Backward(NamedTuple):
    """The gradients that are not None. Each needs the other operand."""

    geometry: Geometry
    grad: Tensor
    input: Tensor | None
    weight: Tensor | None
    grad_input: Tensor | None
    grad_weight: Tensor | None
    scalars: Sequence[float] = ()

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.grad, self.input, self.weight, self.grad_input, self.grad_weight

    def shapes(self) -> tuple[torch.Size, torch.Size]:
        """The input's, and the weight's."""
        x = self.grad_input if self.input is None else self.input
        weight = self.grad_weight if self.weight is None else self.weight
        assert x is not None and weight is not None
        return x.shape, weight.shape
