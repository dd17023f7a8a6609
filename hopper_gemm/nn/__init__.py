"""Modules that run on our kernels, and `convert`, which puts them into a model."""

from hopper_gemm.nn.conversion import conversion_report, convert
from hopper_gemm.nn.loss import LinearCrossEntropyLoss
from hopper_gemm.nn.modules import Float8Linear, GatedMLP, Linear

__all__ = [
    "Float8Linear",
    "GatedMLP",
    "Linear",
    "LinearCrossEntropyLoss",
    "conversion_report",
    "convert",
]
