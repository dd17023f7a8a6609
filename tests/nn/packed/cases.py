"""Small packed models, and stock ones with the same values."""

import copy

import torch
from torch import nn

import hopper_gemm as hg
from tests.nn import families


def build(family, **changes):
    """With one layer, wherever the family's config allows."""
    settings = (families.FAMILIES | families.MIXTURES)[family][1]
    if "layer_types" not in settings and "no_rope_layers" not in settings:
        changes = {"n_layer" if family == "gpt2" else "num_hidden_layers": 1} | changes
    return families.build(family, **changes)


def pair(family, weights="int4", dtype=torch.float32, device="cpu", skip=None, **options):
    """A stock model whose weights are rounded and frozen; and one that `convert` has packed."""
    stock = build(family).to(device, dtype)
    ours = hg.nn.convert(copy.deepcopy(stock), weights=weights, skip=skip, **options)
    for name in hg.nn.conversion_report(ours).packed:
        module = stock.get_submodule(name)
        is_transposed = getattr(module, "is_transposed", hasattr(module, "nf"))
        for key, weight in module.named_parameters():
            if "bias" not in key:
                weight.requires_grad_(False)
                upright = weight.mT if is_transposed else weight
                packed = hg.quantize_weight(upright, weights, group_size=options.get("group_size"))
                upright.copy_(packed.dequantize())
    return stock, ours


@torch.no_grad()
def logits(model):
    return model(**families.batch(model) | {"labels": None}).logits


def snapshot(model):
    """All that a failed call must leave as it was."""
    tensors = {
        name: x.flatten().view(torch.uint8).tolist() for name, x in model.state_dict().items()
    }
    return tensors, [type(module) for module in model.modules()]


def layers(dtype=torch.float32):
    return nn.Sequential(nn.Linear(256, 40), nn.ReLU(), nn.Linear(40, 8, False)).to(dtype)
