"""`bench --model` and `compile --model`. Without a card, a made-up meter stands in for the real."""

import dataclasses
import inspect
import json
import math
import sys
import types

import pytest
import torch
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm.bench import machine
from hopper_gemm.bench.cli import main
from hopper_gemm.bench.model import commands, contenders, liger, measuring
from hopper_gemm.bench.model.building import Setup, build, twin
from hopper_gemm.bench.model.checking import Reference
from hopper_gemm.bench.model.contenders import Step
from hopper_gemm.bench.results import Results
from hopper_gemm.bench.workloads import WrongResultError
from hopper_gemm.nn import warm_up
from hopper_gemm.runtime import cache, precompile
from tests.bench import made_up

transformers = pytest.importorskip("transformers")
cardless = pytest.mark.cardless

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 512}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "pad_token_id": 500}


@pytest.fixture(autouse=True)
def conversions(monkeypatch, tmp_path):
    """The options of each call of `convert`, which gets those that it knows."""
    monkeypatch.chdir(tmp_path)
    calls, convert = [], hg.nn.convert

    def spy(model, **options):
        calls.append(options)
        known = inspect.signature(convert).parameters
        return convert(model, **{name: x for name, x in options.items() if name in known})

    monkeypatch.setattr(hg.nn, "convert", spy)
    return calls


def saved(kind="llama", **changes):
    transformers.AutoConfig.for_model(kind, **SIZES | changes).save_pretrained("tiny")
    return "tiny"


def tiny(kind="llama", length=16, setup=None, **changes):
    model, step = build(Setup(saved(kind, **changes), 2, length=length, **setup or {}), "cpu")
    return model, torch.randint(step.vocabulary, (step.batch, step.length))


@pytest.mark.parametrize(
    ("name", "billions", "vocabulary"),
    [
        ("llama3-8b", 8.03, 16032),
        ("qwen3-8b", 8.19, 16896),
        ("gemma2-9b", 9.24, 24384),
        ("llama3.2-1b", 1.24, 32064),
        ("qwen3-30b-a3b", 30.53, 12672),
    ],
)
def test_a_preset_has_its_published_size_and_a_slice_in_proportion(name, billions, vocabulary):
    whole, _ = build(Setup(name, layers=None), "meta")
    assert round(whole.num_parameters() / 1e9, 2) == billions
    model, step = build(Setup(name), "meta")
    assert (len(model.model.layers), model.lm_head.out_features) == (4, vocabulary)
    assert (step.tokens, model.dtype) == (8192, torch.bfloat16)


@cardless
def test_a_model_with_dropout_and_few_positions_is_made_repeatable():
    transformers.GPT2Config(n_embd=32, n_layer=4, n_head=2, n_positions=8).save_pretrained("gpt")
    model, step = build(Setup("gpt/config.json", layers=1), "cpu")
    tokens = torch.randint(step.vocabulary, (2, step.length))
    assert step.length == 8 and Step(model, model)(tokens) == Step(model, model)(tokens)


@cardless
@pytest.mark.parametrize(
    "setup", [{}, {"checkpointing": True, "lora_rank": 8}, {"float8": "row"}], ids=str
)
def test_ours_passes_the_check_and_leaves_the_stock_model_alone(setup):
    model, tokens = tiny("qwen3", setup=setup)
    classes, float8 = [type(x) for x in model.modules()], setup.get("float8", "")
    step = contenders.step_of(contenders.OURS, twin(model), float8)
    errors = Reference(model, tokens).check(step, bool(float8))
    assert 0 < errors.gradients < (0.2 if float8 else 0.03) and errors.loss < 2e-3
    assert classes == [type(x) for x in model.modules()] != [type(x) for x in step.model.modules()]
    pairs = zip(model.parameters(), step.model.parameters(), strict=True)
    assert all(x.data_ptr() == y.data_ptr() and x.grad is y.grad is None for x, y in pairs)


