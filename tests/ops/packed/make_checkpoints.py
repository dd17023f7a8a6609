"""Has another library pack some tiny layers, and dequantise them, for `tests/data/checkpoints`.

    pip install --no-deps gptqmodel  # and what it then fails to import
    python tests/ops/packed/make_checkpoints.py gptqmodel

A file has `<case>.<argument>` and `<case>.expected`, and in its metadata each case's call.
"""

import importlib.metadata
import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parents[2] / "data/checkpoints"


def skip_init(package):
    """Its `__init__` imports models that today's transformers lacks. Its layers need none."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def on_a_grid(depth, bits, g_idx, zeros):
    """A layer of 32 outputs that its packer will not round, with its scales and zero points."""
    shape = 32, int(g_idx.max()) + 1
    scales = (torch.randint(1, 8, shape) / 256).half()
    zeros = torch.tensor(zeros)[torch.randint(len(zeros), shape)]
    layer = torch.nn.Linear(depth, 32, bias=False, dtype=torch.float16)
    layer.weight.data = (torch.randint(2**bits, (32, depth)) - zeros[:, g_idx]) * scales[:, g_idx]
    return layer, scales, zeros


def group_indices(depth, group_size, is_shuffled=False):
    return (torch.randperm(depth) if is_shuffled else torch.arange(depth)).int() // group_size


def gptq_tensors(layer):
    return {key: getattr(layer, key).clone() for key in ("qweight", "qzeros", "scales", "g_idx")}


def auto_gptq():
    skip_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    for name, bits, depth, group_size, is_shuffled, zeros in [
        ("symmetric", 4, 64, 32, False, [8]),
        ("order_and_short_group", 4, 96, 64, True, range(1, 16)),
        ("int8", 8, 64, 32, False, range(1, 256)),
    ]:
        g_idx = group_indices(depth, group_size, is_shuffled)
        dense, scales, zeros = on_a_grid(depth, bits, g_idx, zeros)
        layer = QuantLinear(bits, group_size, depth, 32, bias=False)
        layer.pack(dense, scales, zeros.float(), g_idx)
        expected = layer(torch.eye(depth).half()).T
        assert torch.equal(expected, dense.weight)
        yield name, "from_gptq", gptq_tensors(layer), {"bits": bits}, expected


def gptqmodel():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for name, bits, checkpoint_format, is_shuffled in [
        ("borrows", 4, "gptq", False),
        ("int8_borrows", 8, "gptq", False),
        ("v2_order", 4, "gptq_v2", True),
    ]:
        g_idx = group_indices(64, 32, is_shuffled)
        dense, scales, zeros = on_a_grid(64, bits, g_idx, [0, 1, 6, 2**bits - 1])
        layer = TorchLinear(bits, 32, False, is_shuffled, 64, 32)
        layer.pack_original(dense, scales, zeros.float(), g_idx)
        expected = layer.dequantize_weight().T
        assert torch.equal(expected, dense.weight)
        if checkpoint_format == "gptq":
            config = SimpleNamespace(bits=bits, pack_dtype=torch.int32)
            convert_gptq_v2_to_v1_format_module(layer, config)
        keywords = {"bits": bits, "checkpoint_format": checkpoint_format}
        yield name, "from_gptq", gptq_tensors(layer), keywords, expected


def autoawq():
    skip_init("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    dense, scales, zeros = on_a_grid(64, 4, group_indices(64, 32), [0, 3, 8, 15])
    layer = WQLinear_GEMM.from_linear(dense, 4, 32, scales=scales.T, zeros=zeros.T)
    tensors = {key: getattr(layer, key) for key in ("qweight", "qzeros", "scales")}
    expected = dequantize_gemm(*tensors.values(), 4, 32).T
    assert torch.equal(expected, dense.weight)
    yield "gemm", "from_awq", tensors, {}, expected


def compressed_tensors():
    from compressed_tensors import compressors
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    if importlib.metadata.version("compressed-tensors").startswith("0.13."):
        yield from compressed_tensors_with_order()
        return
    words, bare = compressors.PackedQuantizationCompressor, compressors.NaiveQuantizationCompressor
    groups, row = {"strategy": "group", "group_size": 32}, {"strategy": "channel"}
    skewed, fp8 = {"symmetric": False}, {"num_bits": 8, "type": "float"}
    blocks = {"strategy": "block", "block_structure": [128, 128]}
    mxfp4 = {"num_bits": 4, "type": "float", "scale_dtype": torch.uint8}
    for name, compressor, shape, scales_shape, config in [
        ("int4", words, (10, 64), (10, 2), {"num_bits": 4} | groups),
        ("int4_zeros", words, (10, 64), (10, 2), {"num_bits": 4} | groups | skewed),
        ("int4_odd_row", words, (10, 37), (10, 1), {"num_bits": 4} | row | skewed),
        ("int8_words", words, (10, 64), (10, 2), {"num_bits": 8} | groups | skewed),
        ("int8_bare", bare, (10, 40), (10, 1), {"num_bits": 8} | row | skewed),
        ("fp8_tensor", bare, (10, 40), (1,), fp8 | {"strategy": "tensor"}),
        ("fp8_row", bare, (10, 40), (10, 1), fp8 | row),
        ("fp8_tall_blocks", bare, (130, 8), (2, 1), fp8 | blocks),
        ("fp8_wide_blocks", bare, (4, 192), (1, 2), fp8 | blocks),
        ("mxfp4", compressors.MXFP4PackedCompressor, (10, 64), (10, 2), mxfp4 | groups),
    ]:
        scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**config))
        scale = torch.randint(-4, 0, scales_shape).exp2() if name == "mxfp4" else None
        scale = torch.rand(scales_shape) / 8 + 0.1 if scale is None else scale
        spread = 0.5 if config["num_bits"] == 4 else 8
        state = {"weight": (torch.randn(shape) * spread).bfloat16()}
        state["weight_scale"] = scale.bfloat16()
        if not scheme.weights.symmetric:
            state["weight_zero_point"] = torch.randint(-8, 8, scales_shape, dtype=torch.int8)
        tensors = compressor.compress(state, scheme)
        expected = compressor.decompress(tensors, scheme)["weight"]
        tensors = {key.removesuffix("_packed"): x for key, x in tensors.items()}
        yield name, "from_compressed_tensors", tensors, {}, expected


def compressed_tensors_with_order():
    """Later releases have no `weight_g_idx`."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    config = QuantizationArgs(num_bits=4, strategy="group", group_size=32, actorder="group")
    compressor = PackedQuantizationCompressor()
    weight, scale = torch.randn(10, 96).bfloat16(), (torch.rand(10, 3) / 4 + 0.2).bfloat16()
    tensors = {"weight_scale": scale, "weight_g_idx": group_indices(96, 32, is_shuffled=True)}
    tensors |= compressor.compress_weight(weight, scale, config, g_idx=tensors["weight_g_idx"])
    expected = compressor.decompress_weight(tensors, config)
    tensors["weight"] = tensors.pop("weight_packed")
    yield "order", "from_compressed_tensors", tensors, {}, expected


