"""A convolution as cuDNN runs it, and as we do. Both read the same tensors where they lie."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

import hopper_gemm as hg
from hopper_gemm.bench.convolution.workload import Convolution
from hopper_gemm.bench.meter import Contender, refusing
from hopper_gemm.bench.op_commands import OURS
from hopper_gemm.bench.workloads import Tensors
from hopper_gemm.ops.convolution.conv import layer_of
from hopper_gemm.ops.convolution.operators import gradients

CUDNN = "cuDNN"


def contenders_of(work: Convolution) -> dict[str, Contender]:
    return {CUDNN: cudnn(work), OURS: ours(work)}


def cudnn(work: Convolution) -> Contender:
    """Its first call searches, which no graph can capture. The meter makes one beforehand."""
    return refusing(cudnn_searching()(work.by_pytorch))


@contextlib.contextmanager
def cudnn_searching() -> Iterator[None]:
    """PyTorch keeps the first choice that it makes for a layer, so no call may come before this."""
    previous = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous


def ours(work: Convolution) -> Contender:
    def forward(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensors:
        convolve = hg.conv2d if work.rank == 2 else hg.conv3d
        return (convolve(input, weight, bias, *work.numbers),)

    def backward(input: Tensor, weight: Tensor, grad: Tensor) -> Tensors:
        layer, shapes = (
            layer_of(work.rank, input, weight, work.numbers),
            (input.shape, weight.shape),
        )
        return tuple(gradients(grad, input, weight, *shapes, *layer.geometry, layer.channels_last))

    return backward if work.is_backward else forward
