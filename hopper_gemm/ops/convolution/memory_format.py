"""Which results are channels-last, by the rule of PyTorch's convolutions."""

from collections.abc import Sequence


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the strides rise from the channels, through the width, to the batch.

    Where they fit both formats, this answers as `Tensor.suggest_memory_format` does in C++.
    """
    if strides[1] == 0:
        return False
    least = 0
    for axis in (1, *range(len(shape) - 1, 1, -1)):
        if strides[axis] < least:
            return False
        least = strides[axis] * shape[axis]
    return strides[0] >= least and least != strides[1]


def dense_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    axes = range(len(shape) - 1, 1, -1)
    strides, stride = [0] * len(shape), 1
    for axis in (1, *axes, 0) if channels_last else (*axes, 1, 0):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)
