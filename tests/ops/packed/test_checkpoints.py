import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from hopper_gemm.ops.packed import chunks
from tests.helpers import ROOT
from tests.ops.packed.weights import Layer, assert_same_weight, in_words, read, values

FP8 = torch.float8_e4m3fn
INTEGERS = ["gptq", "awq", "compressed_tensors"]
LIBRARIES = "auto-gptq", "autoawq", "compressed-tensors", "gptqmodel", "torchao", "transformers"


def makers_cases():
    """What `make_checkpoints.py` has stored."""
    for library in LIBRARIES:
        paths = sorted(ROOT.glob(f"tests/data/checkpoints/{library}-*.safetensors"))
        assert paths, library
        for path in paths:
            with safe_open(path, "pt") as file:
                for name, call in json.loads(file.metadata()["calls"]).items():
                    yield pytest.param(path, name, *call, id=f"{path.stem}-{name}")


def assert_lossless(weight, expected):
    assert torch.equal(values(weight).cpu(), expected)


def mxfp4(*shape):
    blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
    return {"blocks": blocks, "scales": torch.randint(120, 130, shape, dtype=torch.uint8)}


@pytest.mark.parametrize(("path", "name", "method", "keywords"), list(makers_cases()))
def test_a_makers_tensors_give_the_makers_weights(path, name, method, keywords, device):
    stored = load_file(path).items()
    tensors = {key.split(".")[1]: x for key, x in stored if key.startswith(f"{name}.")}
    expected = tensors.pop("expected")
    weight = read(method.removeprefix("from_"), tensors | keywords, device)
    torch.testing.assert_close(weight.dequantize().cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("depth", "group_size"), [(256, 32), (288, 96), (200, 128), (72, 72)])
@pytest.mark.parametrize("kind", INTEGERS)
def test_nothing_is_lost(kind, depth, group_size, dtype, device, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1)
    layer = Layer(40, depth, group_size, dtype=dtype)
    arguments = getattr(layer, kind)()
    if kind == "awq" and group_size == 96:
        arguments["group_size"] = 96
    weight = read(kind, arguments, device)
    assert (weight.format, weight.group_size, weight.dtype) == ("int4", group_size, dtype)
    assert "order" not in weight.state_dict()
    assert_lossless(weight, layer.values())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("depth", "group_size"), [(256, 64), (256, 160), (192, 128), (192, 96)])
@pytest.mark.parametrize("kind", ["gptq", "compressed_tensors"])
def test_activation_order(kind, depth, group_size, bits, device):
    layer = Layer(21, depth, group_size, bits, shuffle=True)
    assert_lossless(read(kind, getattr(layer, kind)(), device), layer.values())


@pytest.mark.parametrize("bits", [4, 8])
def test_gptqs_first_format_is_the_default(bits, device):
    layer = Layer(bits=bits)
    layer.zeros.clamp_(min=1)
    arguments = layer.gptq() | {"qzeros": in_words(layer.zeros.T - 1, bits), "g_idx": None}
    del arguments["checkpoint_format"]
    assert_lossless(read("gptq", arguments, device), layer.values())


@pytest.mark.parametrize("kind", INTEGERS)
def test_zero_points_are_dropped_only_if_all_are_the_middle(kind):
    layer = Layer()
    for zero, is_kept in [(8, False), (7, True)]:
        layer.zeros.fill_(8)[-1, -1] = zero
        weight = read(kind, getattr(layer, kind)())
        assert ("zeros" in weight.state_dict()) == is_kept
        assert_lossless(weight, layer.values())


