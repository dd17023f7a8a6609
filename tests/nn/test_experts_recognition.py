"""Which experts run as `moe`, which keep their own code, and what the report says of those."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation

import hopper_gemm as hg
from tests.helpers import BF16
from tests.nn.families import assert_near, watch

COUNT, WIDTH, DEPTH = 4, 32, 16


def experts_of(gate=None, activation=nn.SiLU, factor=1, **flags):
    """A family of our own, with the loop that `transformers` would have."""

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn, self.steepness, self.bound = COUNT, activation(), 1.3, 2
            self.gate_up_proj = nn.Parameter(torch.randn(COUNT, 2 * DEPTH, WIDTH) / 4)
            self.down_proj = nn.Parameter(torch.randn(COUNT, WIDTH, DEPTH) / 4)

        def forward(self, hidden_states, top_k_index, top_k_weights):
            total = 0
            for index in range(self.num_experts):
                hidden = self._apply_gate(hidden_states @ self.gate_up_proj[index].T)
                share = (top_k_weights * (top_k_index == index)).sum(1, keepdim=True)
                total = total + factor * share * (hidden @ self.down_proj[index].T)
            return total

    if gate:
        Experts._apply_gate = lambda self, x: gate(self, *x.chunk(2, -1))
    config = types.SimpleNamespace(_experts_implementation="eager")
    return use_experts_implementation(**flags)(Experts)(config)


def clamped(self, gate, up):
    gate, up = gate.clamp(max=self.bound), up.clamp(-self.bound, self.bound)
    return gate * (self.steepness * gate).sigmoid() * (up + 1)


def results(experts, ids_below=COUNT):
    torch.manual_seed(1)
    like = next(experts.parameters())
    x, weights = (torch.randn(12, n).to(like).requires_grad_() for n in (WIDTH, 2))
    ids = torch.arange(24, device=like.device).view(12, 2) % ids_below
    result = experts(x, ids, top_k_weights=weights)
    leaves = x, weights, *experts.parameters()
    return [result, *torch.autograd.grad(result.square().sum(), leaves)]


def outcome(stock, ours, monkeypatch):
    """Holds one against the other. Returns the report's reason, which must fit what ran."""
    calls = watch(monkeypatch)
    assert_near(results(ours), results(stock))
    report = hg.nn.conversion_report(ours)
    assert calls["moe"] == len(report.experts) == ("" not in report.unconverted)
    return report.unconverted.get("", "")


KNOWN = {
    "swiglu": {},
    "geglu": {"activation": nn.GELU},
    "geglu_tanh": {"activation": lambda: nn.GELU("tanh")},
    "a function": {"gate": lambda self, gate, up: functional.silu(gate) * up},
    "other constants": {"gate": clamped},
}
UNKNOWN = {
    "relu": ({"activation": nn.ReLU}, "its gate is not one"),
    "mish": ({"activation": nn.Mish}, "Mish, has no fused form"),
    "the halves swapped": ({"gate": lambda self, a, b: self.act_fn(b) * a}, "its gate is not one"),
    "a far clamp": (
        {"gate": lambda self, gate, up: self.act_fn(gate) * up.clamp(max=6e4)},
        "its gate is not one",
    ),
    "another gradient": (
        {"gate": lambda self, gate, up: gate * gate.sigmoid().detach() * up},
        "its gate is not one",
    ),
    "a gate with a weight": (
        {"gate": lambda self, gate, up: self.act_fn(gate) * up * self.down_proj[0, 0, 0]},
        "reads its down_proj",
    ),
    "a loop that does more": ({"factor": 1.01}, "its forward computes more"),
    "no gate": ({"has_gate": False}, "it has no gate"),
}


@pytest.mark.parametrize("name", KNOWN)
def test_a_known_gate_is_fused(device, monkeypatch, name):
    stock = experts_of(**KNOWN[name]).to(device)
    assert outcome(stock, hg.nn.convert(copy.deepcopy(stock)), monkeypatch) == ""


