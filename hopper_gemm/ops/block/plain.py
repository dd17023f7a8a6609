"""What the parts of a block mean: one layer at a time, with the rest in PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hopper_gemm.epilogues.base import key_of
from hopper_gemm.epilogues.recipe import recipe_of
from hopper_gemm.ops.block.parts import Ending, Heads, Layer, Norm, Rotation
from hopper_gemm.ops.linear.activations import ACTIVATIONS
from hopper_gemm.ops.linear.linear import linear_in


def normed(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    wide = x.float()
    factor = torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
    return (wide * factor * (norm.offset + norm.weight.float())).to(x.dtype)


def projected(x: Tensor, layers: Sequence[Layer], float8: str) -> Tensor:
    results = []
    for weight, bias, adapter in layers:
        results.append(linear_in(float8, x.to(weight.dtype), weight, bias))
        if adapter is not None:
            dropped = torch.nn.functional.dropout(x.to(weight.dtype), adapter.dropout)
            low = linear_in("", dropped, adapter.down.to(weight.dtype))
            results[-1] = results[-1] + adapter.scale * linear_in("", low, adapter.up.to(low.dtype))
    return torch.cat(results, -1)


def rotated(x: Tensor, rotation: Rotation | None) -> Tensor:
    if rotation is None:
        return x
    cos, sin, interleaved = rotation
    turning, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    first, second = turning.unflatten(-1, (-1, 2, 1 if interleaved else cos.shape[-1] // 2)).unbind(
        -2
    )
    turned = torch.stack([-second, first], -2).flatten(-3)
    return torch.cat([(turning.float() * cos + turned.float() * sin).to(x.dtype), rest], -1)


def attention_input(
    x: Tensor, norm: Norm | None, layers: Sequence[Layer], heads: Heads, float8: str
) -> tuple[Tensor, ...]:
    packed = projected(normed(x, norm), layers, float8).unflatten(-1, (-1, heads.size))
    query, key, value = packed.split(list(heads.counts), -2)
    rotation = heads.rotation
    if rotation is not None:
        rotation = Rotation(rotation.cos.unsqueeze(-2), rotation.sin.unsqueeze(-2), rotation[2])
    of_query, of_key = heads.norms or (None, None)
    query, key = rotated(normed(query, of_query), rotation), rotated(normed(key, of_key), rotation)
    return query.flatten(-2), key.flatten(-2), value.flatten(-2), x


def ended(x: Tensor, ending: Ending, residual: Tensor | None, float8: str) -> Tensor:
    result = ending.scale * normed(projected(x, [ending.layer], float8), ending.norm)
    return result if residual is None else residual + result


def feed_forward(
    x: Tensor,
    norm: Norm | None,
    first: Sequence[Layer],
    activation: str,
    ending: Ending,
    residual: Tensor | None,
    float8: str,
) -> Tensor:
    pre = projected(normed(x, norm), first, float8)
    [hidden] = recipe_of(key_of(ACTIVATIONS[activation].piece)).reference(pre.float(), [], [])
    return ended(hidden.to(pre.dtype), ending, residual, float8)
