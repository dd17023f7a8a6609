"""Calls that have been checked and planned, by everything that they depend on.

Looking one up and launching it is what keeps a warm call about as cheap as PyTorch's own.
"""

from typing import Any

import torch

from hopper_gemm.gemm.planning import allows_tf32
from hopper_gemm.ops.options import limits
from hopper_gemm.plan.hardware import TMA_ALIGNMENT
from hopper_gemm.runtime import streams

Key = tuple[Any, ...]

_MAX_REMEMBERED = 8192
_calls: dict[Key, Any] = {}
_is_deterministic = torch._C._get_deterministic_algorithms

recall = _calls.get
forget = _calls.clear  # has every later call planned again, as after a change to the tuning file


def key(choices: object, *tensors: Any) -> Key:
    """Any tensor but the first may be None. One without strides or storage raises."""
    rounds = tensors[0].dtype is torch.float32 and allows_tf32(torch.float32)
    context = streams.current(tensors[0].get_device()).context if tensors[0].is_cuda else None
    parts: Key = choices, context, limits(), _is_deterministic(), rounds
    for x in tensors:
        if x is None:
            parts += (None,)
        else:
            parts += x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % TMA_ALIGNMENT
    return parts


def remember(key: Key, call: Any) -> None:
    if len(_calls) >= _MAX_REMEMBERED:
        forget()
    _calls[key] = call
