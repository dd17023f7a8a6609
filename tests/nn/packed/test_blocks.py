"""Packed models compute what dense ones with the same values do, and their blocks stay fused."""

import copy
import itertools
import pickle

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm.gemm import engine, joining
from hopper_gemm.nn import meta_copies, warm_up
from hopper_gemm.ops.block import heads
from hopper_gemm.plan.card import H100
from hopper_gemm.runtime.rehearsal import rehearsing
from tests.helpers import BF16, assert_same
from tests.nn import families
from tests.nn.families import assert_near, batch, results, step
from tests.nn.packed.cases import build, logits, pair

pytest.importorskip("transformers")
cardless = pytest.mark.cardless


def packed_products(monkeypatch):
    """Lists from now on each packed product's width, doubled for a gated pair."""
    widths, run = [], engine.run

    def listed(request):
        if request.options.packing is not None:
            widths.append(request.b.data.shape[-1] * len(request.b.parts()))
        return run(request)

    monkeypatch.setattr(engine, "run", listed)
    return widths


def by_size(tensors):
    """Packing moves the biases of experts among the parameters, and reorders gpt-oss's."""
    flat = [x.flatten().sort().values if x.shape == (4, 256) else x for x in tensors]
    return sorted(flat, key=torch.numel)


@cardless
@pytest.mark.parametrize("family", [*families.FAMILIES, *families.MIXTURES])
def test_a_family_has_the_values_and_the_fusion_of_its_dense_twin(family, monkeypatch):
    stock, ours = pair(family, fuse_loss=family in families.CAUSAL)
    want, calls = results(stock), families.watch(monkeypatch)
    assert_near(by_size(results(ours)), by_size(want))
    of_packed = calls.copy()
    calls.clear()
    results(hg.nn.convert(stock, fuse_loss=family in families.CAUSAL))
    del calls["moe"]
    assert of_packed == calls
    report, dense = map(hg.nn.conversion_report, (ours, stock))
    assert report.packed and vars(report) | {"packed": []} == vars(dense)


@cardless
@pytest.mark.parametrize(("family", "passes"), [("llama", 1), ("qwen2", 1), ("qwen3", 2)])
def test_a_block_is_four_products_and_queries_and_keys_share_a_pass(family, passes, monkeypatch):
    model, rows, map_rows = hg.nn.convert(build(family), weights="int4"), [], heads.map_rows
    widths = packed_products(monkeypatch)
    monkeypatch.setattr(heads, "map_rows", lambda *x: rows.append(x) or map_rows(*x))
    logits(model)
    assert (widths, len(rows)) == ([512, 256, 1024, 256], passes)


def assigned(model):
    other = copy.deepcopy(model).to("meta")
    other.load_state_dict(model.state_dict(), assign=True)
    other.model.rotary_emb = model.model.rotary_emb
    return other


@cardless
@pytest.mark.parametrize(
    "remake",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model._apply(torch.clone),  # as a move to another device
        assigned,
    ],
)
def test_q_k_and_v_are_one_product_wherever_their_tensors_go(remake, monkeypatch):
    model = hg.nn.convert(build("qwen2"), weights="int4")
    want, widths = logits(model), packed_products(monkeypatch)
    assert_same(logits(remake(model)), want)
    assert widths[0] == 512


@cardless
def test_q_k_and_v_that_lie_apart_are_three_products(monkeypatch):
    stock, ours = pair("qwen2")
    ours.model.layers[0].self_attn.k_proj._apply(torch.clone)
    widths = packed_products(monkeypatch)
    assert_near([logits(ours)], [logits(stock)])
    assert widths[:3] == [256, 128, 128]


@cardless
@pytest.mark.parametrize(("skip", "unfused"), [("k_proj", 1), ("up_proj", 1), ("down_proj", 0)])
@pytest.mark.parametrize("rest", [None, "int8"])
def test_layers_of_one_block_may_differ(skip, unfused, rest):
    model = hg.nn.convert(build("llama"), weights="int4", skip=skip)
    report = hg.nn.conversion_report(hg.nn.convert(model, weights=rest))
    assert sum("packed" in why for why in (report.skipped | report.unfused).values()) == unfused
    assert_near([logits(model)], [logits(hg.nn.revert(model))])


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=8, **options))


