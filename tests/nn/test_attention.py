"""`convert` gives a model our attention, and stock `transformers` says what that must compute."""

import copy
import inspect
import io
import itertools
import operator
import re

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import hopper_gemm as hg
from hopper_gemm.nn import warm_up
from hopper_gemm.nn.attention import function
from hopper_gemm.nn.attention.mask import Mask
from hopper_gemm.plan.card import H100
from hopper_gemm.runtime.rehearsal import rehearsing
from tests.helpers import BF16
from tests.nn.families import VOCAB, assert_near, build

SMALL = {"hidden_size": 128, "intermediate_size": 64}
CHANGES = {
    "gemma2": {"attn_logit_softcapping": 1.0},
    "gpt_oss": {"sliding_window": 8},
    "bert": {"num_attention_heads": 2},
}
LENGTH = 20
WEIGHTS = re.compile(r"(attn|attention)\..*(weight|sinks)")
PADDINGS = {"right": slice(-5, None), "left": slice(5), "gaps": slice(3, 9)}
NAMES = ["model.layers.0.self_attn", "model.layers.1.self_attn"]


def models(family, device, dtype=BF16, **changes):
    """The stock model and a converted copy. Their attention is sharp, so a wrong mask shows."""
    sizes = {} if family == "gpt2" else SMALL
    stock = build(family, initializer_range=0.08, **sizes | CHANGES.get(family, {}) | changes)
    for name, weight in stock.named_parameters():
        if name.endswith(("router.weight", "mlp.gate.weight")):
            weight.detach().zero_()  # or rounding would choose other experts
    stock.to(device, dtype)
    return stock, hg.nn.convert(copy.deepcopy(stock))


def inputs(device, kind="whole"):
    tokens = torch.randint(3, VOCAB, (2, LENGTH), generator=torch.Generator().manual_seed(1))
    given = {"input_ids": tokens}
    if kind in PADDINGS:
        given["attention_mask"] = torch.ones_like(tokens)
        given["attention_mask"][1, PADDINGS[kind]] = 0
    elif kind == "packed":
        rows = [[*range(12), 0, *range(7)], [*range(7, 10), *range(17)]]
        given["position_ids"] = torch.tensor(rows)
    return {name: x.to(device) for name, x in given.items()}


def results(model, given, call=None):
    """The logits of the tokens that are not padding, and the gradients of attention's weights."""
    logits = (model if call is None else call)(**given, use_cache=False).logits
    if (mask := given.get("attention_mask")) is not None and mask.dim() == 2:
        logits = logits[mask.bool()]
    weights = [x for name, x in model.named_parameters() if WEIGHTS.search(name)]
    return [logits, *torch.autograd.grad(logits.float().square().mean(), weights)]


def assert_close(got, want):
    assert_near(got, want, 0.05)


@pytest.fixture(autouse=True)
def gemma2_is_eager(monkeypatch):
    """Older releases of transformers give it sdpa, and so lose its soft cap."""
    monkeypatch.setattr(transformers.Gemma2PreTrainedModel, "_supports_sdpa", False)


@pytest.fixture
def calls(monkeypatch):
    """How each call of our attention was told its mask."""
    found, attend = [], function.attend

    def spy(given, options):
        parts = {"bounds": given.bounds, "packed": given.query_ends}
        if given.mask is not None:
            parts["keys" if given.mask.shape[2] == 1 else "dense"] = given.mask
        found.append(" ".join(name for name, x in parts.items() if x is not None))
        return attend(given, options)

    monkeypatch.setattr(function, "attend", spy)
    return found


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "gpt2", "bert"])
def test_padded_and_packed_batches_need_no_dense_mask(device, calls, family):
    stock, ours = models(family, device)
    forms = {"whole": "", "left": "bounds", "gaps": "bounds keys", "packed": "packed"}
    if family == "bert":
        forms = {"whole": "", "right": "bounds"}
    if family == "gpt_oss" and '"position_ids":' not in inspect.getsource(type(stock.model)):
        forms["packed"] = ""  # in older releases its mask is not told the positions
    for kind, form in forms.items():
        calls.clear()
        assert_close(results(ours, inputs(device, kind)), results(stock, inputs(device, kind)))
        assert calls == [form] * 2, kind
    report = hg.nn.conversion_report(ours)
    assert (len(report.our_attention), report.own_attention) == (2, {})


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
@pytest.mark.parametrize("is_causal", [True, False])
def test_any_other_use_of_a_mask_finds_the_stock_one(device, family, is_causal):
    masks = []
    pair = models(family, device, is_causal=is_causal, num_hidden_layers=2)
    for model in pair:
        model.model.layers[0].register_forward_pre_hook(
            lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
        )
    for kind in ("whole", "right", "gaps", "packed"):
        with torch.no_grad():
            want, got = (model(**inputs(device, kind), use_cache=False).logits for model in pair)
        assert_close([got], [want])
        theirs, ours = masks[-2:]
        assert isinstance(ours, Mask) and ours.to(device, non_blocking=True).dtype is theirs.dtype
        assert torch.equal(ours, theirs)


