"""A packed model's state dict."""

import pytest
import torch

import hopper_gemm as hg
from tests.helpers import assert_same
from tests.nn.packed.cases import build, layers, logits, snapshot

pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.cardless


def other_than(family):
    model = build(family)
    for weight in model.parameters():
        weight.data.normal_()
    return hg.nn.convert(model, weights="int4")


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gpt_oss"])
def test_it_goes_through_safetensors_and_loads_in_place(family, tmp_path):
    model, other = hg.nn.convert(build(family), weights="int4"), other_than(family)
    addresses = [x.data_ptr() for x in other.buffers()]
    safetensors.save_model(model, tmp_path / "model.safetensors")
    safetensors.load_model(other, tmp_path / "model.safetensors")
    assert_same(logits(other), logits(model))
    assert [x.data_ptr() for x in other.buffers()] == addresses


def test_a_layers_keys_are_those_of_a_packed_weight():
    model = layers()
    want = hg.quantize_weight(model[0].weight, "int4").dequantize()
    state = hg.nn.convert(model, weights="int4").state_dict()
    assert_same(hg.PackedWeight.from_state_dict(state, "0.").dequantize(), want)


def test_a_weight_with_other_tensors_takes_the_place_of_the_old():
    model, weight = hg.nn.convert(layers(), weights="int4"), torch.randn(40, 256).half()
    packed = hg.quantize_weight(weight, "int4", zero_points=False)
    state = {f"0.{key}": x for key, x in packed.state_dict().items()}
    assert "2.codes" in model.load_state_dict(state, strict=False).missing_keys
    want = packed.dequantize(torch.float32)
    state["0.codes"].zero_()
    assert_same(model[0].weight.dequantize(), want)


def state_of(weights="int4", **options):
    return hg.nn.convert(layers(), weights=weights, **options).state_dict()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.pop("2.scales"), "2.scales is missing"),
        (lambda state: state["2.scales"].fill_(torch.nan), "2.scales holds a NaN"),
        (lambda state: state["2.header"].add_(1), "2.header has version 2"),
        (lambda state: state.update({"2.codes": state["2.codes"][:4]}), r"2.codes is .*\(4, 40\)"),
        (lambda state: state.update({"2.weight": torch.ones(8, 40)}), "2.weight is dense"),
        (lambda state: state.update({"0.bias": torch.ones(3)}), r"0.bias is \(3,\)"),
        (lambda state: state.update(state_of(group_size=64)), "0.codes is int4 .* groups of 64"),
    ],
)
def test_a_bad_state_dict_leaves_the_model_as_it_was(spoil, message):
    model, state = hg.nn.convert(layers(), weights="int4"), state_of()
    before = snapshot(model)
    spoil(state)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state)
    assert snapshot(model) == before
