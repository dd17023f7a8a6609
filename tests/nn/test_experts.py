"""Models with experts: `convert` fuses them, and they work as the stock ones do."""

import copy
import io
import itertools
import os
import sys

import peft
import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import hopper_gemm as hg
from hopper_gemm.nn import warm_up
from hopper_gemm.plan.card import H100
from hopper_gemm.runtime.rehearsal import rehearsing
from tests.helpers import BF16, assert_same, output_of, run_python, start_python
from tests.nn.families import (
    MIXTURES,
    assert_near,
    assert_within_twice_the_error,
    batch,
    build,
    pair,
    results,
    step,
    watch,
)

EXPERTS = [f"model.layers.{index}.mlp.experts" for index in range(2)]
LAYOUTS = ["mixtral", "gpt_oss"]  # the second's weights are transposed, interleaved and biased
ENDING = "attention_output residual"
MIXTRAL = {"attention_input norm rope": 2, ENDING: 2, "normalize": 3}
CALLS = {
    "qwen3_moe": {"attention_input norm head_norms rope": 2, ENDING: 2, "normalize": 3},
    "olmoe": {"attention_input norm": 2, ENDING: 2, "normalize": 7, "rope": 4},
    "deepseek_v3": {"normalize": 9, "feed_forward": 2},
}


@pytest.mark.parametrize("family", MIXTURES)
def test_a_family_is_fused_and_as_accurate(device, monkeypatch, family):
    # Every expert is chosen, or one rounding could change a choice, and the result with it.
    stock = build(family, num_experts_per_tok=4).to(device, BF16)
    ours = hg.nn.convert(copy.deepcopy(stock), fuse_loss=True)
    assert_within_twice_the_error(*map(results, (ours, stock, copy.deepcopy(stock).float())))

    calls = watch(monkeypatch)
    step(ours)
    assert calls == CALLS.get(family, MIXTRAL) | {"moe": 2, "linear_cross_entropy": 1}
    report = hg.nn.conversion_report(ours)
    assert (report.experts, report.losses, report.skipped) == (EXPERTS, [""], {})
    assert len(report.blocks) == (0 if family == "deepseek_v3" else 2)
    assert all(name.endswith((".gate", ".router")) for name in report.unconverted)


@pytest.mark.parametrize("family", MIXTURES)
def test_a_family_is_the_stock_one_in_fp32_and_after_revert(device, family):
    stock, ours = (model.to(device) for model in pair(family, fuse_loss=True))
    want = results(stock)
    assert_near(results(ours), want)
    assert list(ours.state_dict()) == list(stock.state_dict())
    hg.nn.convert(ours, float8=True)
    for mine, theirs in zip(hg.nn.revert(ours).modules(), stock.modules(), strict=True):
        assert type(mine) is type(theirs) and vars(mine).keys() == vars(theirs).keys()
    assert_near(results(ours), want, 1e-5)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "olmoe", "gpt_oss"])
def test_the_fused_loss_has_the_routers_loss(family):
    stock, ours = pair(family, True, output_router_logits=True, router_aux_loss_coef=0.5)
    got, want = ours(**batch(ours)), stock(**batch(stock))
    assert got.logits is None and want.aux_loss > 0
    assert_near([got.aux_loss, *step(ours)], [want.aux_loss, *step(stock)])


def test_a_routers_noise_may_change_a_norms_result_in_place():
    models = pair("mixtral", router_jitter_noise=0.1)
    assert_near(*[(torch.manual_seed(0), step(model))[1] for model in models])


@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.parametrize("recipe", [True, "block"])
def test_float8(device, family, recipe):
    stock = build(family, num_experts_per_tok=4).to(device, BF16)
    plain, ours = hg.nn.convert(copy.deepcopy(stock)), copy.deepcopy(stock)
    hg.nn.convert(ours, float8=recipe, skip="self_attn")
    assert hg.nn.conversion_report(ours).float8 == EXPERTS
    assert_near(step(ours), step(stock), 0.3)
    ids = torch.arange(16, device=device).view(8, 2) % 4
    inputs = torch.randn(8, 256).to(device, BF16), ids, torch.rand(8, 2, device=device)
    narrow, wide = (model.get_submodule(EXPERTS[0])(*inputs).float() for model in (ours, plain))
    assert 0.005 < (narrow - wide).norm() / wide.norm() < 0.1


def test_the_config_is_left_alone_and_skip_takes_one_layer(monkeypatch, tmp_path):
    stock = build("mixtral")
    ours, before = type(stock)(stock.config), copy.deepcopy(vars(stock.config))
    hg.nn.convert(ours, skip=EXPERTS[0])
    calls = watch(monkeypatch)
    step(stock)
    assert not calls and vars(ours.config) == before and ours.config is stock.config
    step(ours)
    report = hg.nn.conversion_report(ours)
    assert calls["moe"] == 1 and report.experts == EXPERTS[1:]
    assert "skipped" in report.unconverted[EXPERTS[0]]
    ours.save_pretrained(tmp_path)
    assert "hopper" not in (tmp_path / "config.json").read_text()
    assert_near(step(type(stock).from_pretrained(tmp_path).train()), step(ours))


def test_copies_stay_converted(monkeypatch, tmp_path):
    ours, file = hg.nn.convert(build("gpt_oss"), float8=True), io.BytesIO()
    torch.save(ours, file)
    want, calls = step(ours), watch(monkeypatch)
    for each in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_same(step(each), want)
    assert calls["moe"] == 4
    (tmp_path / "model.pt").write_bytes(file.getvalue())
    code = """
        import sys, torch
        model = torch.load(sys.argv[1], weights_only=False)
        print(model(torch.ones(1, 2, dtype=torch.long)).logits.shape[1])
    """
    assert run_python(code, tmp_path / "model.pt") == "2"  # where nothing was registered yet


