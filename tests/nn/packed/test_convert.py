"""`convert(weights=...)` and `revert`: what is packed, what is refused, and how it moves."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm.nn.packed import packing
from tests.helpers import BF16, assert_same
from tests.nn import families
from tests.nn.packed.cases import build, layers, logits, pair, snapshot

pytest.importorskip("transformers")
pytestmark = pytest.mark.cardless


@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "mxfp4"])
def test_a_layer_multiplies_by_its_rounded_weight(format):
    layer, x = nn.Linear(256, 40, dtype=BF16), torch.randn(3, 5, 256, dtype=BF16)
    want = hg.linear(x, hg.quantize_weight(layer.weight, format), layer.bias)
    hg.nn.convert(layer, weights=format)
    assert_same(layer(x), want)
    assert layer.weight.format == format and format in repr(layer)
    assert [name for name, _ in layer.named_parameters()] == ["bias"]


def test_each_dense_weight_is_freed_before_the_next_is_packed(monkeypatch):
    model, alive, round_weight = build("mixtral", num_hidden_layers=2), [], packing.round_weight
    storages = [
        weakref.ref(x.untyped_storage()) for n, x in model.named_parameters() if "proj" in n
    ]

    def counting(*arguments):
        alive.append(sum(storage() is not None for storage in storages))
        return round_weight(*arguments)

    monkeypatch.setattr(packing, "round_weight", counting)
    gc.disable()
    try:
        hg.nn.convert(model, weights="int4")
        assert not any(storage() for storage in storages)
    finally:
        gc.enable()
    assert alive == [12, 11, 10, 9, 8, 8, 6, 5, 4, 3, 2, 2]  # an experts' two go together


def test_heads_routers_and_what_is_skipped_stay_dense():
    model = hg.nn.convert(build("gpt_oss"), weights="int8", skip="o_proj")
    report = hg.nn.conversion_report(model)
    names = [name.removeprefix("model.layers.0.") for name in report.packed]
    assert names == ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.experts"]
    assert set(report.packed) | {"lm_head"} == {*report.linear, *report.experts}
    assert "4 layers packed" in str(report) and not report.float8


def test_a_weight_that_is_tied_to_a_dense_one_stays_dense():
    model = nn.ModuleList([nn.Embedding(64, 64), *(nn.Linear(64, 64) for _ in range(3))])
    model[1].weight, model[3].weight = model[0].weight, model[2].weight
    hg.nn.convert(model, weights="int4")
    assert (
        hg.nn.conversion_report(model).packed == ["2", "3"] and model[1].weight is model[0].weight
    )


def test_a_second_convert_packs_the_rest_and_leaves_packed_layers_alone():
    model = hg.nn.convert(layers(), weights="int4", skip="2")
    assert hg.nn.conversion_report(hg.nn.convert(model, float8=True)).float8 == ["2"]
    hg.nn.convert(model, weights="int8")
    assert [model[0].weight.format, model[2].weight.format] == ["int4", "int8"]
    assert not hg.nn.conversion_report(model).float8


@pytest.mark.parametrize(
    ("options", "spoil", "message"),
    [
        ({"weights": "int3"}, None, "weights is 'int3'. Use one of"),
        ({"weights": ["int4"]}, None, "Use one of"),
        ({"group_size": 64}, None, "Add weights="),
        ({"weights": "int4", "group_size": 48}, None, "group_size is 48"),
        ({"weights": "int4", "group_size": "64"}, None, "Pass an int"),
        ({"weights": "mxfp4", "group_size": 64}, None, "groups of 32"),
        ({"weights": "int4", "float8": True}, None, "Drop one"),
        ({"weights": "int4", "skip": "head"}, None, "matches no module"),
        ({"weights": "fp8"}, lambda x: x.weight.data[3].fill_(torch.inf), "2 cannot .* infinity"),
        ({"weights": "fp8"}, nn.Module.double, "2 cannot .*float64.* skip"),
    ],
)
def test_a_mistake_changes_nothing(options, spoil, message):
    model = layers()
    if spoil:
        spoil(model[2])
    before = snapshot(model)
    with pytest.raises((TypeError, ValueError), match=message):
        hg.nn.convert(model, **options)
    assert snapshot(model) == before


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gpt_oss"])
def test_revert_gives_the_stock_model_with_dequantised_weights(family):
    stock, ours = pair(family)
    hg.nn.revert(ours)
    assert snapshot(ours) == snapshot(stock) and list(ours.state_dict()) == list(stock.state_dict())
    assert all(x.requires_grad and x.is_contiguous() for x in ours.parameters())
    assert b"hopper_gemm" not in pickle.dumps(ours)


def test_a_cast_changes_the_dtype_of_the_results_and_no_scale():
    model, x = hg.nn.convert(layers(), weights="int4"), torch.randn(3, 256)
    scales, want = model[0].scales.clone(), model(x)
    got = model.half()(x.half())
    assert got.dtype is model[0].weight.dtype is torch.float16
    torch.testing.assert_close(got.float(), want, atol=5e-3, rtol=0)
    assert_same(model.type(torch.float64)[0].scales, scales)
    assert "float64" in hg.nn.conversion_report(model).skipped["0"]
    torch.testing.assert_close(model(x.double()).float(), want, atol=1e-3, rtol=0)
    assert model.to("meta")[0].weight.device.type == "meta"


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss"])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_weights(family, copied):
    model = hg.nn.convert(build(family), weights="int4")
    other, want = copied(model), logits(model)
    hg.nn.revert(model)
    assert_same(logits(other), want)
    with pytest.raises(RuntimeError, match="Nothing was loaded"):
        other.load_state_dict(model.state_dict())


def test_other_code_can_read_a_packed_weight_and_cannot_change_it():
    layer, x = hg.nn.convert(nn.Linear(64, 8, False), weights="int8"), torch.randn(3, 64)
    for got in (functional.linear(x, layer.weight), (layer.weight @ x.T).T, torch.vmap(layer)(x)):
        torch.testing.assert_close(got, layer(x))
    assert_same(hg.linear(x, pickle.loads(pickle.dumps(layer.weight))), layer(x))
    for change in (nn.init.normal_, lambda w: w.data, lambda w: w.mul_(2), torch.zero_):
        with pytest.raises((RuntimeError, AttributeError), match="revert"):
            change(layer.weight)


def test_pytorchs_encoder_layer_leaves_its_fast_path():
    model, x = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).eval(), torch.randn(2, 5, 64)
    with torch.no_grad():
        got = hg.nn.convert(model, weights="int4")(x)
        torch.testing.assert_close(got, hg.nn.revert(model)(x))


def test_experts_that_cannot_run_as_moe_run_their_own_code():
    stock, ours = pair("gpt_oss")
    for model in (stock, ours):
        model.model.layers[0].mlp.experts.limit = 0.1
    assert (
        "limit has changed"
        in hg.nn.conversion_report(ours).unconverted["model.layers.0.mlp.experts"]
    )
    families.assert_near([logits(ours)], [logits(stock)])


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_model_that_was_made_in_inference_mode(family):
    stock = pair(family)[0]
    with torch.inference_mode():
        ours = hg.nn.convert(build(family), weights="int4")
        families.assert_near([logits(ours)], [logits(stock)])
        families.assert_near([logits(hg.nn.revert(ours))], [logits(stock)])
