"""A pointwise layer's weight gradient, as a sum of one product for each image.

The pixels of contiguous images are no one run of K. Where the images are large beside the weight,
these partial results move fewer bytes than repacking both operands would.
"""

import math

import torch

from hopper_gemm.gemm import engine
from hopper_gemm.gemm.convolution.request import Backward
from hopper_gemm.gemm.request import Operand, Options, Request
from hopper_gemm.plan.hardware import TMA_ALIGNMENT

_OPTIONS = Options(out_dtype=torch.float32)


def pays(request: Backward) -> bool:
    geometry, grad, x = request.geometry, request.grad, request.input
    if x is None or geometry.groups > 1 or len(x) == 1:
        return False
    filters, channels, pixels = grad.shape[1], x.shape[1], math.prod(x.shape[2:])
    return (
        all(axis.is_pointwise for axis in geometry.axes(*request.shapes()))
        and x.is_contiguous()
        and grad.is_contiguous()
        and pixels * x.itemsize % TMA_ALIGNMENT == 0
        and 2 * filters * channels < pixels * (filters + channels)
    )


def fill_weight_gradient(request: Backward) -> None:
    assert request.input is not None and request.grad_weight is not None
    operands = Operand(request.grad.flatten(2)), Operand(request.input.flatten(2).mT)
    [partials] = engine.run(Request(*operands, _OPTIONS))
    request.grad_weight.copy_(partials.sum(0).view_as(request.grad_weight))
