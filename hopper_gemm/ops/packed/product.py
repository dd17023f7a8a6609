"""A product with a packed weight, and that weight's dequantisation, as operators.

Backward dequantises the weight again, so no copy is kept. Through any piece but a bias it also
computes the product again, as `matmul/fused.py` does.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hopper_gemm.epilogues.add import Bias
from hopper_gemm.epilogues.base import Chain, Epilogue, flatten, key_of
from hopper_gemm.epilogues.recipe import join, recipe_of
from hopper_gemm.gemm import engine, unpacking
from hopper_gemm.gemm.dequantizing import dequantize
from hopper_gemm.gemm.packed import Packed
from hopper_gemm.gemm.request import Operand, Options, Request
from hopper_gemm.gemm.results import check
from hopper_gemm.ops.matmul.fused import check_differentiable, epilogue_gradients
from hopper_gemm.ops.matmul.plain import mm, parse_config, summable
from hopper_gemm.ops.pytorch.dispatch import DIRECT, custom_op, is_plain, way_for
from hopper_gemm.plan.packed.packing import Packing

_LINEAR_KEYS = ("", key_of(Bias))


def multiply(
    x: Tensor,
    weights: Sequence[Packed],
    pieces: Sequence[Epilogue] = (),
    out_dtype: torch.dtype | None = None,
    config: str = "",
) -> list[Tensor]:
    """The pieces applied to `x @ weight.T`, and their further outputs.

    There is one weight, or for a gated piece two of one shape that `can_share_a_launch`.
    """
    key, inputs, scalars = flatten(Chain(tuple(pieces)))
    tensors = [each for weight in weights for each in tensors_of(weight)]
    x = in_stored_order(x, weights[0])
    arguments = x, tensors, inputs, *weights[0].packing, len(weights), key, scalars, out_dtype
    if way_for(x, *tensors, *inputs) == DIRECT:
        return engine.run(_request(*arguments, config))
    results: list[Tensor] = _product(*arguments, config)
    return results


def dequantized(weight: Packed, dtype: torch.dtype) -> Tensor:
    """The weight as a new, contiguous tensor."""
    tensors = tensors_of(weight)
    run: Any = _dequantize if is_plain(*tensors) else _dequantize_operator
    stored: Tensor = run(tensors, *weight.packing, dtype)
    return stored if weight.order is None else stored.index_select(-1, weight.order.argsort())


def in_stored_order(x: Tensor, weight: Packed) -> Tensor:
    return x if weight.order is None else x.index_select(-1, weight.order)


def tensors_of(weight: Packed) -> list[Tensor]:
    """What an operator carries of a weight, beside the fields of its `packing`."""
    return [weight.codes, weight.scales] + ([] if weight.zeros is None else [weight.zeros])


def weight_of(tensors: Sequence[Tensor], packing: Packing) -> Packed:
    """The inverse of `tensors_of`."""
    codes, scales, *zeros = tensors
    return Packed(codes, scales, zeros[0] if zeros else None, None, packing)


def weights_of(tensors: list[Tensor], parts: int, packing: Packing) -> list[Packed]:
    each = len(tensors) // parts
    return [weight_of(tensors[part * each :][:each], packing) for part in range(parts)]


def _request(
    x: Tensor,
    tensors: list[Tensor],
    inputs: list[Tensor],
    format: str,
    group_size: int,
    depth: int,
    parts: int,
    key: str,
    scalars: list[float],
    out_dtype: torch.dtype | None,
    config: str,
) -> Request:
    packing = Packing(format, group_size, depth)
    weights = weights_of(tensors, parts, packing)
    options = Options(recipe_of(key), out_dtype, parse_config(config), packing=packing)
    return Request(Operand(x), unpacking.operand_of(weights), options, None, inputs, scalars)


@custom_op("packed_product")
def _product(
    x: Tensor,
    tensors: list[Tensor],
    inputs: list[Tensor],
    format: str,
    group_size: int,
    depth: int,
    parts: int,
    key: str,
    scalars: list[float],
    out_dtype: torch.dtype | None,
    config: str,
) -> list[Tensor]:
    of_weights = format, group_size, depth, parts
    return engine.run(_request(x, tensors, inputs, *of_weights, key, scalars, out_dtype, config))


@_product.register_fake
def _product_fake(x: Tensor, *others: Any) -> list[Tensor]:
    return [result.new(x) for result in check(_request(x, *others))]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, tensors, of_epilogue, *packing, ctx.parts, ctx.key, ctx.scalars, _, _ = inputs
    ctx.packing, ctx.count, ctx.dtype = Packing(*packing), len(tensors), x.dtype
    ctx.save_for_backward(None if ctx.key in _LINEAR_KEYS else x, *tensors, *of_epilogue)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    x, *saved = ctx.saved_tensors
    weights, inputs = weights_of(saved[: ctx.count], ctx.parts, ctx.packing), saved[ctx.count :]
    if x is None:
        of_sums = summable(grads[0])
        biases = zip(inputs, ctx.needs_input_grad[2], strict=True)
        of_inputs = [of_sums.sum_to_size(bias.shape) if needed else None for bias, needed in biases]
    else:
        check_differentiable(recipe_of(ctx.key), x.dtype)
        sums = join([multiply(x, [weight], (), torch.float32)[0] for weight in weights])
        of_sums, *of_inputs = epilogue_gradients(sums, inputs, grads, ctx.key, ctx.scalars)
    of_x = None
    if ctx.needs_input_grad[0]:
        parts = [dequantized(weight, ctx.dtype) for weight in weights]
        of_x = mm(of_sums.to(ctx.dtype), torch.cat(parts) if parts[1:] else parts[0], None, "", "")
    # PyTorch takes an empty list for a list of tensors, and wants one back.
    of_scalars: list[Tensor] | None = None if ctx.scalars else []
    return of_x, [None] * ctx.count, of_inputs, *[None] * 5, of_scalars, None, None


_product.register_autograd(_backward, setup_context=_save)


def _dequantize(
    tensors: list[Tensor], format: str, group_size: int, depth: int, dtype: torch.dtype
) -> Tensor:
    weight = weight_of(tensors, Packing(format, group_size, depth))
    return dequantize(weight, dtype)


_dequantize_operator = custom_op("dequantize")(_dequantize)


@_dequantize_operator.register_fake
def _dequantize_fake(
    tensors: list[Tensor], format: str, group_size: int, depth: int, dtype: torch.dtype
) -> Tensor:
    return tensors[0].new_empty((*tensors[0].shape[:-1], depth), dtype=dtype)
