"""`Conv2d` and `Conv3d`."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from hopper_gemm.nn.convolution.obstacles import operand_obstacle, patch_obstacle
from hopper_gemm.nn.obstacles import is_patched
from hopper_gemm.ops.convolution.conv import conv2d, conv3d
from hopper_gemm.torch_private import Convolving, weight_and_bias


class Convolution(Convolving):
    """What `Conv2d` and `Conv3d` share. It stands in front of PyTorch's class."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    _is_converted = False  # `revert` leaves a layer that was built as ours
    _pytorchs_class: ClassVar[type[nn.Module]]
    _our_op: ClassVar[Callable[..., torch.Tensor]]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not is_scripting():
            if is_patched(self._pytorchs_class):
                patched: torch.Tensor = super().forward(input)
                return patched
            weight, bias = weight_and_bias(self)  # once: a parametrization runs at each read
            if patch_obstacle(self, self._pytorchs_class) or operand_obstacle(input, weight, bias):
                return self.convolve_in_pytorch(input, weight, bias)
            padding: Any = self.padding
            if self.padding_mode != "zeros":
                input, padding = self.padded_by_mode(input), 0
            numbers = self.stride, padding, self.dilation, self.groups
            return type(self)._our_op(input, weight, bias, *numbers)
        return self.convolve_in_pytorch(input, self.weight, self.bias)


class Conv2d(Convolution, nn.Conv2d):
    """`torch.nn.Conv2d` on our kernels, with the same arguments, parameters and state dict.

    A call that our kernels cannot stand in for, as in fp32 without autocast, is left to PyTorch.
    """

    _pytorchs_class = _replaces = nn.Conv2d
    _our_op = staticmethod(conv2d)


class Conv3d(Convolution, nn.Conv3d):
    """`torch.nn.Conv3d` on our kernels, in the manner of `Conv2d`."""

    _pytorchs_class = _replaces = nn.Conv3d
    _our_op = staticmethod(conv3d)
