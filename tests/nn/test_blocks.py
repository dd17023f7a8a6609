"""A block gives up its fusion by the smallest step, and never computes something else."""

import copy
import functools
import types

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import ALL_ATTENTION_FUNCTIONS, apply_rotary_pos_emb

import hopper_gemm as hg
from hopper_gemm.nn.lazy.value import Lazy
from tests.helpers import BF16, assert_same
from tests.nn.families import assert_near, batch, build, pair, step, watch

LAYER = "model.layers.0"
INPUT, ENDING = "attention_input norm head_norms rope", "attention_output residual"
MLP = "feed_forward norm residual"
# What one layer of Qwen3 still fuses with a hook on each part.
HOOKED = {
    "": {INPUT, ENDING, MLP},
    "input_layernorm": {"attention_input head_norms rope", ENDING, MLP},
    "self_attn": {"attention_input head_norms rope", "attention_output", MLP},
    "self_attn.k_proj": {"rope", ENDING, MLP},
    "self_attn.q_norm": {"attention_input norm", "rope", ENDING, MLP},
    "self_attn.o_proj": {INPUT, MLP},
    "post_attention_layernorm": {INPUT, ENDING, "feed_forward residual"},
    "mlp": {INPUT, ENDING, "feed_forward"},
    "mlp.down_proj": {INPUT, ENDING},
}


def tripled(module, inputs, output):
    assert not any(isinstance(x, Lazy) for x in inputs)
    return (3 * output[0], *output[1:]) if isinstance(output, tuple) else 3 * output


@pytest.mark.parametrize("part", HOOKED)
def test_a_hook_costs_only_the_fusion_that_would_skip_it(monkeypatch, part):
    models = pair("qwen3", num_hidden_layers=1)
    for model in models:
        model.model.layers[0].get_submodule(part).register_forward_hook(tripled)
    calls = watch(monkeypatch)
    assert_near(*map(step, models))
    assert set(calls) - {"normalize"} == HOOKED[part]
    assert (LAYER in hg.nn.conversion_report(models[1]).unfused) == bool(part)


@pytest.mark.parametrize("family", ["gemma2", "phi3", "gpt2", "gpt_neox", "bert"])
def test_a_hook_on_any_part_sees_and_changes_the_stock_values(family):
    models = pair(family)
    layer = hg.nn.conversion_report(models[1]).blocks[0]
    for name, _ in models[0].get_submodule(layer).named_modules(prefix=layer):
        hooks = [model.get_submodule(name).register_forward_hook(tripled) for model in models]
        with hooks[0], hooks[1], torch.no_grad():
            assert_near(*([model(**batch(model, 8)).logits] for model in models))


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "bert"])
def test_recorded_outputs_are_the_stock_ones_and_cost_no_fusion(monkeypatch, family):
    (stock, ours), calls = pair(family, True, attn_implementation="eager"), watch(monkeypatch)
    ours(**batch(ours))
    before = calls.copy()
    flags = {"output_hidden_states": True, "output_attentions": True}
    got, want = (model(**batch(model), **flags) for model in (ours, stock))
    assert len(got.attentions) == 2 and calls == before + before
    assert_near(got.hidden_states + got.attentions, want.hidden_states + want.attentions)


def attention_with(change):
    """Llama's attention, with a step that `change` names; one of them only if a call asks."""

    class Changed(modeling_llama.LlamaAttention):
        def forward(self, hidden_states, position_embeddings, attention_mask, **kwargs):
            shape = (*hidden_states.shape[:-1], -1, self.head_dim)
            step = change if change != "asked" else kwargs.get("step")
            source = 2 * hidden_states if step == "input" else hidden_states
            q = self.q_proj(source).view(shape).transpose(1, 2)
            k = self.k_proj(hidden_states).view(shape).transpose(1, 2)
            v = self.v_proj(hidden_states).view(shape).transpose(1, 2)
            cos, sin = position_embeddings
            q = q * 3 if step == "scale" else q
            k = torch.clamp(k, -0.1, 0.1) if step == "clamp" else k
            if step != "unrotated":
                q, k = apply_rotary_pos_emb(q, k, cos, -sin if step == "tables" else sin)
            attend = ALL_ATTENTION_FUNCTIONS.get_interface("sdpa", None)
            result, _ = attend(self, q, k, v, attention_mask, scaling=self.scaling)
            result = self.o_proj(result.reshape(*shape[:-1]))
            return (result.tanh() if step == "result" else result), None

    return Changed


