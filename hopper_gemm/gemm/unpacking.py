"""Requests whose `b` is packed: how they are made, and the dense requests that they stand for."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from hopper_gemm.gemm.dequantizing import batch_of, decoding_of, dequantize
from hopper_gemm.gemm.packed import Packed
from hopper_gemm.gemm.request import Operand, Request
from hopper_gemm.plan.packed.decoding import PackedMatrices

Tensor = torch.Tensor


def operand_of(weights: Sequence[Packed]) -> Operand:
    """`b`, from one weight, or from a gate's and its partner. It leaves out their `order`."""
    (codes, scales, zeros, *_), *others = weights
    return Operand(codes.mT, scales, operand_of(others) if others else None, zeros=zeros)


def weights_of(request: Request) -> list[Packed]:
    """The inverse of `operand_of`."""
    packing, weights = request.options.packing, []
    assert packing is not None
    for part in request.b.parts():
        assert part.scales is not None
        dtype = request.a.data.dtype
        weights.append(Packed(part.data.mT, part.scales, part.zeros, None, packing, dtype))
    return weights


def unpacked(request: Request) -> Request:
    """The same request, on a dequantised copy."""
    return _with_weights(request, [dequantize(x, x.dtype) for x in weights_of(request)])


def as_if_dense(request: Request) -> Request:
    """A request of the same shapes and dtypes, to be checked or planned. It has no weights."""
    if request.options.packing is None:
        return request
    blanks = [x.blank(x.dtype) for x in weights_of(request)]
    return _with_weights(request, blanks)


def tensors_of(request: Request) -> tuple[list[Tensor], list[Tensor]]:
    """The codes of each part of a packed `b`, and its factors, in the kernel's order."""
    if request.options.packing is None:
        return [], []
    parts = weights_of(request)
    if len(parts) == 1 and request.options.recipe.is_gated:
        parts = parts[0].halves()
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return [part.codes for part in parts], [*(part.scales for part in parts), *zeros]


def matrices_of(request: Request) -> PackedMatrices | None:
    """The same, for the planner."""
    if request.options.packing is None:
        return None
    codes, factors = (tuple(map(batch_of, tensors)) for tensors in tensors_of(request))
    return PackedMatrices(
        decoding_of(weights_of(request)[0]), request.options.packing, codes, factors
    )


def _with_weights(request: Request, weights: Sequence[Tensor]) -> Request:
    first, *others = (Operand(x.mT) for x in weights)
    first.partner = others[0] if others else None
    return replace(request, b=first, options=request.options._replace(packing=None))
