"""Which results are channels-last, by the rule of PyTorch's convolutions."""

from collections.abc import Sequence

import torch

Tensor = torch.Tensor


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the strides rise from the channels, through the width, to the batch.

    Where they fit both formats, this answers as `Tensor.suggest_memory_format` does in C++.
    """
    if strides[1] == 0 or any(size == 0 for size in shape):
        return False
    least = 0
    for axis in (1, *range(len(shape) - 1, 1, -1)):
        if strides[axis] < least:
            return False
        least = strides[axis] * shape[axis]
    return strides[0] >= least and least != strides[1]


def new_dense(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """An empty tensor, with the dtype and the device of `like`."""
    form = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    return torch.empty(
        shape,
        dtype=like.dtype,
        device=like.device,
        memory_format=form if channels_last else torch.contiguous_format,
    )