def with_class(part, kind):
    stock = build("llama", num_hidden_layers=1, use_cache=False)
    stock.get_submodule(part).__class__ = kind
    return stock, hg.nn.convert(copy.deepcopy(stock))


@pytest.mark.parametrize(
    ("change", "reason"),
    [("scale", "mul"), ("clamp", "clamp"), ("input", "mul"), ("result", "tanh")],
)
def test_attention_with_another_step_keeps_its_own_code(change, reason):
    stock, ours = with_class(f"{LAYER}.self_attn", attention_with(change))
    assert_near(step(ours), step(stock))
    report = hg.nn.conversion_report(ours)
    assert not report.attention and reason in report.unfused[f"{LAYER}.self_attn"]


@pytest.mark.parametrize("asked", ["scale", "clamp", "input", "result", "unrotated", "tables"])
def test_a_branch_that_conversion_did_not_see_is_right(asked):
    stock, ours = with_class(f"{LAYER}.self_attn", attention_with("asked"))
    assert hg.nn.conversion_report(ours).blocks == [LAYER]
    assert_near(step(ours, step=asked), step(stock, step=asked))


class Steered(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, position_embeddings=None, attention_mask=None, step=None, **kwargs):
        normed = self.input_layernorm(x)
        attended, _ = self.self_attn(normed, position_embeddings, attention_mask)
        if step == "between":
            attended = torch.cat([attended[:, :3] - 1, -attended[:, 3:]], 1)
        x = (normed if step == "residual" else x[:1] if step == "broadcast" else x) + attended
        result = self.mlp(self.post_attention_layernorm(x))
        return result if step == "bare" else x + result


@pytest.mark.parametrize("asked", [None, "between", "residual", "broadcast", "bare"])
def test_a_layers_unseen_branch_is_right(asked):
    stock, ours = with_class(LAYER, Steered)
    assert hg.nn.conversion_report(ours).blocks == [LAYER]
    assert_near(step(ours, step=asked), step(stock, step=asked))


class TripledGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: 3 * grad)


def with_tripled_gradient(x):
    return TripledGradient.apply(x)


def frozen(module, x):
    with torch.no_grad():
        return module(x)


def attended(layer, x, position_embeddings, attention_mask):
    return x + layer.self_attn(layer.input_layernorm(x), position_embeddings, attention_mask)[0]


HELPERS = types.SimpleNamespace(freeze=frozen)  # out of sight of whatever reads the code


class InAContext(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, position_embeddings=None, attention_mask=None, step=None, **kwargs):
        x = attended(self, x, position_embeddings, attention_mask)
        with torch.set_grad_enabled(step is None):
            result = self.mlp(self.post_attention_layernorm(x))
        return x + result


class ThroughAFunction(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, position_embeddings=None, attention_mask=None, **kwargs):
        x = attended(self, x, position_embeddings, attention_mask)
        return x + self.mlp(with_tripled_gradient(self.post_attention_layernorm(x)))


class ThroughAHelper(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, position_embeddings=None, attention_mask=None, **kwargs):
        x = attended(self, x, position_embeddings, attention_mask)
        return x + HELPERS.freeze(self.mlp, self.post_attention_layernorm(x))


class Checkpointed(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, position_embeddings=None, attention_mask=None, step=None, **kwargs):
        x = attended(self, x, position_embeddings, attention_mask)
        normed = self.post_attention_layernorm(x)
        return x + (checkpoint(self.mlp, normed, use_reentrant=True) if step else self.mlp(normed))


class Decorated(modeling_llama.LlamaDecoderLayer):
    @torch.autocast("cpu", BF16)
    def forward(self, x, position_embeddings=None, attention_mask=None, **kwargs):
        return self.mlp(attended(self, x, position_embeddings, attention_mask))


