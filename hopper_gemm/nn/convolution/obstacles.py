"""Why a convolution must leave a call to PyTorch, by the rule of `nn/obstacles.py`."""

from typing import Any

import torch
from torch.nn import functional

from hopper_gemm.nn.obstacles import is_foreign, is_ordinary, tensor_obstacle
from hopper_gemm.ops.convolution.checks import DTYPES
from hopper_gemm.ops.pytorch.autocast import dtype_under_autocast
from hopper_gemm.torch_private import CONV_FORWARD


def patch_obstacle(layer: Any, pytorchs_class: type) -> str:
    """What has been replaced among the code that PyTorch's `forward` calls."""
    method = getattr(type(layer), CONV_FORWARD)
    if CONV_FORWARD in layer.__dict__ or is_foreign(method, pytorchs_class):
        return f"its {CONV_FORWARD} method has been replaced"
    if functional.conv2d is not torch.conv2d or functional.conv3d is not torch.conv3d:
        return "a convolution of torch.nn.functional has been replaced"
    return ""


def operand_obstacle(x: Any, weight: Any, bias: Any) -> str:
    """Why our convolution cannot stand in for PyTorch's on these tensors, here and now."""
    if why := tensor_obstacle(x, weight, bias):
        return why
    if 0 in weight.shape:
        return "its weight is empty"
    dtype = dtype_under_autocast(weight)
    if dtype not in DTYPES:
        return f"it would run in {dtype}; ours needs bf16, fp16 or autocast"
    if x is None:  # between calls, FSDP2 holds as DTensors the weights that a call finds whole
        return ""
    if not (is_ordinary(x) and is_ordinary(weight) and (bias is None or is_ordinary(bias))):
        return "its tensors are unusual"
    return "" if dtype_under_autocast(x) is dtype else "its weight and its input differ in dtype"
