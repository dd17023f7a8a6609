"""Runs a convolution on plain tensors, below autograd and the dispatcher. The op has checked it."""

from collections.abc import Callable
from typing import Any

from hopper_gemm.gemm import memo
from hopper_gemm.gemm.convolution import by_image, reference
from hopper_gemm.gemm.convolution.folding import Folding
from hopper_gemm.gemm.convolution.lowering import Lowering
from hopper_gemm.gemm.convolution.request import Backward, Forward
from hopper_gemm.gemm.settings import Settings
from hopper_gemm.plan.card import Card
from hopper_gemm.runtime import rehearsal, streams
from hopper_gemm.runtime.streams import Stream

Request = Forward | Backward
# Runs any request like the one that it was prepared for, given the addresses of its tensors.
_Prepared = Callable[[Stream, list[int], Any], object]


def run(request: Request) -> None:
    """Fills the request's outputs. With an empty batch, it leaves them as they are."""
    first = request.tensors()[0]
    assert first is not None
    if first.numel() == 0:
        return
    if first.is_cuda or rehearsal.covers(first):
        streams.run_on(first.get_device(), _run_on_gpu, request)
    elif isinstance(request, Forward):
        reference.forward(request)
    else:
        reference.backward(request)


def _run_on_gpu(stream: Stream, request: Request) -> None:
    options = request.geometry, isinstance(request, Forward) and request.recipe
    prepared, addresses = memo.recall(_prepare, request, stream, options, request.tensors())
    prepared(stream, addresses, request)


def _prepare(request: Request, card: Card, settings: Settings) -> _Prepared:
    folding, lowering = Folding(request.geometry, *request.shapes()), Lowering(card, settings)
    if isinstance(request, Forward):
        if folding.folded:
            return lambda stream, addresses, own: run(folding.forward(own))
        lowering.forward(request)
        return lowering.builder.build().run
    if folding.folded:
        return lambda stream, addresses, own: folding.backward(own, run)
    if by_image.pays(request):
        return _run_by_image
    lowering.backward(request)
    call, axes = lowering.builder.build(), request.geometry.axes(*request.shapes())
    if request.grad_input is None or not any(axis.has_empty_phases for axis in axes):
        return call.run

    def run_on_zeros(stream: Stream, addresses: list[int], own: Any) -> None:
        own.grad_input.zero_()
        call.run(stream, addresses, own)

    return run_on_zeros


def _run_by_image(stream: Stream, addresses: list[int], request: Backward) -> None:
    by_image.fill_weight_gradient(request)
    if request.grad_input is not None:
        run(request._replace(input=None, grad_weight=None))