@pytest.mark.parametrize(
    "kind", [InAContext, ThroughAFunction, ThroughAHelper, Checkpointed, Decorated]
)
def test_a_layer_that_steers_autograd_keeps_its_own_code(kind):
    stock, ours = with_class(LAYER, kind)
    got, want = (step(model, step="asked") for model in (ours, stock))
    assert_near(got, want, 0.05 if kind is Decorated else 1e-4)
    assert LAYER in hg.nn.conversion_report(ours).unfused


@pytest.mark.parametrize("part", ["mlp", "input_layernorm", "self_attn.q_norm", "self_attn.o_proj"])
def test_a_function_may_take_a_parts_place(part):
    models = pair("qwen3", num_hidden_layers=1, head_dim=64, num_attention_heads=4)
    for model in models:
        owner, _, name = f"{LAYER}.{part}".rpartition(".")
        delattr(model.get_submodule(owner), name)
        setattr(model.get_submodule(owner), name, torch.tanh)
    assert_near(*map(step, models))
    assert not hg.nn.conversion_report(models[1]).blocks


def test_an_optimizer_may_step_during_backward():
    models = pair("llama")
    for model in models:
        for weight in model.parameters():
            optimizer = torch.optim.SGD([weight], lr=0.1)
            weight.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
        step(model)
    assert_near(*(list(model.parameters()) for model in models))


@pytest.mark.parametrize("part", ["mlp", "input_layernorm", "self_attn"])
def test_a_subclass_of_a_converted_part_is_called(part):
    models = pair("llama", num_hidden_layers=1)
    for module in (model.model.layers[0].get_submodule(part) for model in models):

        class Tripled(type(module)):
            def forward(self, *args, **kwargs):
                return tripled(self, args, super().forward(*args, **kwargs))

        module.__class__ = Tripled
    assert_near(*map(step, models))


def test_clipped_projections_keep_their_own_code():
    stock, ours = pair("OlmoForCausalLM", clip_qkv=0.05)
    assert_near(step(ours), step(stock))
    assert "clamp_" in hg.nn.conversion_report(ours).unfused[f"{LAYER}.self_attn"]


def test_attention_is_fused_only_while_its_clipping_is_off(monkeypatch):
    stock, ours = pair("OlmoForCausalLM")
    calls = watch(monkeypatch)
    assert_near(step(ours), step(stock))
    assert calls[ENDING] == len(hg.nn.conversion_report(ours).attention) == 2
    stock.config.clip_qkv = ours.config.clip_qkv = 0.05
    assert_near(step(ours), step(stock))
    assert calls[ENDING] == 2
    assert "clips" in hg.nn.conversion_report(ours).unfused[f"{LAYER}.self_attn"]


def test_a_layer_of_experts_fuses_its_attention(monkeypatch):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    stock, ours = pair("Qwen3MoeForCausalLM", True, output_router_logits=True, **sizes)
    calls = watch(monkeypatch)
    assert_near(step(ours), step(stock))
    assert calls == {INPUT: 2, ENDING: 2, "normalize": 3, "moe": 2, "linear_cross_entropy": 1}


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_cross_attention(family):
    models = pair(family, add_cross_attention=True, is_decoder=True, use_cache=False)
    encoded = torch.randn(2, 5, 256)
    assert_near(*(step(model, encoder_hidden_states=encoded) for model in models))


NORMS = {
    "eps outside": lambda x, w, eps: w * x / (x.square().mean(-1, keepdim=True).sqrt() + eps),
    "centred": lambda x, w, eps: nn.functional.layer_norm(x, w.shape, w.to(x.dtype), None, eps),
    "clamped": lambda x, w, eps: w * nn.functional.rms_norm(x.clamp(-6e4, 6e4), w.shape, None, eps),
    "detached": lambda x, w, eps: w * x * (x.square().mean(-1, True) + eps).rsqrt().detach(),
    "plain": lambda x, w, eps: w * x * (x.square().mean(-1, True) + eps).rsqrt(),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_known_by_what_it_computes(name):
    class OtherRMSNorm(modeling_llama.LlamaRMSNorm):
        def forward(self, x):
            return NORMS[name](x, self.weight, self.variance_epsilon)

    report = hg.nn.conversion_report(hg.nn.convert(OtherRMSNorm(8)))
    assert (report.norms, list(report.unfused)) == (([""], []) if name == "plain" else ([], [""]))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("family", ["llama", "gemma", "olmo2", "torch"])
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (BF16, torch.float32), (torch.float32, BF16)])
def test_a_norm_alone_has_the_stock_dtypes(monkeypatch, family, dtypes):
    stock = nn.RMSNorm(256) if family == "torch" else build(family).model.norm
    x, stock = torch.randn(3, 256).to(dtypes[0]), stock.to(dtypes[1])
    ours, calls = hg.nn.convert(copy.deepcopy(stock)), watch(monkeypatch)
    assert_near([ours(x)], [stock(x)], 0.01)
    assert calls == {"normalize": 1} and type(hg.nn.revert(ours)) is type(stock)


