"""The operators that multiply, and their formulas for `torch.utils.flop_counter`, given shapes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from hopper_gemm.ops.attention import operators  # noqa: F401
from hopper_gemm.ops.block import packed as packed_projection  # noqa: F401
from hopper_gemm.ops.block import product  # noqa: F401
from hopper_gemm.ops.classifier import ahead, statistics  # noqa: F401
from hopper_gemm.ops.convolution import operators as convolutions  # noqa: F401
from hopper_gemm.ops.experts import layer as experts  # noqa: F401
from hopper_gemm.ops.experts import packed  # noqa: F401
from hopper_gemm.ops.grouped import product as grouped  # noqa: F401
from hopper_gemm.ops.linear import layer  # noqa: F401 (these imports register every product)
from hopper_gemm.ops.matmul import fused  # noqa: F401
from hopper_gemm.ops.packed import product as packed_product  # noqa: F401
from hopper_gemm.plan.gemm.problem import product_shape

Shape = Sequence[int]
_operators = torch.ops.hopper_gemm

# Our counterparts of `aten.mm` and `aten.addmm`, for a selective checkpointing policy.
MATMUL_OPS = frozenset(
    getattr(_operators, name).default
    for name in (
        "activated_linear",
        "addmm",
        "attention",
        "convolution",
        "fused",
        "grouped_fused",
        "grouped_mm",
        "head_loss",
        "head_statistics",
        "linear",
        "matmul",
        "moe",
        "packed_moe",
        "packed_product",
        "packed_projection",
        "projection",
    )
)


@register_flop_formula(_operators.matmul)
def _product(a: Shape, b: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(product_shape(a, b)) * a[-1]


@register_flop_formula(_operators.addmm)
def _addmm(input: Shape, a: Shape, b: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(a) * b[1]


@register_flop_formula(_operators.fused)
def _fused(a: Shape, b: Shape, up: Shape | None, *_: Any, **__: Any) -> int:
    return 2 * math.prod(product_shape(a, b)) * a[-1] * (1 if up is None else 2)


@register_flop_formula([_operators.linear, _operators.head_statistics])
def _linear(x: Shape, weight: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(x) * weight[0]


@register_flop_formula(_operators.activated_linear)
def _activated_linear(x: Shape, weight: Shape, up: Shape | None, *_: Any, **__: Any) -> int:
    return 2 * math.prod(x) * weight[0] * (1 if up is None else 2)


@register_flop_formula(_operators.packed_product)
def _packed_product(x: Shape, tensors: Sequence[Shape], *others: Any, **__: Any) -> int:
    _inputs, _format, _group_size, _depth, parts, *_ = others
    return 2 * math.prod(x) * tensors[0][0] * int(parts)


@register_flop_formula(_operators.packed_projection)
def _packed_projection(x: Shape, *_: Any, out_shape: Shape, **__: Any) -> int:
    return 2 * math.prod(x) * out_shape[1]


@register_flop_formula(_operators.packed_moe)
def _packed_moe(
    x: Shape, gate_up: Sequence[Shape], _: Any, weights: Shape, *__: Any, **___: Any
) -> int:
    return 3 * math.prod(weights) * gate_up[0][1] * x[-1]


@register_flop_formula([_operators.grouped_mm, _operators.grouped_fused])
def _grouped(a: Shape, b: Shape, *_: Any, **__: Any) -> int:
    """As if the groups covered all of `a`."""
    return 2 * math.prod(a) * b[-1]


@register_flop_formula(_operators.moe)
def _moe(x: Shape, gate_up: Shape, down: Shape, weights: Shape, *_: Any, **__: Any) -> int:
    return 6 * math.prod(weights) * math.prod(down[1:])


@register_flop_formula(_operators.moe_gradients)
def _moe_gradients(
    grad: Shape, x: Any, gate_up: Shape, down: Shape, weights: Shape, *others: Any, **__: Any
) -> int:
    of_x, of_gate_up, of_down, *_ = others[-1]
    downs = int(1 + 2 * of_x + 2 * of_gate_up + of_down)  # products of the down projection's size
    return 2 * downs * math.prod(weights) * math.prod(down[1:])


@register_flop_formula(_operators.projection)
def _projection(lefts: Sequence[Shape], rights: Sequence[Shape], *_: Any, **__: Any) -> int:
    return 2 * lefts[0][0] * sum(map(math.prod, rights))


@register_flop_formula(_operators.head_gradients)
def _head_gradients(x: Shape, weight: Shape, *others: Any, **__: Any) -> int:
    keeps, _, needed = others[-3:]
    return 2 * math.prod(x) * weight[0] * int(sum(needed[:2]) + (not keeps))


@register_flop_formula(_operators.head_loss)
def _head_loss(x: Shape, weight: Shape, *others: Any, **__: Any) -> int:
    return 2 * math.prod(x) * weight[0] * int(1 + sum(others[-1][:2]))


@register_flop_formula(_operators.attention)
def _attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    """As PyTorch counts its own: as if every query saw every key."""
    return 2 * math.prod(query[:3]) * key[2] * (query[3] + value[3])


@register_flop_formula(_operators.attention_gradients)
def _attention_gradients(*shapes: Any, **__: Any) -> int:
    query, key, value = shapes[4:7]
    return int(2 * math.prod(query[:3]) * key[2] * (3 * query[3] + 2 * value[3]))


@register_flop_formula(_operators.convolution)
def _convolution(input: Shape, weight: Shape, *_: Any, out_shape: Any, **__: Any) -> int:
    return 2 * math.prod(out_shape[0]) * math.prod(weight[1:])


@register_flop_formula(_operators.convolution_gradients)
def _convolution_gradients(
    grad: Shape, input: Shape | None, weight: Shape | None, *others: Any, **__: Any
) -> int:
    products, weight_shape = (input is not None) + (weight is not None), others[1]
    return 2 * products * math.prod(grad) * int(math.prod(weight_shape[1:]))
