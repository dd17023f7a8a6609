"""Gives a converted skeleton the tensors of its checkpoint."""

import logging
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from hopper_gemm.nn.checkpoints import skeleton, weights
from hopper_gemm.nn.checkpoints.folder import Tensors
from hopper_gemm.nn.checkpoints.settings import Settings
from hopper_gemm.nn.classes import packed_classes
from hopper_gemm.nn.layers import features
from hopper_gemm.nn.packed import packing
from hopper_gemm.nn.packed.holder import Holder
from hopper_gemm.nn.probing.experts_probe import BIASES, WEIGHTS
from hopper_gemm.nn.roles.experts import Experts

# The last parts of the names of what quantises activations and cached keys, which we do not do.
_OF_ACTIVATIONS = ("input_", "output_", "activation_", "q_", "k_", "v_", "kv_")
_OF_QUANTISATION = ("scale", "zero", "g_idx", "qweight", "packed", "codes", "blocks")

_logger = logging.getLogger("hopper_gemm")


def fill(model: Any, tensors: Tensors, settings: Settings) -> None:
    tensors.rename(skeleton.namer(model))
    classes = packed_classes(model)
    for name, module in model.named_modules():
        if type(module) in classes:
            _pack_layer(module, f"{name}.", tensors, settings, classes)
        elif isinstance(module, Experts):
            _pack_experts(module, f"{name}.", tensors, settings)
    _fill_dense(model, tensors)
    _check_leftovers(model, tensors)
    packing.settle(model)


def _pack_layer(layer: Any, path: str, tensors: Tensors, settings: Settings, classes: Any) -> None:
    inputs, outputs = features(layer)
    weight = weights.read_layer(tensors, settings, path, (outputs, inputs))
    if weight is None:
        return
    dtype = layer.weight.dtype
    packing.install(layer, [weight._replace(dtype=dtype)], classes)
    # AutoGPTQ once saved a bias for every layer, of zeros where the model has none.
    if layer.bias is None and (bias := tensors.take_any(f"{path}bias")) is not None and bias.any():
        weights.check_shape(f"{path}bias", bias.shape, (outputs,))
        layer.bias = nn.Parameter(bias.to(dtype))


def _pack_experts(module: Any, path: str, tensors: Tensors, settings: Settings) -> None:
    is_ours = weights.has_our_experts(tensors, path)
    if not (packed := weights.read_experts(tensors, settings, path, module)):
        return
    dtype = module.down_proj.dtype
    if module.has_bias and not is_ours:  # `install` changes their names and their order
        for name in BIASES:
            _assign(module, name, _dense(tensors, path + name, getattr(module, name)), dtype)
    packing.install(module, [weight._replace(dtype=dtype) for weight in packed], {})


def _fill_dense(model: Any, tensors: Tensors) -> None:
    """Tied names take one tensor, unless the checkpoint has different ones for them."""
    ties, blanks = defaultdict(list), {}
    parameters = model.named_parameters(remove_duplicate=False)
    for name, blank in (*parameters, *model.named_buffers(remove_duplicate=False)):
        if blank.is_meta:
            ties[id(blank)].append(name)
            blanks[name] = blank
    for names in ties.values():
        shared = None
        for name in sorted(names, key=lambda name: name not in tensors):
            owner, _, key = name.rpartition(".")
            module, blank = model.get_submodule(owner), blanks[name]
            dtype = skeleton.dtype_of(model, name, blank)
            if shared is None or name in tensors:
                value = _dense(tensors, name, blank).to(dtype)
                if shared is None or not torch.equal(value, shared):
                    own = _assign(module, key, value, dtype)
                    shared = own if shared is None else shared
                    continue
            setattr(module, key, shared)


def _assign(module: nn.Module, key: str, value: Tensor, dtype: torch.dtype) -> Tensor:
    blank, value = getattr(module, key), value.to(dtype)
    if isinstance(blank, nn.Parameter):
        value = nn.Parameter(value, blank.requires_grad)
    setattr(module, key, value)
    return value


def _dense(tensors: Tensors, name: str, blank: Tensor) -> Tensor:
    owner, _, key = name.rpartition(".")
    layers = weights.expert_layers(tensors, f"{owner}.") if key in WEIGHTS else ()
    if name not in tensors and layers:  # each expert has its own
        layers = layers[:2] if key == WEIGHTS[0] else layers[2:]
        part = blank[0].chunk(len(layers))[0]
        names = [f"{owner}.{index}.{x}.weight" for index in range(len(blank)) for x in layers]
        return torch.stack([_dense(tensors, x, part) for x in names]).view(blank.shape)
    spelling, value = tensors.spelling(name), tensors.take(name)
    if blank.is_floating_point() and (value.itemsize < 2 or not value.is_floating_point()):
        raise ValueError(
            f"{spelling} is {value.dtype}, and either has no scales or is in a module that cannot "
            "be packed. Use a whole checkpoint, in which only layers and experts are quantised."
        )
    weights.check_shape(spelling, value.shape, blank.shape)
    return value


def _check_leftovers(model: Any, tensors: Tensors) -> None:
    """One that is part of the quantisation would have changed the weights."""
    packed = {name for name, module in model.named_modules() if isinstance(module, Holder)}
    unused = []
    for name in tensors:
        owner, _, key = name.rpartition(".")
        is_quantising = any(word in key for word in _OF_QUANTISATION)
        if (is_quantising and key.startswith(_OF_ACTIVATIONS)) or skeleton.is_spare(model, name):
            continue
        if is_quantising or owner in packed:
            raise ValueError(
                f"{tensors.folder} has the tensor {tensors.spelling(name)}, for which the model of "
                f"its config.json has no place. Use a checkpoint of that model, without it."
            )
        unused.append(tensors.spelling(name))
    if unused:
        count = len(unused)
        _logger.warning("hopper-gemm: %d tensors were not used, such as %s", count, unused[0])