@pytest.mark.parametrize("converted_first", [False, True])
@pytest.mark.parametrize("name", ["rope", "half", "attention", "layer", "norm", "instance"])
def test_a_patch_of_the_stock_code_is_run(monkeypatch, name, converted_first):
    """As Liger makes them."""
    stock = build("llama", num_hidden_layers=1)
    ours = copy.deepcopy(stock)
    if converted_first:
        hg.nn.convert(ours)
    kinds = {"attention": "LlamaAttention", "layer": "LlamaDecoderLayer", "norm": "LlamaRMSNorm"}
    if name == "rope":
        monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (9 * q, k))
    elif name == "half":
        monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: 9 * x.flip(-1))
    elif name == "instance":
        for norm in (model.model.layers[0].input_layernorm for model in (stock, ours)):
            norm.forward = types.MethodType(lambda self, x: self.weight * x, norm)
    else:
        kind = getattr(modeling_llama, kinds[name])
        own = kind.forward
        patch = functools.wraps(own)(lambda *x, **named: tripled(None, (), own(*x, **named)))
        monkeypatch.setattr(kind, "forward", patch)
    if not converted_first:
        hg.nn.convert(ours)
    assert_near(step(ours), step(stock))


def test_an_attention_function_gets_the_module_itself(monkeypatch):
    seen, sdpa = [], ALL_ATTENTION_FUNCTIONS["sdpa"]
    model = hg.nn.convert(build("llama"))
    monkeypatch.setitem(
        transformers.AttentionInterface._global_mapping,
        "sdpa",
        lambda module, *x, **named: seen.append(module) or sdpa(module, *x, **named),
    )
    step(model)
    assert seen == [layer.self_attn for layer in model.model.layers]


def with_lora(model, **options):
    torch.manual_seed(1)
    settings = {"r": 16, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**settings | options))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["qwen3", "phi3", "gpt2"])
@pytest.mark.parametrize("converted_first", [False, True])
def test_lora_stays_fused(monkeypatch, family, converted_first):
    stock, ours = pair(family, True) if converted_first else (build(family), build(family))
    stock, ours = with_lora(stock), with_lora(ours)
    if not converted_first:
        hg.nn.convert(ours, fuse_loss=True)
    calls = watch(monkeypatch)
    assert_near(step(ours), step(stock))
    assert calls[f"{ENDING} lora"] == 2 and calls["linear_cross_entropy"] == 1
    assert all("lora" in name for name in calls if name.startswith(("attention", "feed")))
    assert len(hg.nn.conversion_report(ours).blocks) == 2


def test_lora_in_fp32_on_some_layers_of_a_bf16_model(device):
    stock = with_lora(
        build("llama").to(device, BF16), target_modules=["q_proj", "v_proj", "up_proj"]
    )
    assert_near(step(hg.nn.convert(copy.deepcopy(stock))), step(stock), 0.05)


def test_lora_drops_out_only_in_training():
    stock, ours = (with_lora(model, lora_dropout=0.5) for model in pair("llama"))
    assert not torch.equal(step(ours)[0], step(ours)[0])
    assert_near(step(ours.eval()), step(stock.eval()))


def two_adapters(model):
    torch.manual_seed(2)
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "other"])


ADAPTER_STATES = {
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "merged": lambda model: model.merge_adapter(),
    "two": two_adapters,
    "dora": lambda model: None,
    "mixed": lambda model: None,
}


