import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import PackedWeight
from tests.ops.packed.weights import (
    KINDS,
    Layer,
    assert_same_weight,
    quantized,
    read,
    values,
    with_order,
)


def ones(*shape, format="int4", dtype=None, device=None, **keywords):
    return hg.quantize_weight(torch.ones(shape, dtype=dtype, device=device), format, **keywords)


def test_what_it_says_of_itself():
    weight = with_order(count=24, depth=256)
    assert repr(weight) == (
        "PackedWeight('int4', shape=(24, 256), group_size=128, zero_points=True, "
        "activation_order=True, dtype=torch.float16, device='cpu')"
    )
    assert weight.nbytes == 24 * 128 + 2 * 32 * (2 + 1) + 256 * 4


@pytest.mark.parametrize("name", ["format", "shape", "group_size", "dtype", "device", "other"])
def test_it_is_immutable(name):
    with pytest.raises(AttributeError):
        setattr(ones(2, 64), name, 1)


def test_the_constructor_points_to_the_ways_to_make_one():
    with pytest.raises(TypeError, match=r"from a Tensor\. Call quantize_weight"):
        PackedWeight(torch.ones(2, 64))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float32, torch.float64])
def test_dequantize(dtype, device):
    layer = Layer(shuffle=True)
    got = read("gptq", layer.gptq(), device).dequantize(dtype)
    assert got.is_contiguous()
    torch.testing.assert_close(got.cpu(), layer.values().to(dtype or torch.half), rtol=0, atol=0)


def test_moving(device):
    weight = with_order()
    moved = weight.cuda() if device == "cuda" else weight.to("meta")
    assert {x.device for key, x in moved.state_dict().items() if key != "header"} == {moved.device}
    assert moved.device != weight.device and moved.to(moved.device) is moved
    assert_same_weight(weight.to(device).cpu(), weight)


def test_dtypes_and_devices_are_not_confused():
    with pytest.raises(TypeError, match=r"device is torch.float16.*dequantize"):
        ones(2, 64).to(torch.float16)
    for dtype in (torch.int8, "cpu"):
        with pytest.raises(TypeError, match="dtype is"):
            ones(2, 64).dequantize(dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_joining_commutes_with_quantising(kind, device):
    weight = torch.randn(3, 37, 200, device=device).bfloat16()
    whole = quantized(weight, kind)
    assert_same_weight(PackedWeight.stack(quantized(x, kind) for x in weight), whole)
    parts = [quantized(x, kind) for x in weight.split([5, 0, 32], -2)]
    assert_same_weight(PackedWeight.cat(parts), whole)


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_weights_with_and_without_zero_points_join(format, device):
    weight = torch.randn(5, 64, device=device)
    parts = [hg.quantize_weight(weight, format, zero_points=x) for x in (False, True)]
    dense = [values(x) for x in parts]
    assert torch.equal(values(PackedWeight.cat(parts)), torch.cat(dense))
    assert torch.equal(values(PackedWeight.stack(parts)), torch.stack(dense))


def test_joining_weights_with_an_activation_order(device):
    gate, up = Layer(shuffle=True), Layer(count=8)
    plain = read("gptq", up.gptq(), device)
    up.g_idx = gate.g_idx.clone()
    parts = [read("gptq", x.gptq(), device) for x in (gate, up)]
    joined = values(PackedWeight.cat(parts)).cpu()
    assert torch.equal(joined, torch.cat([gate.values(), up.values()]))
    for other in (plain, with_order(device)):
        with pytest.raises(ValueError, match=r"weights\[1\] .* different activation orders"):
            PackedWeight.cat([other, parts[0]])
    with pytest.raises(ValueError, match=r"weights\[0\] has an activation order"):
        PackedWeight.stack([parts[1], plain])


def test_an_order_that_is_the_identity_is_dropped_from_experts():
    plain = ones(4, 64)
    ordered = PackedWeight(plain._packed._replace(order=torch.arange(64).int()))
    assert_same_weight(PackedWeight.stack([ordered, plain]), ones(2, 4, 64))


@pytest.mark.parametrize("join", [PackedWeight.stack, PackedWeight.cat])
@pytest.mark.parametrize(
    ("other", "words"),
    [
        (ones(4, 256, format="int8", group_size=128), "format int8"),
        (ones(4, 384), "384"),
        (ones(2, 4, 256), r"\(2, "),
        (ones(4, 256, group_size=32), "group size 32"),
        (ones(4, 256, dtype=torch.float16), "dtype torch.float16"),
        (ones(4, 256, device="meta"), "device meta"),
    ],
)
def test_weights_that_differ_do_not_join(join, other, words):
    with pytest.raises(ValueError, match=rf"weights\[1\] has the .*{words}"):
        join([ones(4, 256), other])


@pytest.mark.parametrize(
    ("weights", "error", "words"),
    [
        ([], ValueError, "weights is empty"),
        (ones(4, 64), TypeError, "weights is a PackedWeight"),
        ([ones(4, 64), torch.ones(4, 64)], TypeError, r"weights\[1\] is a Tensor"),
        ([ones(4, 64), ones(5, 64)], ValueError, r"weights\[1\] has the shape \(5, 64\)"),
        ([ones(2, 4, 64)], ValueError, "Stack matrices"),
    ],
)
def test_what_does_not_stack(weights, error, words):
    with pytest.raises(error, match=words):
        PackedWeight.stack(weights)


def test_it_compiles_as_an_argument_and_in_a_closure(device):
    closed = with_order(device, count=16, depth=64, group_size=32)

    def function(x, weight):
        dense = weight.dequantize()[:1, : weight.shape[0]]
        return hg.linear(x, weight), hg.linear(x, closed), dense

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    x = torch.randn(3, 64, device=device).half()
    for kind, count in [("int4", 16), ("int4", 16), ("int4", 32), ("mxfp4", 16)]:
        weight = quantized(torch.randn(count, 64, device=device).half(), kind)
        torch.testing.assert_close(compiled(x, weight), function(x, weight), rtol=0, atol=0)