@pytest.mark.parametrize("family", LAYOUTS)
def test_compile_makes_one_graph(device, family):
    ours, targets = hg.nn.convert(build(family, use_cache=False).to(device)), []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    assert_near(step(ours, torch.compile(ours, backend=backend, fullgraph=True)), step(ours))
    assert sum("moe" in target for target in targets) == 2


@pytest.mark.parametrize("family", LAYOUTS)
def test_autocast_keeps_the_stock_dtypes(device, monkeypatch, family):
    stock, ours = (model.to(device) for model in pair(family, num_experts_per_tok=4))
    calls, dtypes = watch(monkeypatch), []
    for model in (ours, stock):
        model.get_submodule(EXPERTS[0]).register_forward_hook(lambda *x: dtypes.append(x[2].dtype))

    def narrow(model):
        return step(model, torch.autocast(device, BF16)(model.forward))

    assert_near(narrow(ours), narrow(stock), 0.15)
    assert calls["moe"] == 2 and dtypes == [torch.float32] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, monkeypatch, reentrant):
    stock, ours = (model.to(device) for model in pair("qwen3_moe", use_cache=False))
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = watch(monkeypatch)
    assert_near(step(ours), step(stock))
    assert calls["moe"] == 4


@pytest.mark.parametrize("family", MIXTURES)
def test_generation_is_ours_whichever_implementation_it_chooses(device, monkeypatch, family):
    def scores(model):
        inputs = {name: x.flip(1) for name, x in batch(model, 10).items() if name != "labels"}
        flags = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        return model.eval().generate(**inputs, min_new_tokens=3, max_new_tokens=3, **flags).logits

    stock, ours = (model.to(device) for model in pair(family, fuse_loss=True))
    want, calls = scores(stock), watch(monkeypatch)
    for implementation in ("grouped_mm", "batched_mm"):
        ours.set_experts_implementation(implementation)
        assert_near(scores(ours), want)
    assert calls["moe"] == 12


def test_an_adapter_of_the_experts_is_applied(monkeypatch):
    targets = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    config = peft.LoraConfig(r=4, init_lora_weights=False, **targets)
    stock, ours = ((torch.manual_seed(0), peft.get_peft_model(x, config))[1] for x in pair("olmoe"))
    late = hg.nn.convert(hg.nn.revert(copy.deepcopy(stock)))
    want, calls = step(stock), watch(monkeypatch)
    assert_near([*step(ours), *step(late)], want * 2)
    assert calls["moe"] == 4


@pytest.mark.parametrize("float8", [False, True])
@pytest.mark.parametrize("family", MIXTURES)
def test_a_step_is_among_the_first_kernels(family, float8):
    model = hg.nn.convert(build(family).to("meta", BF16), float8=float8)
    tokens = torch.empty(1, 4096, dtype=torch.long, device="meta")
    with rehearsing(H100) as launched:
        logits = model(tokens).logits
        logits.backward(torch.empty_like(logits))
    assert any(getattr(kernel, "grouping", None) for kernel in launched)
    spare = 2  # for routing weights of the dtype that this router does not give
    spare += 4  # for attention over padded batches
    first = itertools.islice(warm_up.kernels_of(model, H100), len(set(launched)) + spare)
    assert set(launched) <= set(first)


def test_a_rehearsal_does_not_run_the_router():
    model = hg.nn.convert(build("mixtral").to(BF16))
    router = model.model.layers[0].mlp.gate
    router.__class__ = type("Reading", (type(router),), {"forward": lambda _, x: x.tolist()})
    kernels = itertools.islice(warm_up.kernels_of(model, H100), 30)
    assert any(getattr(kernel, "grouping", None) for kernel in kernels)


def check_sharded(mesh):
    stock, ours = pair("gpt_oss", use_cache=False)
    for unit in (ours.model.layers[0].mlp.experts, *ours.model.layers, ours):
        fully_shard(unit, mesh=mesh)
    assert hg.nn.conversion_report(ours).experts == EXPERTS
    want = step(stock)
    with pytest.MonkeyPatch.context() as patch:
        calls = watch(patch)
        loss, *grads = step(ours)
    assert_near([loss, *(x.full_tensor() for x in grads)], want, 1e-3)
    assert calls["moe"] == 2

    experts = hg.nn.convert(stock).get_submodule(EXPERTS[0])
    experts.down_proj = torch.nn.Parameter(distribute_tensor(experts.down_proj, mesh, [Shard(0)]))
    assert hg.nn.conversion_report(stock).unconverted[EXPERTS[0]] == "its weight is a DTensor"


def main():
    store, rank = sys.argv[1:]
    distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    check_sharded(init_device_mesh("cpu", (2,)))
    print("checked", flush=True)
    os._exit(0)  # or gloo's threads may abort the process while Python shuts down


@pytest.mark.cardless
def test_fsdp2_keeps_the_fusion(tmp_path):
    code = "from tests.nn.test_experts import main; main()"
    store = str(tmp_path / "store")
    processes = [start_python(code, store, rank, GLOO_SOCKET_IFNAME="lo") for rank in "01"]
    assert [output_of(process).strip() for process in processes] == ["checked"] * 2
