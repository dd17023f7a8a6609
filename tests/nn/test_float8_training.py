import copy

import pytest
import torch
from torch import nn

import hopper_gemm as hg
from tests.helpers import BF16, FP32, assert_same, error
from tests.nn.models import logits_and_gradients, small

# Of x and the weight; and then of both operands of the weight's gradient.
RECIPES = {
    "tile": ((256, 256), (256, 256), (256, 256)),
    "block": ((1, 128), (128, 128), (1, 128)),
    "row": ((1, None), (1, None), (1, None)),
    "token": ((1, None), (1, None), (256, 256)),
}


def rounded(x, block):
    """What a matrix stands for once it has been quantised."""
    data, scales = hg.quantize(x.detach().cpu(), block=block)
    rows, cols = (side or size for side, size in zip(block, x.shape, strict=True))
    each = scales.repeat_interleave(rows, 0).repeat_interleave(cols, 1)
    return (data.double() * each[: x.shape[0], : x.shape[1]]).to(x.device)


@pytest.mark.parametrize("recipe", RECIPES)
def test_all_three_products_are_of_quantised_operands(device, recipe):
    of_x, of_weight, of_both = RECIPES[recipe]
    layer = hg.nn.Float8Linear(272, 400, device=device, dtype=BF16, recipe=recipe)
    x = torch.randn(3, 111, 272, device=device).to(BF16).requires_grad_()  # any number of tokens
    upstream = torch.randn(3, 111, 400, device=device).to(BF16)
    result = layer(x)
    result.backward(upstream)
    rows, grad = x.flatten(0, 1), upstream.flatten(0, 1)
    pairs = [
        (result, rounded(rows, of_x) @ rounded(layer.weight, of_weight).T + layer.bias),
        (x.grad, rounded(grad, of_x) @ rounded(layer.weight.T, of_weight).T),
        (layer.weight.grad, rounded(grad.T, of_both) @ rounded(rows.T, of_both).T),
        (layer.bias.grad, grad.double().sum(0)),
    ]
    for got, want in pairs:  # FP8 itself costs ten times this
        assert got.dtype == BF16 and error(got.detach().view_as(want), want.detach()) < 3e-3


@pytest.mark.parametrize("shape", [(32,), (0, 32), (2, 0, 32), (1, 32)], ids=str)
def test_a_vector_or_no_tokens(shape):
    stock, ours = nn.Linear(32, 48), hg.nn.Float8Linear(32, 48)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(shape, requires_grad=True)
    for layer in (stock, ours):
        layer(x).sum().backward()
    torch.testing.assert_close(ours(x), stock(x), rtol=0, atol=0.1)
    torch.testing.assert_close(ours.weight.grad, stock.weight.grad, rtol=0.07, atol=0)


def test_a_weight_gradient_accumulates_in_an_fp32_buffer():
    layer, x = hg.nn.Float8Linear(32, 48), torch.randn(300, 32)
    [want] = torch.autograd.grad(layer(x).sum(), layer.weight)
    layer.weight_grad = torch.ones(48, 32)
    layer(x).sum().backward()
    assert_same(layer.weight_grad, want + 1)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_converted_model_is_near_the_stock_one(device, kind):
    stock = small(kind).to(device, BF16)
    ours = hg.nn.convert(copy.deepcopy(stock), float8=True)
    assert type(ours.lm_head) is hg.nn.Linear and len(hg.nn.conversion_report(ours).fused) == 2
    assert list(ours.state_dict()) == list(stock.state_dict())
    pairs = zip(logits_and_gradients(ours), logits_and_gradients(stock), strict=True)
    errors = [error(got, want.double()) for got, want in pairs]
    assert 0.02 < max(errors) < 0.2


def test_it_compiles_whole_under_autocast(device):
    model = hg.nn.convert(nn.Sequential(hg.nn.GatedMLP(64, 176), nn.Linear(64, 64)), float8="tile")
    assert type(model[1]) is hg.nn.Float8Linear
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model.to(device), fullgraph=True, dynamic=True, backend=backend)
    for tokens in (48, 80):
        x, results = torch.randn(2, tokens, 64, device=device), []
        for function in (compiled, model):
            with torch.autocast(device, BF16):
                y = function(x)
            results.append([y, *torch.autograd.grad(y.sum(), list(model.parameters()))])
        assert results[0][1].dtype == FP32
        torch.testing.assert_close(*results, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("spoiler", [3.0, 1e6, torch.inf, torch.nan])
def test_by_default_a_tokens_result_depends_on_no_other_token(device, spoiler):
    model = nn.Sequential(nn.Linear(256, 256), hg.nn.GatedMLP(256, 384))
    layer = hg.nn.Float8Linear(256, 256)
    x = torch.randn(2, 150, 256, device=device).to(BF16)
    spoilt = x.clone()
    spoilt[:, -1] *= spoiler
    for module in (hg.nn.convert(model, float8=True), layer):
        module.to(device, BF16)
        assert_same(module(spoilt)[:, :-1], module(x)[:, :-1])


def test_an_unknown_recipe_changes_nothing():
    model = nn.Linear(8, 8)
    with pytest.raises(ValueError, match=r"float8 is 'tensor'.*'tile'"):
        hg.nn.convert(model, float8="tensor")
    assert type(model) is nn.Linear


def test_a_router_stays_out_of_fp8():
    layers = {name: torch.nn.Linear(16, 16) for name in ("router", "gate", "up")}
    model = hg.nn.convert(torch.nn.ModuleDict(layers), float8=True)
    assert hg.nn.conversion_report(model).float8 == ["gate", "up"]
    model["experts"] = torch.nn.ModuleList()
    assert hg.nn.conversion_report(hg.nn.convert(hg.nn.revert(model), float8=True)).float8 == ["up"]
