"""What a convolution means, in plain PyTorch on the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from hopper_gemm.gemm.convolution.request import Backward, Forward
from hopper_gemm.gemm.settings import limits
from hopper_gemm.plan.convolution.geometry import Geometry

Tensor = torch.Tensor


def forward(request: Forward) -> None:
    geometry, x, weight = request.geometry, _widened(request.input), _widened(request.weight)
    with torch.autocast("cpu", enabled=False):
        sums = torch.convolution(functional.pad(x, _pads(geometry)), weight, None, *_rest(geometry))
        values = request.recipe.reference(sums, request.addends(), ())
    for out, value in zip(request.outs, values, strict=True):
        out.copy_(value)


def backward(request: Backward) -> None:
    geometry, grad, x, weight, grad_input, grad_weight, _ = request
    pads, wanted = _pads(geometry), [grad_input is not None, grad_weight is not None, False]
    # Of an operand that is not given, only the shape is read.
    padded = functional.pad(_widened(grad_input if x is None else x), pads)
    weight = _widened(grad_weight if weight is None else weight)
    with torch.autocast("cpu", enabled=False):
        of_padded, of_weight, _ = torch.ops.aten.convolution_backward(
            _widened(grad), padded, weight, None, *_rest(geometry), wanted
        )
    if grad_input is not None:
        grad_input.copy_(functional.pad(of_padded, [-pad for pad in pads]))
    if grad_weight is not None:
        grad_weight.copy_(of_weight)


def _widened(tensor: Tensor | None) -> Tensor:
    """In float64, the order that PyTorch chooses for a sum hardly ever shows in 16 bits."""
    assert tensor is not None
    return tensor.double() if limits().batch_invariant else tensor.float()


def _pads(geometry: Geometry) -> list[int]:
    pairs = zip(reversed(geometry.before), reversed(geometry.after), strict=True)
    return [pad for pair in pairs for pad in pair]


def _rest(geometry: Geometry) -> Sequence[Any]:
    """The arguments of `torch.convolution` after the bias, for an input that is padded."""
    zeros = [0] * len(geometry.stride)
    return geometry.stride, zeros, geometry.dilation, False, zeros, geometry.groups
