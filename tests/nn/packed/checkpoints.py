"""Writes small checkpoints in the makers' layouts, from random codes and scales."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

E4M3 = torch.float8_e4m3fn
_QUANTISED = re.compile(r"(.*\.(?:\w+_proj(?:_\w+)?|w[123]))\.weight")
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def words(codes, bits):
    """Along the last axis, with the first code in the lowest bits."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def integers(shape, bits, group_size, groups=None):
    """Codes, scales, zero points, and what they mean. `groups` has each column's."""
    codes = torch.randint(2**bits, shape)
    by_group = shape[0], shape[1] // group_size
    scales = ((1 + torch.rand(by_group)) / 2 ** (bits + 4)).half()
    zeros = torch.randint(1, 2**bits, by_group)
    groups = torch.arange(shape[1]) // group_size if groups is None else groups
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(shape, bits=4, offset=1, is_shuffled=False):
    groups = torch.arange(shape[1]) // 64
    if is_shuffled:  # alike for the layers on one input, as calibration makes it
        groups = groups[torch.randperm(shape[1], generator=torch.Generator().manual_seed(0))]
    codes, scales, zeros, meant = integers(shape, bits, 64, groups)
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - offset, bits)}
    return tensors | {"scales": scales.T, "g_idx": groups.int()}, meant


def awq(shape):
    def interleaved(x):
        return words(x.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, scales, zeros, meant = integers(shape, 4, 64)
    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, meant


def compressed(shape):
    codes, scales, zeros, meant = integers(shape, 4, 64)
    tensors = {"weight_packed": words(codes, 4), "weight_zero_point": words(zeros.T, 4).T}
    return tensors | {"weight_scale": scales, "weight_shape": torch.tensor(shape)}, meant


def fp8(shape, block=None):
    """With a scale for each block; or for each row, and one for the activations."""
    rows, cols = block or (1, shape[1])
    weight = torch.randn(shape).to(E4M3)
    scales = (1 + torch.rand(-(-shape[0] // rows), -(-shape[1] // cols))) / 64
    meant = weight.float() * torch.kron(scales, torch.ones(rows, cols))[: shape[0], : shape[1]]
    if block:
        return {"weight": weight, "weight_scale_inv": scales}, meant
    return {"weight": weight, "weight_scale": scales, "input_scale": torch.ones(1)}, meant


def mxfp4(shape):
    """Of experts, as (experts, out, in)."""
    codes = torch.randint(16, (*shape[:2], shape[2] // 32, 32), dtype=torch.uint8)
    scales = torch.randint(119, 122, codes.shape[:-1], dtype=torch.uint8)
    meant = torch.cat([_E2M1, -_E2M1])[codes.long()] * (scales[..., None] - 127.0).exp2()
    return {"blocks": codes[..., ::2] | codes[..., 1::2] << 4, "scales": scales}, meant.flatten(2)


def write(folder, model, quantise, settings, ignore="$^"):
    """Saves a quantised checkpoint, and returns the stock model that it means."""
    model.save_pretrained(folder)
    path = folder / "model.safetensors"
    dense, tensors = {key: x.clone() for key, x in load_file(path).items()}, {}
    for key, weight in dense.items():
        if quantise is mxfp4 and key.endswith("_proj"):
            parts, meant = mxfp4(weight.mT.shape)
            tensors |= {f"{key}_{name}": x for name, x in parts.items()}
            weight.copy_(meant.mT)
        elif (
            quantise is not mxfp4
            and (match := _QUANTISED.fullmatch(key))
            and not re.search(ignore, key)
        ):
            parts, meant = quantise(weight.shape)
            tensors |= {f"{match[1]}.{name}": x.contiguous() for name, x in parts.items()}
            weight.copy_(meant)
        else:
            tensors[key] = weight
    save_file(dense, path, {"format": "pt"})
    stock = type(model).from_pretrained(folder)
    path.unlink()  # which the stock model may have mapped
    save_file(tensors, path)
    edit_json(folder / "config.json", quantization_config=settings)
    return stock


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    """None takes a tensor out."""
    path = folder / "model.safetensors"
    tensors = load_file(path) | changes
    path.unlink()
    save_file({key: x for key, x in tensors.items() if x is not None}, path)