@pytest.mark.parametrize("kind", [*INTEGERS, "mxfp4"])
def test_a_weight_keeps_nothing_of_its_sources_whatever_their_strides(kind):
    arguments = mxfp4(2, 5, 3) if kind == "mxfp4" else getattr(Layer(shuffle=True), kind)()
    want = read(kind, arguments)
    tensors = {key: x for key, x in arguments.items() if torch.is_tensor(x)}
    views = {key: torch.stack([x, x], -1)[..., 0] for key, x in tensors.items()}
    views = {key: x.requires_grad_(x.is_floating_point()) for key, x in views.items()}
    got = read(kind, arguments | views)
    for key, view in views.items():
        assert torch.equal(view, tensors[key])
        view.detach().zero_()
    assert_same_weight(got, want)
    assert not values(got).requires_grad


@pytest.mark.parametrize("kind", [*INTEGERS, "mxfp4"])
def test_meta_tensors_give_a_meta_weight(kind):
    arguments = mxfp4(5, 3) if kind == "mxfp4" else getattr(Layer(shuffle=True), kind)()
    if kind == "compressed_tensors":
        arguments["weight_shape"] = [24, 256]
    assert repr(read(kind, arguments, "meta")) == repr(read(kind, arguments).to("meta"))


def test_a_group_size_that_the_shapes_leave_open_must_be_given():
    layer = Layer(depth=192, group_size=128)  # or two groups of 96
    with pytest.raises(ValueError, match=r"scales has 2 groups .* Pass the group_size"):
        read("awq", layer.awq())
    assert_lossless(read("awq", layer.awq() | {"group_size": 128}), layer.values())


@pytest.mark.parametrize("group_size", [None, 16])
@pytest.mark.parametrize("kind", INTEGERS)
def test_groups_of_16_are_refused(kind, group_size):
    with pytest.raises(ValueError, match=r"16.* multiple of 32"):
        read(kind, getattr(Layer(group_size=16), kind)() | {"group_size": group_size})


@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_tensors_in_its_other_shapes(bits, device):
    layer, half = Layer(bits=bits), 2 ** (bits - 1)
    for change in (
        {"weight_shape": None, "num_bits": bits},
        {"weight_shape": torch.Size([24, 256])},
        {"weight_g_idx": torch.full((256,), -1)},
        {"weight_zero_point": (layer.zeros - half).char()},
        {"weight": (layer.codes - half).char(), "num_bits": bits},
    ):
        weight = read("compressed_tensors", layer.compressed_tensors() | change, device)
        assert weight.format == f"int{bits}"
        assert_lossless(weight, layer.values())


@pytest.mark.parametrize("dtype", [FP8, torch.int8])
@pytest.mark.parametrize("shape", [(), (1,), (200,), (200, 1), (200, 3), (2, 3)])
def test_compressed_tensors_scales(shape, dtype, device):
    codes, scale = (torch.randn(200, 300) * 20).to(dtype), torch.randn(shape)
    spread = scale[:, None] if len(shape) == 1 else scale
    if shape[1:] == (3,):
        spread = scale.repeat_interleave(128, 1).repeat_interleave(128 if shape[0] == 2 else 1, 0)
        spread = spread[:200, :300]
    zeros = torch.zeros(shape, dtype=dtype)
    arguments = {"weight": codes, "weight_scale": scale, "weight_zero_point": zeros}
    assert_lossless(read("compressed_tensors", arguments, device), codes.float() * spread)


def test_mxfp4_in_its_other_shapes(device, monkeypatch):
    blocks, scales = mxfp4(3, 20, 2).values()
    want = read("mxfp4", {"blocks": blocks, "scales": scales})
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1)
    blocks, scales = blocks.to(device), scales.to(device)
    typed = blocks.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    for own_blocks, own_scales, expected in [
        (blocks.flatten(-2), scales, values(want)),
        (blocks[1], scales[1], values(want)[1]),
        (blocks[1].flatten(-2), scales[1], values(want)[1]),
        (*typed, values(want)),
    ]:
        weight = read("mxfp4", {"blocks": own_blocks, "scales": own_scales}, device)
        assert_lossless(weight, expected)


def good_arguments(kind):
    return mxfp4(24, 4) if kind == "mxfp4" else getattr(Layer(), kind)()


