"""`fuse_loss`, alone and under `Trainer` and FSDP2."""

import copy
import inspect
import logging
import os
import sys

import accelerate
import peft
import pytest
import torch
import transformers
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hopper_gemm as hg
from tests.helpers import output_of, start_python
from tests.nn.families import VOCAB, assert_near, batch, build, pair, step, watch

LABELS = torch.arange(48).view(2, 24) * 5 % VOCAB
KEYWORDS = {
    "a count": {"num_items_in_batch": 100},
    "a count in a tensor": {"num_items_in_batch": torch.tensor(100)},
    "shifted labels": {"shift_labels": LABELS},
    "another ignored index": {"labels": LABELS, "ignore_index": 5},
    "the last logits": {"logits_to_keep": 6, "labels": LABELS[:, -6:]},
    "chosen logits": {"logits_to_keep": torch.tensor([1, 7, 9]), "labels": LABELS[:, :3]},
}


@pytest.mark.parametrize("name", KEYWORDS)
def test_a_keyword_gives_the_stock_loss(monkeypatch, name):
    models, calls = pair("gemma2", True), watch(monkeypatch)
    assert_near(*(step(model, **KEYWORDS[name]) for model in models))
    assert calls["linear_cross_entropy"] == 1


def test_logits_are_left_out_only_where_a_loss_is_trained_on():
    stock, ours = pair("granite", True, use_cache=False)
    inputs = batch(stock)
    want = stock(**inputs)
    assert list(ours(**inputs).keys()) == ["loss"] and ours(**inputs).logits is None
    assert_near(ours(**inputs, return_dict=False), [want.loss])
    assert_near([ours(**inputs | {"labels": None}).logits], [want.logits])
    with torch.no_grad():
        assert_near(ours.eval()(**inputs).to_tuple(), want.to_tuple())


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    peft.get_peft_model(model, config)


def with_own_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()


HEADS = {
    "hook": lambda model: model.lm_head.register_forward_hook(lambda _, x, y: 3 * y),
    "adapter": with_lora,
    "loss function": with_own_loss,
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_or_a_loss_that_must_be_called_is(name):
    models = pair("qwen2", True)
    for model in models:
        HEADS[name](model)
    assert_near(*map(step, models))
    assert name in hg.nn.conversion_report(models[1]).unfused[""]


def test_a_model_with_no_causal_loss_says_so(caplog):
    with caplog.at_level(logging.WARNING):
        model = hg.nn.convert(build("bert"), fuse_loss=True)
    assert "loss is not fused" in caplog.text and not hg.nn.conversion_report(model).losses


def test_trainer_gets_the_stock_losses(tmp_path, monkeypatch):
    rows = [LABELS[0].roll(index) for index in range(8)]
    data = [{"input_ids": x, "labels": x.masked_fill(x < 9 * i, -100)} for i, x in enumerate(rows)]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3}
    settings |= {"use_cpu": True, "logging_steps": 1, "report_to": [], "disable_tqdm": True}

    def history(model):
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, save_strategy="no", **settings),
            train_dataset=data,
            compute_metrics=lambda results: {"size": abs(results.predictions).mean()},
        )
        trainer.train()
        metrics, logs = trainer.evaluate(data), trainer.state.log_history[:3]
        logged = [log[key] for log in logs for key in ("loss", "grad_norm")]
        return [*logged, metrics["eval_loss"], metrics["eval_size"]]

    (stock, ours), calls = pair("llama", True), watch(monkeypatch)
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    assert history(ours) == pytest.approx(history(stock), rel=1e-3)
    assert calls["linear_cross_entropy"] == 6


def test_revert_works_under_accelerates_autocast():
    stock, ours = pair("llama", True)
    accelerate.state.AcceleratorState._reset_state(True)  # it is one for the whole process
    try:
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        stock, ours = accelerator.prepare(stock, ours)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert hg.nn.conversion_report(ours).losses == [""] and ours(**batch(ours)).logits is None
    assert_near(step(hg.nn.revert(ours)), step(stock))


def check_sharded(mesh, has_own_head):
    stock = build("qwen3", use_cache=False).to(mesh.device_type)
    ours = hg.nn.convert(copy.deepcopy(stock), fuse_loss=True)
    ours.gradient_checkpointing_enable()
    for unit in (*ours.model.layers, *[ours.lm_head] * has_own_head, ours):
        fully_shard(unit, mesh=mesh)
    assert len(hg.nn.conversion_report(ours).blocks) == 2
    want = step(stock)
    with pytest.MonkeyPatch.context() as patch:
        calls = watch(patch)
        loss, *grads = step(ours)
        assert_near([loss, *(x.full_tensor() for x in grads)], want, 1e-3)
        assert calls.pop("linear_cross_entropy", 0) == (not has_own_head)
        assert sorted(calls.values()) == [1, 4, 4, 4]
        calls.clear()
        assert_near(step(hg.nn.revert(ours))[:1], want[:1])
        assert not calls


def main():
    store, rank = sys.argv[1:]
    distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    for has_own_head in (False, True):
        check_sharded(init_device_mesh("cpu", (2,)), has_own_head)
    print("checked", flush=True)
    os._exit(0)  # or gloo's threads may abort the process while Python shuts down


@pytest.mark.cardless
def test_fsdp2_keeps_the_fusion(tmp_path):
    code = "from tests.nn.test_fused_loss import main; main()"
    store = str(tmp_path / "store")
    processes = [start_python(code, store, rank, GLOO_SOCKET_IFNAME="lo") for rank in "01"]
    assert [output_of(process).strip() for process in processes] == ["checked"] * 2
