"""The modules, and `convert` on Hugging Face's Llama and GPT-2."""

import copy
import io
import logging

import pytest
import torch
from torch import nn

import hopper_gemm as hg
from hopper_gemm.nn import modules
from tests.helpers import BF16, FORMULAS, assert_as_accurate, assert_same, error
from tests.nn.models import logits_and_gradients, small


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.quick
def test_a_converted_model_is_as_accurate(device, kind):
    stock = small(kind).to(device, BF16)
    ours, wide = hg.nn.convert(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    assert_as_accurate(*map(logits_and_gradients, (ours, stock, wide)))


@pytest.mark.parametrize(("kind", "layers"), [("llama", 15), ("gpt2", 9)])
def test_convert_keeps_parameters_ties_and_keys(kind, layers):
    model = small(kind)
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert hg.nn.convert(model) is model
    report = hg.nn.conversion_report(model)
    assert (len(report.linear), len(report.fused), report.skipped) == (layers, 2, {})
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert list(model.state_dict()) == keys
    small(kind).load_state_dict(model.state_dict())


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_converted_model_pickles_and_compiles(kind):
    model = hg.nn.convert(small(kind))
    want = logits_and_gradients(model)
    file = io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    compiled = torch.compile(loaded, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(logits_and_gradients(compiled), want)


@pytest.mark.parametrize(
    ("kind", "part"), [("llama", "up_proj"), ("llama", "act_fn"), ("gpt2", "c_fc")]
)
def test_a_hook_inside_an_mlp_still_runs(kind, part):
    model = small(kind)
    module = next(module for name, module in model.named_modules() if name.endswith(part))
    module.register_forward_hook(lambda module, inputs, output: output * 3)
    want = logits_and_gradients(model)
    torch.testing.assert_close(logits_and_gradients(hg.nn.convert(model)), want)


def test_what_is_skipped_is_reported_with_its_reason(caplog):
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    parts = {"own": Scaled(8, 8), "wide": nn.Linear(8, 8).double(), "patched": nn.Linear(8, 8)}
    parts["patched"].forward = lambda x: x
    model = nn.ModuleDict({**parts, "mlp": small("llama", hidden_act="tanh").model.layers[0].mlp})
    with caplog.at_level(logging.WARNING):
        report = hg.nn.conversion_report(hg.nn.convert(model))
    reasons = {"own": "subclass", "wide": "float64", "patched": "replaced", "mlp": "Tanh"}
    assert list(report.skipped) == list(reasons) and len(report.linear) == 3
    for name, reason in reasons.items():
        assert reason in report.skipped[name] and reason in caplog.text


def test_linear_has_pytorchs_state_dict(device):
    stock, ours = nn.Linear(40, 24, device=device), hg.nn.Linear(40, 24, device=device)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(3, 40, device=device)
    torch.testing.assert_close(ours(x), stock(x))


@pytest.mark.parametrize(("activation", "bias"), [("swiglu", False), ("geglu", True)])
def test_gated_mlp(device, monkeypatch, activation, bias):
    module = hg.nn.GatedMLP(256, 712, activation=activation, bias=bias, device=device, dtype=BF16)
    x = torch.randn(2, 260, 256, device=device).to(BF16)

    def theirs(module, x):
        gate, up = (nn.Linear.forward(layer, x) for layer in (module.gate_proj, module.up_proj))
        return nn.Linear.forward(module.down_proj, FORMULAS[activation](torch.cat([gate, up], -1)))

    def run(function, module, x):
        result = function(module, x.requires_grad_())
        return [result.detach(), *torch.autograd.grad(result.sum(), [x, *module.parameters()])]

    monkeypatch.delattr(modules, "linear_in")  # the layers are not called one by one
    wide = run(theirs, copy.deepcopy(module).double(), x.double())
    ours, stock = run(type(module).__call__, module, x), run(theirs, module, x)
    assert_as_accurate(ours, stock, wide)
    with torch.no_grad():
        assert error(module(x), wide[0]) <= 2 * error(stock[0], wide[0])


def test_a_frozen_first_layer_leaves_the_seconds_gradient():
    module, x = hg.nn.GatedMLP(16, 24), torch.randn(5, 16)
    [want] = torch.autograd.grad(module(x).sum(), module.down_proj.weight)
    module.requires_grad_(False).down_proj.requires_grad_()
    module(x).sum().backward()
    assert_same(module.down_proj.weight.grad, want)