@cardless
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {}),
        ("llama", {"target_modules": ["q_proj", "v_proj", "up_proj"]}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("gpt_oss", {"target_modules": ["q_proj", "o_proj"]}),
    ],
)
@pytest.mark.parametrize("adapts_first", [False, True])
def test_lora_trains_on_a_packed_base(family, options, adapts_first):
    stock, ours = pair(family)
    if adapts_first:
        ours = hg.nn.convert(with_lora(build(family), **options), weights="int4")
    else:
        ours = with_lora(ours, **options)
    assert hg.nn.conversion_report(ours).blocks
    assert_near(results(ours), results(stock := with_lora(stock, **options)))
    for is_safe in (False, True):
        with pytest.raises(RuntimeError, match=r"merging an adapter.*revert"):
            ours.merge_and_unload(safe_merge=is_safe)
    assert_near(results(hg.nn.revert(ours)), results(stock))
    assert_near([logits(ours.merge_and_unload())], [logits(stock)])


@cardless
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_backward_keeps_no_dequantised_weight(family):
    model = with_lora(pair(family)[1], target_modules=["q_proj", "o_proj"])
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel() * x.is_floating_point()) or x, lambda x: x
    ):
        model(**batch(model, length=8))
    assert [size for size in sizes if size >= 128 * 256] == [families.VOCAB * 256]  # the head


@cardless
def test_checkpointing_autocast_and_generation():
    stock, ours = pair("llama", "int8")
    prompt = batch(ours)["input_ids"][:1]
    assert_same(*(x.generate(prompt, max_new_tokens=4, do_sample=False) for x in (ours, stock)))
    with torch.autocast("cpu", BF16):
        assert_near(results(ours), results(stock), 0.03)
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    assert_near(step(ours), step(stock))


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=False)


@cardless
@pytest.mark.parametrize(("family", "skip"), [("qwen2", "up_proj"), ("mixtral", None)])
def test_it_compiles_as_one_graph(family, skip, monkeypatch):
    model = hg.nn.convert(build(family), weights="int4", skip=skip)
    want, call = step(model), compiled(model)
    assert_near(step(model, call), want)
    widths = packed_products(monkeypatch)
    step(model, call)
    assert widths[0] == 512


@cardless
@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_the_warm_up_starts_with_the_kernels_that_decode(family):
    model = hg.nn.convert(build(family).to("meta", BF16), weights="int4")
    first = list(itertools.islice(warm_up.kernels_of(model, H100), 16))
    copies = meta_copies.of_launchers(model).values()
    with rehearsing(H100) as kernels, torch.no_grad():
        for module in copies:
            meta_copies.run(module, 1)
    assert set(kernels) == set(first[: len(set(kernels))]) and len(copies) > 1


@cardless
def test_a_bare_layer_is_rehearsed_too():
    model = torch.nn.Sequential(*(torch.nn.Linear(256, x, False, "meta") for x in (64, 64, 128)))
    hg.nn.convert(model, weights="int4")
    assert len(meta_copies.of_launchers(model)) == 2 and next(warm_up.kernels_of(model, H100))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_training_step_on_the_card(family):
    stock, ours = pair(family, dtype=BF16, device="cuda")
    for module in (*stock.modules(), *ours.modules()):
        if hasattr(module, "top_k"):
            module.top_k = 4  # all, so that rounding cannot change a token's choice
    assert_near([logits(ours), step(ours)[0]], [logits(stock), step(stock)[0]], 0.03)
    assert_near([ours.model.embed_tokens.weight.grad], [stock.model.embed_tokens.weight.grad], 0.06)


@pytest.mark.gpu
@torch.no_grad()
def test_decoding_is_three_joined_calls_after_a_move_to_the_card(monkeypatch):
    stock, ours = (model.cuda() for model in pair("llama", dtype=BF16))
    tokens, outcomes, run = batch(ours)["input_ids"][:, :1], [], joining.run
    monkeypatch.setattr(joining, "run", lambda work: outcomes.append(run(work)) or outcomes[-1])
    got = ours(tokens).logits
    assert [x is not None for x in outcomes] == [True] * 3
    assert_near([got], [stock(tokens).logits], 0.02)
    monkeypatch.undo()
    assert_near([compiled(ours)(tokens).logits], [got], 0.02)