@pytest.mark.parametrize("name", UNKNOWN)
def test_anything_else_keeps_its_code(monkeypatch, name):
    options, reason = UNKNOWN[name]
    stock = experts_of(**options)
    ours = hg.nn.convert(copy.deepcopy(stock))
    assert type(ours) is type(stock) and reason in outcome(stock, ours, monkeypatch)


def setting(name, value):
    return lambda experts: setattr(experts, name, value)


def doubling(module):
    module.register_forward_hook(lambda module, args, result: 2 * result)


CHANGES = {
    "a hook on the experts": (doubling, ""),
    "a parametrization": (
        lambda x: parametrize.register_parametrization(x, "down_proj", nn.Tanh()),
        "",
    ),
    "a hook on the activation": (lambda x: doubling(x.act_fn), "its act_fn has a hook"),
    "another activation": (setting("act_fn", nn.GELU()), "its act_fn has changed"),
    "another gate": (setting("_apply_gate", lambda x: x[:, ::2]), "its gate has been replaced"),
    "a norm": (setting("has_post_expert_norm", True), "a norm after each expert"),
    "float64": (nn.Module.double, "torch.float64"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_is_followed(monkeypatch, name):
    (change, reason), stock = CHANGES[name], experts_of()
    ours = hg.nn.convert(copy.deepcopy(stock))
    change(stock), change(ours)
    found = outcome(stock, ours, monkeypatch)
    assert reason in found and bool(found) == bool(reason)


def test_a_changed_constant_or_class_is_followed(monkeypatch):
    stock = experts_of(clamped)
    ours = hg.nn.convert(copy.deepcopy(stock))
    stock.bound = ours.bound = 0.5
    assert outcome(stock, ours, monkeypatch) == "its bound has changed since convert"
    stock.bound = ours.bound = 2
    type(stock)._apply_gate = lambda self, x: x[:, ::2]
    assert outcome(stock, ours, monkeypatch) == "its stock code has been patched"


def test_a_function_that_the_user_has_registered_goes_on_running(monkeypatch):
    stock = experts_of()
    loop = type(stock).forward.__wrapped__
    mine = {"mine": lambda *args, **kwargs: 2 * loop(*args, **kwargs)}
    ours = hg.nn.convert(copy.deepcopy(stock))
    monkeypatch.setattr(
        ExpertsInterface, "_global_mapping", ExpertsInterface._global_mapping | mine
    )
    stock.config._experts_implementation = ours.config._experts_implementation = "mine"
    assert "the implementation mine" in outcome(stock, ours, monkeypatch)
    ours.config._experts_implementation = "hopper_gemm"
    with pytest.raises(ValueError, match=r"experts_implementation is .* call hopper_gemm"):
        results(ours)


def test_quantised_weights_are_left_alone():
    experts = experts_of()
    experts.down_proj = nn.Parameter(experts.down_proj.to(torch.float8_e4m3fn))
    assert "down_proj is quantised" in hg.nn.conversion_report(experts).unconverted[""]
    assert type(experts) is type(hg.nn.convert(copy.deepcopy(experts)))


def test_the_probe_runs_no_hook_and_draws_no_random_number():
    experts, seen = experts_of(), []
    experts.act_fn.register_forward_hook(lambda *_: seen.append(1))
    state, stock = torch.get_rng_state(), type(experts)
    assert type(hg.nn.convert(experts)) is not stock
    assert not seen and torch.equal(state, torch.get_rng_state())


def test_the_id_of_another_ranks_expert_is_dropped(device, monkeypatch):
    stock = experts_of().to(device)
    ours, calls = hg.nn.convert(copy.deepcopy(stock)), watch(monkeypatch)
    assert_near(results(ours, COUNT + 1), results(stock, COUNT + 1))
    assert calls["moe"] == 1


def test_an_input_that_moe_would_refuse_is_the_stock_codes(monkeypatch):
    stock = experts_of()
    stock.config._experts_implementation = "grouped_mm"  # which casts it to the weights' dtype
    ours, calls = hg.nn.convert(copy.deepcopy(stock)), watch(monkeypatch)
    inputs = torch.randn(3, WIDTH, dtype=BF16), torch.arange(3)[:, None], torch.rand(3, 1)
    assert torch.equal(ours(*inputs), stock(*inputs)) and not calls