@cardless
def test_a_model_of_experts_passes_the_check_unless_their_gradient_is_wrong():
    experts = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
    model, tokens = tiny("qwen3_moe", length=64, norm_topk_prob=True, **experts)
    reference, step = Reference(model, tokens), contenders.step_of(contenders.OURS, twin(model))
    assert 0 < reference.check(step).gradients < 0.05
    step.model.model.layers[1].mlp.experts.down_proj.register_hook(lambda grad: grad.flip(0))
    with pytest.raises(WrongResultError, match=r"experts\.down_proj"):
        reference.check(step)


@cardless
@pytest.mark.parametrize("factor", [0.0, 1.2, math.nan])
def test_the_check_catches_one_wrong_gradient(factor):
    model, tokens = tiny()
    wrong = twin(model)
    wrong.model.layers[1].input_layernorm.weight.register_hook(lambda grad: grad * factor)
    with pytest.raises(WrongResultError, match=r"layers\.1\.input_layernorm"):
        Reference(model, tokens).check(Step(wrong, wrong))


WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}


@cardless
@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("qwen3", WINDOW)])
def test_compiled_code_gets_the_masks_that_eager_code_gets(monkeypatch, kind, changes):
    masked = []

    def backend(graph, inputs):
        attentions = [x for x in graph.graph.nodes if "scaled_dot_product" in str(x.target)]
        masked.extend(x.kwargs["attn_mask"] is not None for x in attentions)
        return graph

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda x, **kw: compile_(x, backend=backend, **kw))
    model, tokens = tiny(kind, **changes)
    stock = transformers.AttentionMaskInterface()["sdpa"]
    Reference(model, tokens).check(contenders.step_of(contenders.COMPILED, twin(model)))
    assert masked == [False, bool(changes)]
    assert transformers.AttentionMaskInterface()["sdpa"] is stock


@pytest.fixture
def made_up_liger(monkeypatch):
    """Patches as Liger does: the instance, and also the process. Lists the calls of its RoPE."""
    modeling, calls = transformers.models.llama.modeling_llama, []
    rope, cross_entropy = modeling.apply_rotary_pos_emb, functional.cross_entropy

    def patch(model):
        assert isinstance(model, modeling.LlamaForCausalLM)
        modeling.apply_rotary_pos_emb = lambda *x: (calls.append(1), rope(*x))[1]
        modeling.LlamaMLP.is_ligers = True
        functional.cross_entropy = lambda *x, **options: cross_entropy(*x, **options)

    module = types.SimpleNamespace(MODEL_TYPE_TO_APPLY_LIGER_FN={"llama": patch})
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.monkey_patch", module)
    monkeypatch.setattr(liger, "is_installed", lambda: True)
    yield calls
    assert (modeling.apply_rotary_pos_emb, functional.cross_entropy) == (rope, cross_entropy)
    assert not hasattr(modeling.LlamaMLP, "is_ligers")


@cardless
def test_ligers_patches_hold_in_its_own_steps_alone(made_up_liger):
    model, tokens = tiny(setup={"checkpointing": True, "lora_rank": 8})
    step = contenders.step_of(contenders.LIGER, twin(model))
    Step(model, model)(tokens)
    assert not made_up_liger
    step(tokens)
    assert len(made_up_liger) == 4  # two layers, and each again in backward


@pytest.fixture
def made_up_card(monkeypatch):
    made_up.install(monkeypatch)
    monkeypatch.setattr(commands, "open_runner", made_up.open_runner)
    monkeypatch.setattr(commands, "measure", lambda *x: measuring.measure(*x, device="cpu"))


