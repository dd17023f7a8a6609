"""Which convolutions `convert` leaves to cuDNN, because ours would be the slower."""

from torch import nn

from hopper_gemm.gemm.convolution.folding import pays_to_fold
from hopper_gemm.nn.convolution.axes import axes_of

_LEAST_GROUP_CHANNELS = 64
_LEAST_CHANNELS = 32  # fewer fill little of a K step, or of a tile
_FILTERS_FOR_BIAS = 128  # with so many, the pass that a fused bias saves makes up for that


def speed_obstacle(module: nn.Conv2d | nn.Conv3d) -> str | None:
    """Why this layer stays PyTorch's, going by its own numbers: no image's size is known yet."""
    channels, filters = module.in_channels, module.out_channels
    if module.groups > 1 and min(channels, filters) < _LEAST_GROUP_CHANNELS * module.groups:
        return f"its groups have fewer than {_LEAST_GROUP_CHANNELS} input or output channels"
    if filters < _LEAST_CHANNELS:
        return f"it has fewer than {_LEAST_CHANNELS} output channels"
    saves_pass = module.bias is not None and filters >= _FILTERS_FOR_BIAS
    if channels < _LEAST_CHANNELS and not (pays_to_fold(channels) or saves_pass):
        return f"it has only {channels} input channels"
    axes = axes_of(module)
    if not all(axis.fits_tma(len(axes)) or axis.cuts_patches for axis in axes):
        return "its stride, padding or dilation is so large that we would unfold its input"
    return None
