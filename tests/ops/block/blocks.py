"""Blocks of random parts, run by our ops and by their definition in PyTorch."""

from typing import NamedTuple

import torch
from torch.nn import functional

from hopper_gemm.ops.block.attention import attention_input, attention_output
from hopper_gemm.ops.block.feed_forward import feed_forward
from hopper_gemm.ops.block.parts import Adapter, Ending, Heads, Layer, Norm, Rotation

WIDTH, INNER = 256, 384
ACTIVATIONS = {
    "swiglu": lambda x: functional.silu(x[..., :INNER]) * x[..., INNER:],
    "geglu_tanh": lambda x: functional.gelu(x[..., :INNER], approximate="tanh") * x[..., INNER:],
    "gelu": functional.gelu,
    "relu2": lambda x: x.relu().square(),
}


class Kind(NamedTuple):
    """What sets a block apart from Llama's."""

    head: int = 128
    turning: int | None = None  # of each head's elements; by default all
    interleaved: bool = False
    norms: str = "before"  # "after", "both" or ""
    head_norms: bool = False
    offset: float = 0.0
    biases: bool = False
    packed: bool = False  # one weight for Q, K and V, and one for the gate and its partner
    transposed: bool = False  # the weights are column-major
    activation: str = "swiglu"
    scale: float = 1.0
    ranks: tuple[int, ...] = (0,) * 7  # of each layer's adapter
    dropout: float = 0.0


KINDS = {
    "llama": Kind(),
    "qwen2": Kind(head=64, biases=True),
    "qwen3": Kind(head_norms=True),
    "gemma3": Kind(norms="both", head_norms=True, offset=1.0, activation="geglu_tanh"),
    "phi3": Kind(head=96, packed=True),
    "olmo2": Kind(norms="after", turning=0),
    "granite": Kind(scale=0.22, interleaved=True),
    "gpt2": Kind(norms="", turning=0, biases=True, packed=True, transposed=True, activation="gelu"),
    "partly turned": Kind(head=80, turning=20, head_norms=True, biases=True, activation="relu2"),
    "lora": Kind(ranks=(16,) * 7),
    "some lora": Kind(ranks=(4, 0, 8, 0, 0, 8, 0)),
    "lora with dropout": Kind(ranks=(8,) * 7, dropout=0.25),
}


class Block(NamedTuple):
    norms: tuple  # before attention, and before the MLP
    qkv: tuple
    heads: Heads
    attended: Ending
    first: tuple
    activation: str
    ending: Ending


def new_block(kind, tokens, new):
    """`new(*shape, deviation, mean)` makes a parameter. With adapters, only they are trained."""

    def layer(rows, cols, rank, has_bias=kind.biases):
        weight = new(cols, rows).T if kind.transposed else new(rows, cols)
        weight = weight if not any(kind.ranks) else weight.detach()
        adapter = Adapter(new(rank, cols), new(rows, rank), 2.0, kind.dropout) if rank else None
        return Layer(weight, new(rows) if has_bias else None, adapter)

    def norm(width, is_there):
        weight = new(width, mean=1 - kind.offset)
        return (
            Norm(weight.detach() if any(kind.ranks) else weight, 1e-5, kind.offset)
            if is_there
            else None
        )

    counts = (4, 2, 2) if kind.head < 128 else (2, 1, 1)
    widths = [count * kind.head for count in counts]
    inner = [INNER] * (2 if "glu" in kind.activation else 1)
    if kind.packed:
        widths, inner = [sum(widths)], [sum(inner)]
    before, after = kind.norms in ("before", "both"), kind.norms in ("after", "both")
    angles = 30 * new(1, tokens, kind.head if kind.turning is None else kind.turning).detach()
    rotation = Rotation(angles.cos(), angles.sin(), kind.interleaved) if kind.turning != 0 else None
    head_norms = (norm(kind.head, True), norm(kind.head, True)) if kind.head_norms else None
    return Block(
        (norm(WIDTH, before), norm(WIDTH, before)),
        tuple(layer(width, WIDTH, rank) for width, rank in zip(widths, kind.ranks, strict=False)),
        Heads(kind.head, counts, head_norms, rotation),
        Ending(layer(WIDTH, counts[0] * kind.head, kind.ranks[3]), norm(WIDTH, after), kind.scale),
        tuple(layer(n, WIDTH, rank) for n, rank in zip(inner, kind.ranks[4:], strict=False)),
        kind.activation,
        Ending(layer(WIDTH, INNER, kind.ranks[6]), norm(WIDTH, after), kind.scale),
    )


def mix(query, key, value):
    """Stands for attention. It has a second derivative everywhere, and calls no GEMM."""
    return query * key.tile(2).tanh() + value.tile(2)


def ours(block, x, float8=""):
    *qkv, x = attention_input(x, block.norms[0], block.qkv, block.heads, float8)
    x = attention_output(mix(*qkv), block.attended, x, float8)
    return feed_forward(x, block.norms[1], block.first, block.activation, block.ending, x, float8)


def defined(block, x):
    heads = block.heads
    packed = _layers(_norm(x, block.norms[0]), block.qkv).unflatten(-1, (-1, heads.size))
    query, key, value = packed.split(heads.counts, -2)
    query, key = map(_norm, (query, key), heads.norms or (None, None))
    qkv = _rotated(query, heads.rotation), _rotated(key, heads.rotation), value
    x = x + _ended(mix(*(each.flatten(-2) for each in qkv)), block.attended)
    hidden = ACTIVATIONS[block.activation](_layers(_norm(x, block.norms[1]), block.first))
    return x + _ended(hidden, block.ending)


def _norm(x, norm):
    if norm is None:
        return x
    return functional.rms_norm(x, x.shape[-1:], eps=norm.eps) * (norm.offset + norm.weight)


def _layers(x, layers):
    results = []
    for weight, bias, adapter in layers:
        results.append(functional.linear(x, weight, bias))
        if adapter is not None:
            dropped = x
            if adapter.dropout:  # the same draw as ours
                like = torch.empty(x.shape, device=x.device, dtype=weight.dtype)
                dropped = x * torch.bernoulli(like, 1 - adapter.dropout) / (1 - adapter.dropout)
            results[-1] = results[-1] + adapter.scale * (dropped @ adapter.down.T @ adapter.up.T)
    return torch.cat(results, -1)


def _rotated(x, rotation):
    if rotation is None:
        return x
    cos, sin = rotation.cos[:, :, None], rotation.sin[:, :, None]
    turning, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if rotation.interleaved:
        turned = torch.stack([-turning[..., 1::2], turning[..., ::2]], -1).flatten(-2)
    else:
        first, second = turning.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return torch.cat([turning * cos + turned * sin, rest], -1)


def _ended(x, ending):
    return ending.scale * _norm(_layers(x, [ending.layer]), ending.norm)
