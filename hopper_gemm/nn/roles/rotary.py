"""Which rotation a family's `apply_rotary_pos_emb` is, and that rotation on our kernel."""

import functools
import inspect
import itertools
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopper_gemm.nn.obstacles import is_ordinary
from hopper_gemm.nn.probing import code, numerics
from hopper_gemm.ops.block.parts import Rotation
from hopper_gemm.ops.rows.rope import rope


class Form(NamedTuple):
    interleaved: bool  # pairs are neighbours
    spreads: bool  # it takes each table's first half, and repeats each column for a pair
    is_partial: bool  # it takes tables that are narrower than a head
    keeps_dtype: bool  # it takes fp32 tables for bf16 heads
    is_halved: bool = False  # its tables have one column for each pair, as gpt-oss's do


@functools.cache
def form_of(function: Any, helpers: tuple[Any, ...]) -> Form | None:
    """How `function(q, k, cos, sin)` rotates; or None, if in no way that we know.

    `helpers` are the functions that it calls, such as `rotate_half`. They are for the cache's key.
    """
    if type(function) is FunctionType and not code.is_straight(inspect.unwrap(function)):
        return None
    flags = itertools.product((False, True), repeat=2)
    forms = [Form(interleaved, spreads, False, False) for interleaved, spreads in flags]
    for form in (*forms, forms[0]._replace(is_halved=True)):
        if _rotates_as(function, form, 16):
            is_partial = _rotates_as(function, form, 8)
            q, cos = numerics.samples((1, 1, 1, 16), (1, 1, 8 if form.is_halved else 16))
            dtype = function(q.bfloat16(), q.bfloat16(), cos, cos)[0].dtype
            return form._replace(is_partial=is_partial, keeps_dtype=dtype == torch.bfloat16)
    return None


def _rotates_as(function: Any, form: Form, width: int) -> bool:
    table = 2, 3, width // 2 if form.is_halved else width
    q, k, cos, sin = numerics.samples((2, 4, 3, 16), (2, 2, 3, 16), table, table)

    def stock(q: Tensor, k: Tensor) -> Tensor:
        return torch.cat(function(q, k, cos, sin), 1)

    def known(q: Tensor, k: Tensor) -> Tensor:
        x, tables = torch.cat([q, k], 1), _tables(form, cos[:, None], sin[:, None])
        columns = torch.arange(width)
        is_first = columns % 2 == 0 if form.interleaved else columns < width // 2
        partners = columns ^ 1 if form.interleaved else columns.roll(width // 2)
        turned = torch.where(is_first, -x[..., partners], x[..., partners])
        return torch.cat([x[..., :width] * tables.cos + turned * tables.sin, x[..., width:]], -1)

    try:
        return all(numerics.agree(stock, known, (scale * q, scale * k)) for scale in (1, 1e8))
    except Exception:  # it takes other shapes, or needs a GPU
        return False


def rotation_of(form: Form, tables: Any, tokens: tuple[int, ...], size: int) -> Rotation | None:
    """The rotation by `tables` of (batch, length) heads of this size, if our kernels can do it."""
    if type(tables) not in (tuple, list) or len(tables) != 2 or len(tokens) != 2:
        return None
    cos, sin = tables
    if not is_ordinary(cos) or not is_ordinary(sin):
        return None
    if cos.requires_grad or sin.requires_grad or cos.dim() != 3 or cos.shape != sin.shape:
        return None
    batch, length, columns = cos.shape
    width = 2 * columns if form.is_halved else columns
    if length != tokens[1] or (batch != 1 and batch != tokens[0]) or cos.dtype != sin.dtype:
        return None
    if width != size and not (form.is_partial and 0 < width < size and width % 2 == 0):
        return None
    return _tables(form, cos, sin)


def _tables(form: Form, cos: Tensor, sin: Tensor) -> Rotation:
    if form.is_halved:
        cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
    if form.spreads:
        cos, sin = [
            each[..., : each.shape[-1] // 2].repeat_interleave(2, -1) for each in (cos, sin)
        ]
    return Rotation(cos, sin, form.interleaved)


def rotated(form: Form, q: Any, k: Any, tables: Any) -> tuple[Tensor, Tensor] | None:
    """(batch, heads, length, size) queries and keys after the rotation, if our kernel can do it."""
    if not is_ordinary(q) or not is_ordinary(k) or q.dim() != 4:
        return None
    batch, _, length, size = q.shape
    if k.dim() != 4 or (k.shape[0], k.shape[2], k.shape[3]) != (batch, length, size):
        return None
    rotation = rotation_of(form, tables, (batch, length), size)
    if rotation is None:
        return None
    cos, sin = rotation.cos.unsqueeze(1), rotation.sin.unsqueeze(1)
    return (
        rope(q, cos, sin, interleaved=form.interleaved),
        rope(k, cos, sin, interleaved=form.interleaved),
    )
