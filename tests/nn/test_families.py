"""Each family's blocks are fused, and compute what the stock ones do."""

import copy
import io

import pytest
import torch
import transformers

import hopper_gemm as hg
from tests.helpers import BF16, assert_same, run_python
from tests.nn.families import (
    CAUSAL,
    FAMILIES,
    assert_near,
    assert_within_twice_the_error,
    batch,
    build,
    pair,
    results,
    step,
    watch,
)

ENDING, MLP = "attention_output residual", "feed_forward norm residual"
LLAMA = {"attention_input norm rope": 2, ENDING: 2, MLP: 2, "normalize": 1}
QWEN3 = {"attention_input norm head_norms rope": 2, ENDING: 2, MLP: 2, "normalize": 1}
POST_NORMS = {"attention_output post_norm residual": 2, "normalize": 1}
GEMMA2 = POST_NORMS | {"feed_forward norm post_norm residual": 2}
LAYER_NORMS = {ENDING: 2, "feed_forward residual": 2}
# The calls of a model with two layers, where they are not Llama's.
CALLS = {
    "qwen3": QWEN3,
    "gemma2": GEMMA2 | {"attention_input norm rope": 2},
    "gemma3": GEMMA2 | {"attention_input norm head_norms rope": 2},
    "olmo2": POST_NORMS
    | {"attention_input": 2, "normalize": 5, "rope": 4, "feed_forward post_norm residual": 2},
    "smollm3": LLAMA | {"attention_input norm rope": 1, "attention_input norm": 1},
    "gpt2": LAYER_NORMS | {"attention_output": 2},
    "gpt_neox": LAYER_NORMS | {"attention_output": 2, "rope": 4},
    "bert": LAYER_NORMS | {"attention_input": 2},
    "vit": LAYER_NORMS | {"attention_input": 2},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_fused_and_as_accurate(device, monkeypatch, family):
    stock = build(family).to(device, BF16)
    ours = hg.nn.convert(copy.deepcopy(stock), fuse_loss=family in CAUSAL)
    assert_within_twice_the_error(*map(results, (ours, stock, copy.deepcopy(stock).float())))

    calls = watch(monkeypatch)
    step(ours)
    assert calls.pop("linear_cross_entropy", 0) == (family in CAUSAL)
    assert calls == CALLS.get(family, LLAMA)
    report = hg.nn.conversion_report(ours)
    assert (len(report.fused), len(report.attention), report.skipped) == (2, 2, {})
    assert len(report.blocks) == (6 if family == "bert" else 2)
    assert report.losses == [""] * (family in CAUSAL)
    assert list(report.unfused) == ["cls.predictions.transform"] * (family == "bert")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_the_stock_one_in_fp32_and_after_revert(family):
    stock, ours = pair(family, fuse_loss=family in CAUSAL)
    want = results(stock)
    assert_near(results(ours), want)
    assert list(ours.state_dict()) == list(stock.state_dict())
    for mine, theirs in zip(ours.modules(), stock.modules(), strict=True):
        assert type(mine).__name__ == type(theirs).__name__ and isinstance(mine, type(theirs))
    for mine, theirs in zip(hg.nn.revert(ours).modules(), stock.modules(), strict=True):
        assert type(mine) is type(theirs) and vars(mine).keys() == vars(theirs).keys()
    assert_same(results(ours), want)


YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
VARIANTS = {
    "interleaved and partial": ("GlmForCausalLM", {}, LLAMA),
    "interleaved": ("Ernie4_5ForCausalLM", {}, LLAMA),
    "scaled frequencies": ("llama", {"rope_parameters": YARN}, LLAMA),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}, LLAMA),
    "an odd head": ("qwen3", {"head_dim": 40}, QWEN3),
    "eager attention": ("gemma2", {"attn_implementation": "eager"}, CALLS["gemma2"]),
    "in sequence": ("gpt_neox", {"use_parallel_residual": False}, CALLS["gpt_neox"]),
    "one norm for both": (
        "CohereForCausalLM",
        {},
        {"attention_input rope": 2, ENDING: 2, "feed_forward residual": 2},
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_fused(monkeypatch, name):
    family, changes, expected = VARIANTS[name]
    stock, ours = pair(family, **changes)
    calls = watch(monkeypatch)
    assert_near(step(ours), step(stock))
    assert calls == expected


@pytest.mark.parametrize("family", CAUSAL)
def test_generation_with_a_cache_and_padding(family):
    def scores(model):
        inputs = {name: x.flip(1) for name, x in batch(model, 10).items() if name != "labels"}
        flags = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        return model.eval().generate(**inputs, min_new_tokens=3, max_new_tokens=3, **flags).logits

    stock, ours = pair(family, fuse_loss=True)
    assert_near(scores(ours), scores(stock))


def test_packed_sequences():
    stock, ours = pair("llama", fuse_loss=True, use_cache=False)
    places = torch.stack([torch.arange(24) % 10, torch.arange(24) % 7])
    packed = {"position_ids": places, "attention_mask": None}
    assert_near(step(ours, **packed), step(stock, **packed))


@pytest.mark.parametrize("family", ["gpt2", "bert", "phi3"])
def test_dropout_draws_the_stock_masks(family):
    rates = {"hidden_dropout_prob": 0.2} if family == "bert" else {"resid_pdrop": 0.2}
    steps = [(torch.manual_seed(0), step(model))[1] for model in pair(family, **rates)]
    assert_near(*steps)


@pytest.mark.parametrize("family", ["llama", "gemma3", "olmo2", "gpt2"])
@pytest.mark.parametrize("weights", ["fp32", "bf16 with fp32 norms"])
def test_autocast_keeps_the_stock_dtypes(device, family, weights):
    stock = build(family).to(device)
    if weights != "fp32":
        for weight in stock.parameters():
            weight.data = weight.data.to(BF16) if weight.dim() > 1 else weight.data
    ours = hg.nn.convert(copy.deepcopy(stock), fuse_loss=True)

    def run(model, is_enabled=True):
        call = torch.autocast(device, BF16, is_enabled)(model.__call__)
        states = call(**batch(model), output_hidden_states=True).hidden_states
        return [*(x.detach() for x in states), *step(model, call)]

    assert_within_twice_the_error(run(ours), run(stock), run(copy.deepcopy(stock).float(), False))


@pytest.mark.parametrize("family", ["gemma2", "olmo2"])
def test_fp32_norms_with_bf16_activations_and_no_autocast(family):
    stock = build(family)
    for weight in stock.parameters():
        weight.data = weight.data.to(BF16) if weight.dim() > 1 else weight.data
    ours = hg.nn.convert(copy.deepcopy(stock))
    assert_within_twice_the_error(*map(results, (ours, stock, copy.deepcopy(stock).float())))


@pytest.mark.parametrize("family", ["qwen3", "bert"])
def test_copies_and_saved_models(tmp_path, family):
    stock, ours = pair(family, fuse_loss=family in CAUSAL)
    want, file = step(ours), io.BytesIO()
    torch.save(ours, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (copy.deepcopy(ours), loaded):
        assert hg.nn.conversion_report(other) == hg.nn.conversion_report(ours)
        assert_same(step(other), want)

    ours.save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).architectures == [FAMILIES[family][0]]
    loaded = type(stock).from_pretrained(tmp_path)
    assert_same(step(loaded), step(stock))
    assert not hg.nn.conversion_report(loaded).linear


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["gemma3", "phi3", "gpt_neox", "bert"])
def test_a_family_compiles_to_one_graph(family):
    torch._dynamo.reset()
    stock, ours = pair(family, fuse_loss=family in CAUSAL)
    ours(**batch(ours), output_hidden_states=family == "phi3")  # which leaves hooks
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_near(step(ours, compiled), step(stock))


