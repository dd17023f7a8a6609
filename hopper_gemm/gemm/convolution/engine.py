"""Runs a convolution on plain tensors, below autograd and the dispatcher. The op has checked it."""

from hopper_gemm.gemm.convolution import reference
from hopper_gemm.gemm.convolution.request import Backward, Forward


def forward(request: Forward) -> None:
    if request.input.numel():
        reference.forward(request)


def backward(request: Backward) -> None:
    if request.grad.numel():
        reference.backward(request)
