"""A block's ops on a few tokens without gradients, where the host's time is all that counts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from torch import Tensor, is_grad_enabled

from hopper_gemm.gemm import joining
from hopper_gemm.ops.block.sublayer import filled
from hopper_gemm.ops.pytorch.dispatch import DIRECT, is_plain, way_for
from hopper_gemm.torch_private import is_any_autocast_enabled

Op = TypeVar("Op", bound=Callable[..., Any])

_MOST_TOKENS = 256  # each further count is prepared anew, and with more the card sets the pace


def joined_when_decoding(op: Op) -> Op:
    """Has an op's launches run as one prepared call, wherever PyTorch computes no part of it.

    The op takes its input first, and its other tensors in tuples or lists at any depth.
    """

    @functools.wraps(op)
    def run(*arguments: Any) -> Any:
        if not _is_decoding(arguments[0]) or is_any_autocast_enabled():
            return op(*arguments)

        def on(stand_ins: Sequence[Tensor]) -> joining.Outputs:
            result = op(*filled(arguments, stand_ins, Tensor))
            return result if isinstance(result, tuple) else [result]

        tensors: list[Tensor] = []
        key: list[Any] = [op]
        _take_apart(arguments, tensors, key)
        if way_for(*tensors) != DIRECT:
            return op(*arguments)
        outputs = joining.run(joining.Work(on, tensors, tuple(key)))
        if outputs is None:
            return op(*arguments)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return cast(Op, run)


def _is_decoding(x: Tensor) -> bool:
    """Whether `x` holds a few tokens, and gradients are off."""
    return not is_grad_enabled() and is_plain(x) and x.numel() <= _MOST_TOKENS * x.shape[-1]


def _take_apart(parts: Sequence[Any], tensors: list[Tensor], key: list[Any]) -> None:
    """Adds the tensors to one list, and all else about the parts to the other."""
    key.append(len(parts))
    for part in parts:
        if part is None:
            key.append(None)
        elif isinstance(part, (tuple, list)):
            _take_apart(part, tensors, key)
        elif isinstance(part, Tensor):
            tensors.append(part)
            key.append(Tensor)
        else:
            key.append(part)