@pytest.mark.parametrize("state", ADAPTER_STATES)
def test_any_other_adapter_is_called(monkeypatch, state):
    models = [with_lora(model, use_dora=state == "dora").eval() for model in pair("llama")]
    for model in models:
        ADAPTER_STATES[state](model)
    names = {"adapter_names": ["default", "__base__"]} if state == "mixed" else {}
    calls = watch(monkeypatch)
    assert_near(*([model(**batch(model), **names).logits] for model in models))
    assert set(calls) == {"normalize", "rope"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_runs_each_layer_twice_and_fused(device, monkeypatch, reentrant):
    stock, ours = (model.to(device, BF16) for model in pair("qwen3", use_cache=False))
    want = step(ours)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = watch(monkeypatch)
    assert_near(step(ours), want, 0.02)
    assert_near(want, step(stock), 0.05)
    assert calls == {INPUT: 4, ENDING: 4, MLP: 4, "normalize": 1}


def test_fp8_stays_fused(monkeypatch):
    stock, calls = build("qwen3").to(BF16), watch(monkeypatch)
    assert_near(step(hg.nn.convert(copy.deepcopy(stock), float8=True)), step(stock), 0.3)
    assert calls == {f"{INPUT} fp8": 2, f"{ENDING} fp8": 2, f"{MLP} fp8": 2, "normalize": 1}


def test_accelerates_hooks_cost_nothing_where_they_move_nothing(monkeypatch):
    stock, ours = pair("qwen3")
    accelerate.dispatch_model(ours, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    assert hasattr(ours.model.layers[0].mlp.up_proj, "_hf_hook")
    calls = watch(monkeypatch)
    assert_near(step(ours), step(stock))
    assert calls == {INPUT: 2, ENDING: 2, MLP: 2, "normalize": 1}


SKIPS = {
    "a name": ("lm_head", ["lm_head"]),
    "patterns": (["layers.0", "layers.*.mlp.up_proj"], [LAYER, "model.layers.1.mlp.up_proj"]),
    "a predicate": (lambda name, module: hasattr(module, "lm_head") and not name, [""]),
    "a predicate on names": (lambda name: name.endswith("0.self_attn"), [f"{LAYER}.self_attn"]),
}


@pytest.mark.parametrize("name", SKIPS)
def test_skip_leaves_modules_as_they_are(name):
    (skip, left), stock = SKIPS[name], build("llama")
    ours = hg.nn.convert(copy.deepcopy(stock), skip=skip)
    assert_near(step(ours), step(stock))
    for part in left:
        kinds = ([type(x) for x in model.get_submodule(part).modules()] for model in (ours, stock))
        assert next(kinds) == next(kinds)
    assert ("model.layers.1.self_attn" in hg.nn.conversion_report(ours).attention) == (left != [""])


def test_a_skipped_head_keeps_its_logits(caplog):
    model = hg.nn.convert(build("llama"), fuse_loss=True, skip="lm_head")
    assert model(**batch(model)).logits is not None and "its head is skipped" in caplog.text


def test_skip_says_that_it_undoes_nothing(caplog):
    model = hg.nn.convert(build("llama"), skip="lm_head")
    assert "revert" not in caplog.text
    hg.nn.convert(model, skip="mlp")
    assert "Call revert first" in caplog.text


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        ({"skip": ["lm_head", "lm_haed"]}, ValueError),
        ({"skip": 3}, TypeError),
        ({"skip": [nn.Linear]}, TypeError),
        ({"skip": nn.Linear}, TypeError),
        ({"skip": lambda: True}, TypeError),
        ({"fuse_loss": "yes"}, TypeError),
        ({"float8": "e5m2"}, ValueError),
    ],
)
def test_a_wrong_argument_changes_nothing(wrong, error):
    model = build("llama")
    kinds = [type(module) for module in model.modules()]
    with pytest.raises(error, match=next(iter(wrong))):
        hg.nn.convert(model, **wrong)
    assert [type(module) for module in model.modules()] == kinds


def test_convert_touches_no_hook_no_random_state_and_no_other_model():
    other, model = build("qwen3"), build("qwen3")
    want, state = step(other), torch.get_rng_state()
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: pytest.fail("a module was called"))
    with torch.inference_mode(), torch.device("meta"):
        hg.nn.convert(model, fuse_loss=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert all("hook" in why for why in hg.nn.conversion_report(model).unfused.values())
    assert_same(step(other), want)
