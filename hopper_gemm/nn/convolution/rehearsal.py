"""What stands for a convolution while the warm-up rehearses, which must guess its images."""

import math

from torch import Tensor, nn

from hopper_gemm.nn.convolution.axes import axes_of
from hopper_gemm.nn.convolution.layers import Convolution
from hopper_gemm.nn.convolution.obstacles import operand_obstacle
from hopper_gemm.ops.convolution.conv import conv2d, conv3d
from hopper_gemm.ops.convolution.memory_format import dense_strides, is_channels_last
from hopper_gemm.plan.integers import ceil_div, round_up

_TOKEN_ITEMS = 6144  # so that the images are about as large as a language model's activations
_IMAGES = 64
_SIDE_MULTIPLE = 4  # as in most models. Contiguous images of other sizes take other kernels.


class Rehearsed(nn.Module):
    """It holds only what the kernels depend on, so that a model's like layers count as one."""

    def __init__(self, layer: nn.Conv2d | nn.Conv3d) -> None:
        super().__init__()
        parameters = dict(layer.named_parameters(recurse=False))
        self.weight, self.bias = parameters["weight"], parameters.get("bias")
        self.numbers = layer.stride, layer.padding, layer.dilation, layer.groups
        self.axes, self.channels = axes_of(layer), layer.in_channels
        self.channels_last = is_channels_last(self.weight.shape, self.weight.stride())

    def _rehearse(self, tokens: int) -> Tensor:
        """Only at the powers of two, since a model has many distinct convolutions."""
        if tokens.bit_count() > 1 or operand_obstacle(None, self.weight, self.bias):
            return self.weight.detach()
        shape = self._input_shape(tokens * _TOKEN_ITEMS)
        x = self.weight.new_empty_strided(shape, dense_strides(shape, self.channels_last))
        convolve = conv2d if len(self.axes) == 2 else conv3d
        result = convolve(x.requires_grad_(), self.weight, self.bias, *self.numbers)
        return result.movedim(1, -1) if self.channels_last else result  # its gradient is contiguous

    def _input_shape(self, items: int) -> tuple[int, ...]:
        """One in which the larger of the input and the result has about so many items."""
        rank, step = len(self.axes), math.prod(axis.stride for axis in self.axes)
        pixels = ceil_div(items, max(len(self.weight), self.channels * step))
        side = round_up(math.ceil((pixels / _IMAGES) ** (1 / rank)), _SIDE_MULTIPLE)
        sizes = [max(side * axis.stride, axis.reach + 1) for axis in self.axes]
        return ceil_div(pixels, side**rank), self.channels, *sizes


def stand_ins(model: nn.Module) -> list[nn.Module]:
    """One for each of our convolutions that can have one."""
    layers = (x for x in model.modules() if isinstance(x, nn.Conv2d | nn.Conv3d))
    return [Rehearsed(x) for x in layers if isinstance(x, Convolution) and _has_whole_weight(x)]


def _has_whole_weight(layer: nn.Conv2d | nn.Conv3d) -> bool:
    """A pruned or parametrized weight is no parameter, and sharding may leave one flat."""
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    return weight is not None and weight.dim() == 2 + len(axes_of(layer))