def hide_some_keys(mask):
    mask[..., 6:12] = False


EDITS = {
    "item": hide_some_keys,
    "method": lambda mask: mask.triu_(-2),
    "operator": lambda mask: operator.iand(mask, mask.triu(-2)),
    "view": lambda mask: mask[0].triu_(-2),
}


@pytest.mark.parametrize(
    ("edit", "mode"),
    [*((x, "eager") for x in EDITS), ("view", "inference"), ("item", "compiled")],
)
def test_a_hook_may_write_to_the_mask(device, edit, mode):
    def hook(_, args, kwargs):
        EDITS[edit](kwargs["attention_mask"])

    stock, ours = models("llama", device)
    for model in (stock, ours):
        model.model.layers[0].register_forward_pre_hook(hook, with_kwargs=True)
    if mode == "compiled":
        torch.compiler.reset()
        ours = torch.compile(ours, backend="eager", fullgraph=True)
    given = inputs(device, "right")
    with torch.inference_mode() if mode == "inference" else torch.no_grad():
        want, got = (x(**given, use_cache=False).logits for x in (stock, ours))
    # An edit may leave a padding token no key, where PyTorch's backends differ.
    is_token = given["attention_mask"].bool()
    assert_close([got[is_token]], [want[is_token]])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("family", "kind"), [("llama", "right"), ("gemma2", "left")])
def test_generate(device, calls, family, kind, cache):
    script = [5, 6, 7]  # so that both models are asked the same, whatever they round
    options = {"max_new_tokens": 3, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda _, tokens: [script[len(tokens) - LENGTH]]
    want, got = (
        model.eval().generate(**inputs(device, kind), **options).logits
        for model in models(family, device)
    )
    assert_close(got, want)
    assert len(calls) == 6 and not any("dense" in form for form in calls)
    assert "bounds" in calls[0] and (kind == "right" or "keys" not in " ".join(calls))


def test_several_tokens_follow_a_cache(device, calls):
    tokens, logits = inputs(device)["input_ids"], []
    for model in models("llama", device):
        with torch.no_grad():
            cache = transformers.DynamicCache(config=model.config)
            model(tokens[:, :15], past_key_values=cache)
            logits.append(model(tokens[:, 15:], past_key_values=cache).logits)
    assert_close(logits[1:], logits[:1])
    assert calls == [""] * 4


def test_a_users_own_mask(device, calls):
    stock, ours = models("llama", device)
    sees = torch.rand(2, 1, LENGTH, LENGTH, device=device) < 0.5
    sees[..., 0] = True
    added = torch.where(sees, 0, -30).to(BF16)
    for mask, want in ((sees, 2), (added, 2), (added.clone().requires_grad_(), 0)):
        calls.clear()
        given = inputs(device) | {"attention_mask": mask}
        assert_close(results(ours, given), results(stock, given))
        assert calls == ["dense"] * want


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"attn_implementation": "eager"}, "its config chooses the attention eager"),
        ({"attention_dropout": 1e-9}, "it has dropout"),
        ({"dtype": torch.float32}, "neither bf16 nor fp16"),
        ({"head_dim": 20}, "its head size"),
    ],
)
def test_a_layer_keeps_its_own_attention_and_the_report_says_why(device, calls, changes, reason):
    stock, ours = models("llama", device, **changes)
    with torch.no_grad():
        assert_close(*([model(**inputs(device, "right")).logits] for model in (ours, stock)))
    report = hg.nn.conversion_report(ours)
    assert not calls and not report.our_attention and not report.skipped
    assert list(report.own_attention) == NAMES and reason in report.own_attention[NAMES[0]]
    assert f"the attention of {NAMES[0]} and 1 more: " in str(report)