@pytest.mark.gpu
def test_inductor_compiles_a_deep_model():
    """In a new process, since what goes wrong is at Inductor's first sight of an operator."""
    code = """
        import signal, torch, hopper_gemm as hg
        from tests.nn.families import build
        signal.alarm(300)  # or a failure would run for ever
        model = build("llama", num_hidden_layers=6, use_cache=False).to("cuda", torch.bfloat16)
        hg.nn.convert(model, fuse_loss=True)
        tokens = torch.arange(32, device="cuda").view(2, 16)
        got, want = (x(tokens, labels=tokens).loss for x in (torch.compile(model), model))
        got.backward()
        print(torch.allclose(got, want, rtol=0.01))
    """
    assert run_python(code, TORCHINDUCTOR_FORCE_DISABLE_CACHES=1) == "True"


def test_layers_that_are_compiled_one_by_one_share_a_graph():
    torch._dynamo.reset()
    (stock, ours), graphs = pair("qwen3", num_hidden_layers=3, use_cache=False), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for layer in ours.model.layers:
        layer.forward = torch.compile(layer.forward, fullgraph=True, backend=backend)
    assert_near(step(ours), step(stock))
    assert len(graphs) == 1 and "attention_input" in graphs[0].code


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rehearsal_makes_the_calls_of_a_real_step(monkeypatch, family):
    model = hg.nn.convert(build(family).to(BF16), fuse_loss=family in CAUSAL)
    report, calls = hg.nn.conversion_report(model), watch(monkeypatch)
    step(model)
    want = calls.copy()
    calls.clear()
    model.to("meta")
    outermost = [x for x in report.blocks if x[-1].isdigit()]
    for name in outermost + report.losses:
        model.get_submodule(name)._rehearse(16).sum().backward()
    assert calls == want - type(want)(normalize=1)  # the last norm is in no block