TENSORS = [
    (kind, name)
    for kind in (*INTEGERS, "mxfp4")
    for name, x in good_arguments(kind).items()
    if torch.is_tensor(x)
]
FAULTS = {
    "type": lambda x: "tensor",
    "dtype": lambda x: x.double(),
    "rank": lambda x: x[None, None],
    "scalar": lambda x: x.flatten()[0],
    "rows": lambda x: x[1:],
    "columns": lambda x: x[..., 1:],
}


@pytest.mark.parametrize(
    ("kind", "name", "fault"),
    [
        (*tensor, fault)
        for tensor in TENSORS
        for fault in FAULTS
        if (*tensor, fault) != ("awq", "qweight", "rows")  # that only shortens the last group
    ],
)
def test_a_wrong_tensor_is_named(kind, name, fault):
    arguments = good_arguments(kind)
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        read(kind, arguments | {name: FAULTS[fault](arguments[name])})


NO_OPTIONS = {"weight_zero_point": None, "weight_g_idx": None, "weight_shape": None}
AS_FP8 = NO_OPTIONS | {"weight": torch.ones(24, 256).to(FP8)}
AS_FP4 = NO_OPTIONS | {
    "weight": torch.ones(24, 32).byte(),
    "weight_scale": torch.ones(24, 2).byte(),
}


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"bits": 8}, "qzeros is .* bits=8"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"group_size": 64}, "scales has 2 groups .* groups of 64 makes 4"),
        ("gptq", {"g_idx": torch.arange(256) % 3}, "g_idx does not put 128 columns"),
        ("gptq", {"g_idx": torch.arange(256) // 129}, "g_idx does not put 128 columns"),
        ("gptq", {"scales": torch.full((2, 24), torch.inf)}, "scales holds a NaN"),
        ("gptq", {"qzeros": torch.ones(2, 3, device="meta").int()}, "qzeros is on meta"),
        ("awq", {"scales": torch.full((2, 24), torch.nan)}, "scales holds a NaN"),
        ("awq", {"qweight": torch.ones(24, 32).int()}, "qweight of .* GEMM layout"),
        ("mxfp4", {"scales": torch.full((24, 4), 255).byte()}, "scales holds a NaN"),
        *(
            ("compressed_tensors", change, words)
            for change, words in [
                ({"weight_shape": None}, "Pass weight_shape, or the num_bits"),
                ({"num_bits": 2}, "num_bits is 2"),
                ({"num_bits": 8}, "weight is .* in 8 bits"),
                ({"weight": torch.ones(24, 24).int()}, "weight is .* in 4 or 8 bits"),
                ({"weight": torch.full((24, 256), 8).char(), "num_bits": 4}, "weight holds values"),
                ({"weight_zero_point": torch.full((24, 2), -9).char()}, "zero_point holds values"),
                ({"weight_scale": torch.full((24, 2), torch.nan)}, "weight_scale holds a NaN"),
                (AS_FP8 | {"weight": torch.full((24, 256), torch.nan).to(FP8)}, "weight holds a"),
                (AS_FP8 | {"weight_zero_point": torch.ones(24, 2)}, "zero_point is not all zeros"),
                (AS_FP8 | {"num_bits": 4}, "num_bits is 4, and weight is"),
                (AS_FP4 | {"weight_scale": torch.ones(24, 4).to(FP8)}, "this is NVFP4"),
                (AS_FP4 | {"weight_scale": torch.ones(24, 4).byte()}, "for weight_scale of"),
                (AS_FP4 | {"weight_g_idx": torch.arange(64) % 2}, "weight_g_idx is given"),
                (AS_FP4 | {"group_size": 64}, "mxfp4 has groups of 32"),
            ]
        ),
    ],
)
def test_what_cannot_be_read_is_refused(kind, change, words):
    with pytest.raises(ValueError, match=words):
        read(kind, good_arguments(kind) | change)