def torchao():
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    weight = (torch.randn(10, 64) * torch.rand(10, 1)).bfloat16()
    packed = MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32)
    tensors = {"blocks": packed.qdata, "scales": packed.scale.view(torch.uint8).view(10, 2)}
    yield "flat", "from_mxfp4", tensors, {}, packed.dequantize(torch.bfloat16)


def transformers():
    """It has no packer for the CPU, so the bytes are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (2, 6, 2, 16), dtype=torch.uint8)
    scales = torch.randint(115, 130, (2, 6, 2), dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks, scales).mT
    yield "gpt_oss", "from_mxfp4", {"blocks": blocks, "scales": scales}, {}, expected


def main(library):
    makers = auto_gptq, gptqmodel, autoawq, compressed_tensors, torchao, transformers
    [cases] = (x for x in makers if x.__name__ == library.replace("-", "_"))
    torch.manual_seed(0)
    stored, calls = {}, {}
    for name, method, tensors, keywords, expected in cases():
        calls[name] = [method, keywords]
        for key, tensor in (tensors | {"expected": expected}).items():
            stored[f"{name}.{key}"] = tensor.detach().contiguous()
    path = FOLDER / f"{library}-{importlib.metadata.version(library)}.safetensors"
    save_file(stored, path, {"calls": json.dumps(calls)})


if __name__ == "__main__":
    main(sys.argv[1])
