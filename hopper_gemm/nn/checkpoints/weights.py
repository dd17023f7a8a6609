"""The weight of one layer, or those of one layer's experts, from a checkpoint's tensors."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hopper_gemm.gemm.packed import Packed
from hopper_gemm.nn.checkpoints.folder import Tensors
from hopper_gemm.nn.checkpoints.settings import AWQ, GPTQ, Settings
from hopper_gemm.nn.packed.experts import PREFIXES, with_gates_first
from hopper_gemm.nn.probing.experts_probe import WEIGHTS
from hopper_gemm.ops.packed import joining, saving
from hopper_gemm.ops.packed.weight import PackedWeight
from hopper_gemm.plan.integers import ceil_div

# A tensor that only a quantised layer has, for each kind.
_MARKS = ("header", "codes", "qweight", "weight_packed", "weight_scale", "weight_scale_inv")
_EXPERT_LAYERS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_MXFP4_BLOCKS = ("gate_up_proj_blocks", "down_proj_blocks")
_MISMATCH = "Use the config.json that was saved with these tensors."

Shape = Sequence[int]


def read_layer(tensors: Tensors, settings: Settings, path: str, shape: Shape) -> Packed | None:
    """None if it is dense. `path` starts its tensors' names, and `shape` is (out, in)."""
    mark = next((name for name in _MARKS if path + name in tensors), None)
    if mark is None:
        return None
    where = tensors.spelling(path + mark)
    if mark in ("header", "codes"):
        weight = _read_ours(tensors, path)
    elif mark == "qweight":
        weight = _read_words(tensors, settings, path, shape)
    else:
        weight = _read_scaled(tensors, settings, path, shape)
    check_shape(where, weight.shape, shape)
    return weight


def read_experts(tensors: Tensors, settings: Settings, path: str, experts: Any) -> list[Packed]:
    """Both weights, with the gates first; or none, if they are dense."""
    stock = [getattr(experts, name) for name in WEIGHTS]
    shapes = [(x.mT if experts.is_transposed else x).shape for x in stock]
    is_ours, names = has_our_experts(tensors, path), [path + name for name in _MXFP4_BLOCKS]
    if is_ours:
        names = [f"{path}{prefix}codes" for prefix in PREFIXES]
        weights = [_read_ours(tensors, path + prefix) for prefix in PREFIXES]
    elif any(name in tensors for name in names):
        weights = [_read_mxfp4(tensors, name) for name in names]
    else:
        return _read_each_expert(tensors, settings, path, shapes[1])
    for name, weight, shape in zip(names, weights, shapes, strict=True):
        check_shape(name, weight.shape, shape)
    if not is_ours and experts._wiring.interleaved:
        weights[0] = with_gates_first(weights[0])
    return weights


def has_our_experts(tensors: Tensors, path: str) -> bool:
    return any(f"{path}{prefix}codes" in tensors for prefix in PREFIXES)


def expert_layers(tensors: Tensors, path: str) -> tuple[str, ...]:
    """The names of an expert's gate, up and down layers, if each expert has tensors of its own."""
    for names in _EXPERT_LAYERS:
        if any(f"{path}0.{x}.{key}" in tensors for x in names for key in ("weight", *_MARKS)):
            return names
    return ()


def check_shape(name: str, shape: Shape, wanted: Shape) -> None:
    if tuple(shape) != tuple(wanted):
        raise ValueError(
            f"{name} holds a tensor of {tuple(shape)}, and the model needs {tuple(wanted)}. "
            f"{_MISMATCH}"
        )


