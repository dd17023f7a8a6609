"""What `conversion_report` says, what stays out of FP8, `revert`, and modules that were pickled."""

import copy
import functools

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import hopper_gemm as hg
from tests.helpers import ROOT, assert_same, run_python, torchscript
from tests.nn.models import logits_and_gradients, small

MLPS = ["model.layers.0.mlp", "model.layers.1.mlp"]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def report_on(model, **options):
    return hg.nn.conversion_report(hg.nn.convert(model, **options))


def with_lora(model, *names, **options):
    config = peft.LoraConfig(r=8, target_modules=names, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("converted_first", [False, True])
def test_an_mlp_with_an_adapter_that_must_be_called_is_not_reported_as_fused(converted_first):
    model = hg.nn.convert(small("llama")) if converted_first else small("llama")
    wrapped = with_lora(model, "up_proj", use_dora=True)
    report = hg.nn.conversion_report(model) if converted_first else report_on(model)
    assert not report.fused and all("adapter" in report.skipped[name] for name in MLPS)
    assert hg.nn.conversion_report(wrapped.merge_and_unload()).fused == MLPS


def test_the_report_follows_what_happens_after_convert():
    model = hg.nn.convert(small("llama"))
    with model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None):
        assert hg.nn.conversion_report(model).skipped == {MLPS[0]: "its act_fn has a hook"}
    report = hg.nn.conversion_report(model.double())
    assert not report.linear and not report.fused and "float64" in report.skipped["lm_head"]
    assert hg.nn.conversion_report(model.float()).fused == MLPS


def test_experts_and_unknown_mlps_are_reported():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    report = report_on(
        transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES, **sizes))
    )
    assert report.experts == [f"{MLPS[0]}.experts"] and "1 layers of experts" in str(report)
    assert set(report.unconverted) == {f"{MLPS[0]}.gate"} and report.blocks == ["model.layers.0"]
    config = transformers.Qwen3MoeConfig(**SIZES, **sizes, hidden_act="tanh")
    report = report_on(transformers.Qwen3MoeForCausalLM(config))
    assert set(report.unconverted) == {f"{MLPS[0]}.experts", f"{MLPS[0]}.gate"}
    assert "experts: it is a Qwen3MoeExperts" in str(report)
    assert "its mlp, a Qwen3MoeSparseMoeBlock, keeps" in report.unfused["model.layers.0"]
    report = report_on(transformers.BitNetForCausalLM(transformers.BitNetConfig(**SIZES)))
    assert not report.fused and "no fused form" in report.unfused[MLPS[0]]


def test_a_model_loaded_with_a_device_map_is_converted(tmp_path):
    small("llama").save_pretrained(tmp_path)
    places = dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu"
    )
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    model = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offload"
    )
    tokens = torch.arange(16)[None]
    want = model(tokens).logits
    report = report_on(model)
    assert len(report.linear) == 15 and "hook" in report.skipped[MLPS[1]]
    got = model(tokens).logits
    torch.testing.assert_close(got, want)
    assert "hopper_gemm" in got.grad_fn.name()
    assert_same(hg.nn.revert(model)(tokens).logits, want)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert model.lm_head.forward.__func__ is nn.Linear.forward


@pytest.mark.cardless
def test_an_mlp_class_that_was_replaced_before_convert_is_skipped():
    """As Liger does it. In a new process, since it matters what has been imported."""
    code = """
        import gc, torch, hopper_gemm as hg
        from transformers.models.llama import modeling_llama
        from tests.nn.models import logits_and_gradients, small

        class Substitute(torch.nn.Module):
            def __init__(self, config):
                super().__init__()
                self.up_proj = torch.nn.Linear(config.hidden_size, config.hidden_size)

            def forward(self, x):
                return self.up_proj(x)

        earlier = small("llama")
        modeling_llama.LlamaMLP = Substitute
        for model in (small("llama"), earlier):
            want = logits_and_gradients(model)
            torch.testing.assert_close(logits_and_gradients(hg.nn.convert(model)), want)
            report = hg.nn.conversion_report(model)
            print(len(report.fused), list(report.skipped))
    """
    assert run_python(code).splitlines() == [f"0 {MLPS}", "2 []"]


@pytest.mark.parametrize("converted_first", [False, True])
def test_what_liger_patches_in_a_model_is_skipped(converted_first):
    model = hg.nn.convert(small("llama")) if converted_first else small("llama")
    for module in (model, model.model.layers[0].mlp):
        module.forward = functools.partial(type(module).forward, module)
        module.forward.__module__ = "liger_kernel.transformers"
    report = report_on(model)
    assert report.fused == MLPS[1:] and list(report.skipped) == [MLPS[0], "lm_head"]
    assert all("Liger" in why for why in report.skipped.values())


@pytest.mark.parametrize(
    ("kind", "head"), [("LlamaForCausalLM", "lm_head"), ("LlamaForSequenceClassification", "score")]
)
def test_heads_and_adapters_stay_out_of_fp8(kind, head):
    model = getattr(transformers, kind)(transformers.LlamaConfig(**SIZES))
    report = report_on(with_lora(model, "q_proj", head), float8=True)
    kept = {name for name in report.linear if head in name or "lora_" in name}
    assert len(kept) == 5 and set(report.float8) == set(report.linear) - kept
    assert type(model.model.layers[0].self_attn.q_proj.base_layer) is hg.nn.Float8Linear


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("float8", [False, True])
def test_revert_gives_the_model_its_own_classes_again(kind, float8):
    stock = small(kind)
    model = hg.nn.convert(copy.deepcopy(stock), float8=float8)
    assert hg.nn.revert(model) is model
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()
    assert_same(logits_and_gradients(model), logits_and_gradients(stock))


