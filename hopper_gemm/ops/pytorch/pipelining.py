"""Pipeline schedules that split the backward pass, under PyTorch before 2.13.

Between the two halves, those hold a node of the graph only by its Python object and its gradient.
That keeps PyTorch's own nodes alive, and not a `Function`'s. So ours hang on their gradients.
"""

import sys
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from hopper_gemm.torch_private import keeping_version

# The module that may drop them, once it has been imported; or none.
NODE_DROPPER = (
    "torch.distributed.pipelining" if Version(torch.__version__).release < (2, 13) else ""
)


def kept_alive(result: Any) -> Any:
    """The result of a `Function`, or a tuple that starts with it."""
    if torch.compiler.is_compiling() or NODE_DROPPER not in sys.modules:
        return result
    first = result[0] if isinstance(result, tuple) else result
    if first.grad_fn is not None:
        with keeping_version(first):  # the `Function` may have saved it
            _Anchor.apply(first, first.view_as(first).grad_fn)
    return result


class _Anchor(torch.autograd.Function):
    """Changes nothing, in place. `owner` is a node of PyTorch's that holds ours."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, owner: object) -> Tensor:
        ctx.mark_dirty(result)
        ctx.owner = owner
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if not torch.compiler.is_dynamo_compiling():  # which sets no attribute
            grad = grad.view_as(grad)
            vars(grad)["owner"] = ctx.owner
        return grad, None
