"""The operator that gives a reduced loss, with its gradients computed ahead of backward.

It takes the tokens a chunk at a time, so their exponentials need not all be kept. Backward has only
to multiply by the loss's own gradient, which is one number.
"""

from typing import Any

import torch

from hopper_gemm.gemm.checks import DTYPE_NAMES
from hopper_gemm.ops.classifier.head import Gradients, Head, Wanted, new_gradients
from hopper_gemm.ops.classifier.objective import Settings
from hopper_gemm.ops.classifier.running_loss import running_loss
from hopper_gemm.ops.classifier.tokens import scratch_matrix
from hopper_gemm.ops.pytorch.dispatch import is_plain, operator, refuse_second_derivatives, wanted
from hopper_gemm.plan.classifier.softmax import RescaleSpec
from hopper_gemm.runtime import rehearsal
from hopper_gemm.runtime.call import addresses, launch_on
from hopper_gemm.torch_private import backward_keeps_graph

Tensor = torch.Tensor


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    target: Tensor,
    token_weight: Tensor | None,
    cap: float,
    scale: float,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    z_loss: float,
    budget: int,
    argmax: bool,
    needed: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The loss, any argmax, and the gradients of x, the weight and the bias."""
    head, want = (
        Head(weight, bias, class_weight, cap, scale),
        Wanted(label_smoothing > 0, False, argmax),
    )
    settings = Settings(reduction, ignore_index, label_smoothing, z_loss)
    loss = running_loss(target, weight.shape[0], class_weight, token_weight, settings)
    chunks = head.sizes(x, budget).tokens_ahead(trains_weight=needed[1])
    grads = new_gradients(x, weight, needed, None, torch.float32, torch.float32)
    buffer = scratch_matrix(x, chunks[0].stop, weight.shape[0])
    argmaxes = []
    for chunk in chunks:
        own, exponentials = x[chunk], buffer[: chunk.stop - chunk.start]
        measured = head.measure(own, target[chunk], want, exponentials)
        slopes = loss.add(measured.statistics, chunk)
        into = Gradients.of([grads[0][chunk], *grads[1:]], needed)
        head.differentiate(own, exponentials, measured, slopes, into, adds=chunk.start > 0)
        if measured.argmax is not None:
            argmaxes.append(measured.argmax)
    best = torch.cat(argmaxes) if argmax else x.new_empty(0, dtype=torch.float32)
    return loss.result(), best, grads[0], grads[1], grads[2]


def _fake(x: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    argmax, needed = arguments[-2:]
    loss, best = (
        x.new_empty(size, dtype=torch.float32) for size in ((), x.shape[0] if argmax else 0)
    )
    return loss, best, *new_gradients(x, weight, needed, None, torch.float32, torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.dtype = inputs[0].dtype
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[2:])


def _backward(ctx: Any, upstream: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    refuse_second_derivatives("linear_cross_entropy")
    grads = [
        _scaled(grad, upstream, ctx.dtype) if is_wanted and upstream is not None else None
        for grad, is_wanted in zip(ctx.saved_tensors, wanted(ctx), strict=False)
    ]
    return *grads, *[None] * 12


def _scaled(grad: Tensor, upstream: Tensor, dtype: torch.dtype) -> Tensor:
    """In fp32, and with no more memory than it must take."""
    if not ((grad.is_cuda or rehearsal.covers(grad)) and is_plain(grad, upstream)):
        return (grad.float() * upstream).to(dtype)
    is_spare = grad.dtype == dtype and not backward_keeps_graph()
    result = grad if is_spare else torch.empty_like(grad, dtype=dtype)
    spec = RescaleSpec(DTYPE_NAMES[grad.dtype], DTYPE_NAMES[dtype])
    launch_on(grad.get_device(), spec, *addresses(grad, result, upstream), grad.numel())
    return result


loss_ahead = operator("head_loss", _forward, _fake, _save, _backward, tensors=6)