def test_a_soft_cap_under_sdpa_is_reported(monkeypatch):
    monkeypatch.setattr(transformers.Gemma2PreTrainedModel, "_supports_sdpa", True)
    report = hg.nn.conversion_report(models("gemma2", "cpu")[1])
    assert not report.our_attention and "soft cap" in report.own_attention[NAMES[0]]


def test_a_position_bias_keeps_its_own_attention():
    config = transformers.T5Config(d_model=16, d_ff=16, num_layers=1, num_heads=1, vocab_size=8)
    report = hg.nn.conversion_report(hg.nn.convert(transformers.T5Model(config).to(BF16)))
    assert list(report.own_attention.values()) == ["it needs a dense mask in every call"] * 3


def test_each_call_decides_afresh(device, calls):
    _, model = models("llama", device, torch.float32, attention_dropout=0.5)

    def count():
        calls.clear()
        model(**inputs(device, "right"))
        assert len(hg.nn.conversion_report(model).our_attention) == len(calls)
        return len(calls)

    with torch.autocast(torch.device(device).type, BF16), torch.no_grad():
        assert count() == 0
        model.eval()
        assert count() == 2
        with sdpa_kernel(SDPBackend.MATH):
            assert count() == 0
        model.set_attn_implementation("eager")
        assert count() == 0
        model.set_attn_implementation("sdpa")
        assert count() == 2


def test_attention_weights_and_hidden_states_are_returned(device, calls):
    given = inputs(device, "right") | {"output_attentions": True, "output_hidden_states": True}
    with torch.no_grad():
        want, got = (model(**given) for model in models("gemma2", device))
    assert len(got.attentions) == 2 and not calls
    assert_close([*got.attentions, *got.hidden_states], [*want.attentions, *want.hidden_states])


def test_rows_that_a_dense_mask_hides_wholly_have_eagers_gradients(device):
    """With left padding, the last pad is such a row, and the loss reads it."""
    sees = torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).tril()
    sees[1, ..., :5] = False
    mask = torch.zeros_like(sees, dtype=BF16).masked_fill(~sees, torch.finfo(BF16).min)
    given = inputs(device) | {"attention_mask": mask}
    want, got = (results(model, given) for model in models("gemma2", device))
    assert_close(got, want)


def test_a_hook_still_gets_the_weights_of_an_eager_family(device, calls):
    found, pair = [], models("gemma2", device)
    for model in pair:
        module = model.model.layers[0].self_attn
        module.register_forward_hook(lambda _, args, results: found.append(results[1]))
        model(**inputs(device, "right"), output_hidden_states=True)
    assert_close(found[1:], found[:1])
    assert len(calls) == 1
    assert "a hook" in hg.nn.conversion_report(pair[1]).own_attention[NAMES[0]]


@pytest.mark.parametrize("is_first", [True, False])
def test_a_patch_of_the_eager_function_still_runs(device, calls, monkeypatch, is_first):
    home = transformers.models.gemma2.modeling_gemma2
    eager = home.eager_attention_forward

    def negated(module, query, key, value, attention_mask, **kwargs):
        return eager(module, query, key, -value, attention_mask, **kwargs)

    pair = None if is_first else models("gemma2", device)
    monkeypatch.setattr(home, "eager_attention_forward", negated)
    stock, ours = pair or models("gemma2", device)
    assert_close(results(ours, inputs(device, "right")), results(stock, inputs(device, "right")))
    assert not calls and "replaced" in hg.nn.conversion_report(ours).own_attention[NAMES[0]]