@cardless
def test_the_table_the_file_and_the_page(
    made_up_card, made_up_liger, conversions, capsys, tmp_path
):
    arguments = ["--layers=2", "--length=16", "--contenders=eager,Liger,ours", "--json=a.json"]
    assert main(["bench", "--model", saved("qwen3"), *arguments]) == 1
    assert conversions == [{"float8": False, "fuse_loss": True}]
    text, title = capsys.readouterr().out, "tiny, 2 of 4 layers, vocabulary 256, 2 x 16 tokens"
    [row] = (line.split() for line in text.splitlines() if line.startswith("ours "))
    assert row[:8] == ["ours", "100.0", "1.000", "±0.000", "320", "0.6", "2.00", "500"]
    assert title in text and "Liger failed: Liger has no kernels for qwen3" in text

    [case] = Results.load(tmp_path / "a.json").cases
    weights = 2 * build(Setup("tiny", 2), "meta")[0].num_parameters()
    assert [x.peak_bytes for x in case.measurements] == [weights + 2**31, None, weights + 2**31]
    assert json.loads((tmp_path / "a.json").read_text())["version"] == 1

    other = dataclasses.replace(case, model=dataclasses.replace(case.model, name="<b>"))
    Results({}, [case, other]).save(tmp_path / "b.json")
    assert main(["report", "a.json", "b.json", "--compare", "--html=page.html"]) == 0
    assert "Only in the new file: model <b>, 2 of 4" in capsys.readouterr().out
    page = (tmp_path / "page.html").read_text()
    assert all(x in page for x in (title, "tokens/J", ">2.00<", "ours over eager", "&lt;b&gt;"))


@cardless
def test_a_model_that_does_not_fit_is_skipped(made_up_card, monkeypatch, capsys):
    def overflow(model, tokens):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(measuring, "Reference", overflow)
    assert main(["bench", "--model", saved()]) == 1
    assert "Use fewer --layers" in capsys.readouterr().out


@pytest.mark.gpu
def test_a_model_is_measured_on_the_card(tmp_path):
    names = "eager,liger,ours" if liger.is_installed() else "eager,ours"
    arguments = ["--length=256", f"--contenders={names}", "--mode=burst", "--seconds=.1"]
    assert main(["bench", "--model", saved(), *arguments]) == 0
    [case] = Results.load(tmp_path / "hopper-gemm-results.json").cases
    assert all(x.seconds > 0 and 2**20 < x.peak_bytes < 2**30 for x in case.measurements)


def test_without_a_card_the_model_is_described(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(machine, "has_hopper", lambda: False)
    assert main(["bench", "--model=llama3-8b", "--float8"]) == 0
    text = capsys.readouterr().out
    for part in ("4 of 32 layers", "1,003,786,240 parameters", "28 layers in FP8", "Hopper card"):
        assert part in text
    assert not list(tmp_path.iterdir())


def test_compile_fills_the_cache_for_the_whole_converted_model(monkeypatch, conversions, capsys):
    def kernels_of(model, card):
        assert model.device.type == "meta" and len(model.model.layers) == 16
        assert hg.nn.conversion_report(model).float8 and card == machine.planning_card()
        yield from "aba"

    filled = []
    monkeypatch.setattr(warm_up, "kernels_of", kernels_of)
    monkeypatch.setattr(precompile, "fill_cache", lambda kernels: filled.extend(kernels) or 1)
    monkeypatch.setattr(cache, "entry_path", str)
    monkeypatch.setattr(cache, "is_whole", filled.__contains__)
    assert main(["compile", "--model=llama3.2-1b", "--float8=block"]) == 0
    assert filled == ["a", "b"] and conversions == [{"float8": "block", "fuse_loss": True}]
    assert "2 kernels are in" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench --model ./missing", "has no config.json"),
        ("bench --model broken", "cannot read the config"),
        ("bench --model vit", "Name a causal model"),
        ("bench --model llama3-8b --length 9000", "at most the model's 8192"),
        ("bench --model llama3-8b --dtype fp8", "add --float8"),
        ("bench --model llama3-8b --contenders liger", "pip install liger-kernel"),
        ("bench --model vit --json vit/config.json", "named twice"),
        ("bench 64 --model llama3-8b", "a shape is for products"),
        ("compile --lora-rank 8", "Add --model"),
    ],
)
def test_a_bad_command_gets_one_line(monkeypatch, capsys, tmp_path, arguments, message):
    monkeypatch.setattr(machine, "has_hopper", lambda: False)
    monkeypatch.setattr(liger, "is_installed", lambda: False)
    transformers.ViTConfig().save_pretrained("vit")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/config.json").write_text("{")
    assert main(arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
