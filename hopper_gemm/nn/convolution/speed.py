"""Which convolutions `convert` leaves to cuDNN, because ours would be the slower."""

from torch import nn

_LEAST_GROUP_CHANNELS = 64


def speed_obstacle(module: nn.Conv2d | nn.Conv3d) -> str | None:
    """Why this layer stays PyTorch's, going by its own numbers: no image's size is known yet."""
    narrowest = min(module.in_channels, module.out_channels) // module.groups
    if module.groups > 1 and narrowest < _LEAST_GROUP_CHANNELS:
        return f"its groups have fewer than {_LEAST_GROUP_CHANNELS} input or output channels"
    return None