def test_revert_leaves_layers_that_were_built_as_ours():
    own = [hg.nn.Linear(8, 8), hg.nn.Float8Linear(8, 8, recipe="block"), hg.nn.GatedMLP(8, 8)]
    model = nn.Sequential(*own, nn.Linear(8, 8))
    before = repr(model)
    hg.nn.convert(model, float8="tile")
    model[3].weight_grad = torch.zeros(8, 8)
    with pytest.raises(ValueError, match="3 has a weight_grad"):
        hg.nn.revert(model)
    model[3].weight_grad = None
    assert repr(hg.nn.revert(model)) == before and type(model[0]) is hg.nn.Linear


def test_revert_reaches_a_parametrized_layer():
    layer, x = nn.utils.parametrizations.weight_norm(hg.nn.convert(nn.Linear(8, 8))), torch.ones(8)
    want = layer(x)
    assert not isinstance(hg.nn.revert(layer), hg.nn.Linear)
    torch.testing.assert_close(layer(x), want)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting_works_or_says_to_revert():
    model, x = hg.nn.convert(nn.Sequential(nn.RMSNorm(8), hg.nn.GatedMLP(8, 8))), torch.ones(2, 8)
    torch.testing.assert_close(torchscript().script(model)(x), model(x))
    llama = hg.nn.convert(small("llama").model.layers[0].mlp)
    for other in (llama, hg.nn.convert(model, float8=True)):
        with pytest.raises(RuntimeError, match=r"revert\(model\)"):
            torchscript().script(other)
        torchscript().script(hg.nn.revert(other))


def test_modules_that_an_earlier_release_pickled_still_run():
    saved = torch.load(ROOT / "tests/data/modules-0.1.0.pt", weights_only=False)
    layers, x = saved["layers"], saved["x"]
    results = [*(layer(x) for layer in layers), saved["loss"](x, saved["target"])]
    torch.testing.assert_close(results, saved["results"])
    report = hg.nn.conversion_report(layers)
    assert (report.fused, report.float8) == (["2", "3", "4"], ["1", "4.c_fc", "4.c_proj"])
    assert not hg.nn.conversion_report(hg.nn.revert(layers)).linear


def test_a_compiled_model_keeps_to_the_rule():
    torch._dynamo.reset()
    model, x = hg.nn.GatedMLP(8, 8), torch.randn(4, 8)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.device("cpu"):
        torch.testing.assert_close(compiled(x), model(x))
    with pytest.MonkeyPatch.context() as patch:
        compiled(x)
        patch.setattr(nn.Linear, "forward", lambda self, x: 3 * x @ self.weight.T)
        torch.testing.assert_close(compiled(x), model(x))
    model.double()
    torch.testing.assert_close(compiled(x.double()), model(x.double()))


WRAPPERS = {
    "lora": lambda loss: with_lora(loss, "linear"),
    "hook": lambda loss: loss.linear.register_forward_hook(lambda module, x, y: y.sin()),
    "weight_norm": lambda loss: nn.utils.parametrizations.weight_norm(loss.linear),
    "float64": lambda loss: loss.double(),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_loss_is_that_of_whatever_its_layer_returns(device, wrapper):
    loss = hg.nn.LinearCrossEntropyLoss(64, 176, device=device, label_smoothing=0.1)
    WRAPPERS[wrapper](loss)
    trained = [p for p in loss.parameters() if p.requires_grad]
    x, target = torch.randn(96, 64).to(trained[0]), torch.randint(176, (96,), device=device)
    target[3] = -100
    losses = loss(x, target), functional.cross_entropy(loss.linear(x), target, label_smoothing=0.1)
    torch.testing.assert_close(*([each, *torch.autograd.grad(each, trained)] for each in losses))
    assert "" in hg.nn.conversion_report(loss).unfused


@pytest.mark.parametrize("positions", [(), (3,)])
def test_the_loss_takes_every_argument_when_it_calls_its_layer(positions):
    options = {"softcap": 3.0, "temperature": 0.7, "z_loss": 0.01, "label_smoothing": 0.1}
    loss = hg.nn.LinearCrossEntropyLoss(
        8, 7, out_features=positions, bias=True, weight=torch.rand(7), reduction="none", **options
    )
    x, target = torch.randn(2, 5, 8, requires_grad=True), torch.randint(7, (2, 5, *positions))
    target[0, 1] = -100
    flags = dict.fromkeys(["return_log_probs", "return_entropy", "return_argmax"], True)
    token_weight = torch.rand(target.shape)

    def results():
        outputs = loss(x, target, token_weight=token_weight, **flags)
        return *outputs, *torch.autograd.grad(sum(outputs[:3]).sum(), [x, *loss.parameters()])

    want = results()
    loss.linear.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(results(), want)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_child_is_left_alone():
    model = torch.nn.Sequential(torchscript().script(torch.nn.ReLU()), torch.nn.Linear(8, 8))
    hg.nn.convert(model)
    assert isinstance(model[1], hg.nn.Linear)
