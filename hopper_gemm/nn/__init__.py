"""Modules that run on our kernels, and `convert`, which puts them into a model."""

from hopper_gemm.nn.checkpoints.loading import load_quantized
from hopper_gemm.nn.conversion import convert, revert
from hopper_gemm.nn.convolution.layers import Conv2d, Conv3d
from hopper_gemm.nn.loss import LinearCrossEntropyLoss
from hopper_gemm.nn.modules import Float8Linear, GatedMLP, Linear
from hopper_gemm.nn.report import conversion_report

__all__ = [
    "Conv2d",
    "Conv3d",
    "Float8Linear",
    "GatedMLP",
    "Linear",
    "LinearCrossEntropyLoss",
    "conversion_report",
    "convert",
    "load_quantized",
    "revert",
]