def test_a_scale_that_is_a_tensor_is_left_to_the_model(device, calls):
    pair = models("gemma2", device)
    for model in pair:
        model.model.layers[0].self_attn.scaling = torch.tensor(0.3, device=device)
    want, got = (results(model, inputs(device, "right")) for model in pair)
    assert_close(got, want)
    assert len(calls) == 1


def test_second_derivatives_are_the_stock_models(device, calls):
    found, given = [], inputs(device, "left")
    for model in models("gemma2", device):
        weights = [x for name, x in model.named_parameters() if WEIGHTS.search(name)]
        loss = model(**given).logits[given["attention_mask"].bool()].float().square().mean()
        slopes = torch.autograd.grad(loss, weights, create_graph=True)
        found.append(torch.autograd.grad(sum(x.float().square().sum() for x in slopes), weights))
    assert_close(found[1], found[0])
    assert calls == ["bounds"] * 2


def test_it_can_be_left_out(device, calls):
    stock, _ = models("llama", device)
    with pytest.raises(TypeError, match=r"attention is 'sdpa'\. Pass True or False"):
        hg.nn.convert(stock, attention="sdpa")
    assert not hg.nn.conversion_report(stock).linear
    want = results(stock, inputs(device, "right"))
    for options, forms in (({"attention": False}, []), ({"skip": NAMES[0]}, ["dense"])):
        model = hg.nn.convert(copy.deepcopy(stock), **options)
        assert_close(results(model, inputs(device, "right")), want)
        assert calls == forms
        assert hg.nn.conversion_report(model).our_attention == NAMES[2 - len(forms) :]


def test_the_config_stays_as_it_is(device, calls, tmp_path):
    stock, _ = models("llama", device)
    config, before = stock.config, copy.deepcopy(vars(stock.config))
    ours = hg.nn.convert(type(stock)(config).to(device, BF16))
    assert ours.config is ours.model.config is config and vars(config) == before
    for other in (stock, type(ours)(config).to(device, BF16)):
        other(**inputs(device, "right"))
    assert not calls
    ours.save_pretrained(tmp_path)
    assert not any("hopper" in path.read_text() for path in tmp_path.glob("*.json"))
    ours.model.layers[0].self_attn.config._attn_implementation = "eager"
    assert config._attn_implementation == "eager"
    config._attn_implementation = "hopper_gemm"
    with pytest.raises(ValueError, match="not for a config to choose"):
        stock(**inputs(device))


def test_copies_have_it_and_revert_takes_it_away(device, calls):
    stock, ours = models("gemma2", device)
    file, given = io.BytesIO(), inputs(device, "left")
    torch.save(ours, file)
    file.seek(0)
    want = ours(**given).logits
    for model in (copy.deepcopy(ours), torch.load(file, weights_only=False)):
        calls.clear()
        assert torch.equal(model(**given).logits, want) and calls == ["bounds"] * 2
        hg.nn.revert(model)
        assert all(vars(x).get("config", model.config) is model.config for x in model.modules())
        assert torch.equal(model(**given).logits, stock(**given).logits) and len(calls) == 2


def test_it_compiles_to_one_graph_with_no_dense_mask(device):
    stock, ours = models("mistral", device, num_hidden_layers=1)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    for kind in ("whole", "gaps"):
        given = inputs(device, kind)
        assert_close(results(ours, given, compiled), results(stock, given))
        values = [node.meta.get("example_value") for node in graphs[-1].graph.nodes]
        shapes = [x.shape[-2:] for x in values if isinstance(x, torch.Tensor)]
        assert "hopper_gemm.attention" in graphs[-1].code and (LENGTH, LENGTH) not in shapes


def test_the_warm_up_has_attentions_kernels():
    _, model = models("gemma2", "meta")
    first = set(itertools.islice(warm_up.kernels_of(model, H100), 40))
    with rehearsing(H100) as step:
        logits = model(torch.empty(1, 4096, dtype=torch.long, device="meta")).logits
        logits.backward(torch.empty_like(logits))
    needed = {kernel for kernel in step if kernel.name.startswith("attention")}
    assert len(needed) >= 4 and needed <= first