def _read_each_expert(tensors: Tensors, settings: Settings, path: str, down: Shape) -> list[Packed]:
    count, width, hidden = down
    names, found = expert_layers(tensors, path), {}
    for index in range(count if names else 0):
        for name, shape in zip(names, [(hidden, width)] * 2 + [(width, hidden)], strict=True):
            layer = f"{path}{index}.{name}."
            found[layer] = read_layer(tensors, settings, layer, shape)
    parts = [weight for weight in found.values() if weight is not None]
    if not parts:
        return []
    for layer, weight in found.items():
        if weight is None:
            raise ValueError(
                f"{layer[:-1]} is missing or dense, and other experts of its layer are quantised. "
                "Use a whole checkpoint, in which all of them are."
            )
    with _naming(path[:-1]):
        pairs = [joining.cat(pair) for pair in zip(parts[::3], parts[1::3], strict=True)]
        return [joining.stack(pairs), joining.stack(parts[2::3])]


def _read_ours(tensors: Tensors, prefix: str) -> Packed:
    names = [prefix + key for key in ("zeros", "order") if prefix + key in tensors]
    names += [prefix + key for key in ("header", "codes", "scales")]
    return saving.load({name: tensors.take(name) for name in names}, prefix)


def _read_mxfp4(tensors: Tensors, name: str) -> Packed:
    blocks, scales = tensors.take(name), tensors.take(name.removesuffix("blocks") + "scales")
    with _naming(name):
        return PackedWeight.from_mxfp4(blocks, scales)._packed


def _read_words(tensors: Tensors, settings: Settings, path: str, shape: Shape) -> Packed:
    """GPTQ and AWQ give their tensors the same names."""
    if settings.method not in (GPTQ, AWQ):
        raise ValueError(
            f"{tensors.folder} has {path}qweight, and does not say whether that is GPTQ or AWQ. "
            "Add its quantize_config.json, or the quantization_config of its config.json."
        )
    qweight, qzeros, scales = (tensors.take(path + x) for x in ("qweight", "qzeros", "scales"))
    g_idx, size = _optional(tensors, settings, path, "g_idx"), settings.group_size
    with _naming(path[:-1]):
        if settings.method == AWQ:
            return PackedWeight.from_awq(qweight, qzeros, scales, group_size=size)._packed
        bits = settings.bits or 32 * len(qweight) // shape[1]
        options: Any = {"bits": bits, "group_size": size, "checkpoint_format": settings.layout}
        return PackedWeight.from_gptq(qweight, qzeros, scales, g_idx, **options)._packed


def _read_scaled(tensors: Tensors, settings: Settings, path: str, shape: Shape) -> Packed:
    """compressed-tensors, and FP8, whose `weight_scale_inv` multiplies too, despite its name."""

    def either(first: str, second: str) -> Tensor:
        return tensors.take(path + (first if path + first in tensors else second))

    is_packed = f"{path}weight_packed" in tensors or f"{path}weight_shape" in tensors
    weight = tensors.take(path + ("weight_packed" if is_packed else "weight"))
    scale, size = either("weight_scale_inv", "weight_scale"), settings.group_size
    zero_point, g_idx, sizes = (
        _optional(tensors, settings, path, f"weight_{name}")
        for name in ("zero_point", "g_idx", "shape")
    )
    if scale.dtype is torch.float8_e8m0fnu and weight.dtype is not torch.uint8:
        scale = scale.float()
    with _naming(path[:-1]):
        if settings.block is not None and zero_point is None:
            (rows, size), blocks = settings.block, tuple(map(ceil_div, shape, settings.block))
            check_shape(f"its scale for each block of {rows} x {size}", scale.shape, blocks)
            scale = scale.repeat_interleave(rows, 0)[: shape[0]]
        given = weight, scale, zero_point, g_idx, list(shape) if sizes is None else sizes
        options: Any = {"num_bits": settings.bits, "group_size": size}
        return PackedWeight.from_compressed_tensors(*given, **options)._packed


def _optional(tensors: Tensors, settings: Settings, path: str, name: str) -> Tensor | None:
    """A tensor that a layer may lack, unless the settings say that it has one."""
    return tensors.take(path + name) if name in settings.needs else tensors.take_any(path + name)


@contextlib.contextmanager
def _naming(layer: str) -> Iterator[None]:
    """The readers name only a tensor's last part."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"in the checkpoint's {layer}, {error}") from None
