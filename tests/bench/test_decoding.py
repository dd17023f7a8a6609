"""`bench --model --weights`. Without a card, a made-up meter stands in for the real."""

import functools
import json

import pytest
import torch

from hopper_gemm.bench import machine
from hopper_gemm.bench.cli import main
from hopper_gemm.bench.model import commands, decoding
from hopper_gemm.bench.model.building import Setup, build
from hopper_gemm.bench.results import Results
from hopper_gemm.ops.block.packed import PackedProjection
from tests.bench import made_up

transformers = pytest.importorskip("transformers")
cardless = pytest.mark.cardless

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 256}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
COMMAND = ["bench", "--model=tiny", "--weights=int4", "--length=16", "--json=a.json"]


@pytest.fixture(autouse=True)
def tiny(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    transformers.LlamaConfig(**SIZES).save_pretrained("tiny")


@pytest.fixture
def made_up_card(monkeypatch):
    made_up.install(monkeypatch)
    monkeypatch.setattr(commands, "open_runner", made_up.open_runner)
    monkeypatch.setattr(decoding, "measure", functools.partial(decoding.measure, device="cpu"))


@cardless
@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("gemma2", {"sliding_window": 8})])
def test_each_call_decodes_the_last_token_again(kind, changes):
    transformers.AutoConfig.for_model(kind, **SIZES, **changes).save_pretrained("tiny")
    model, step = build(Setup.for_decoding("tiny", "int4", dtype="fp32"), "cpu")
    tokens = torch.randint(step.vocabulary, (step.batch, step.length))
    decoder, want = decoding.Decoder(model, tokens), model(tokens).logits[:, -1]
    assert tokens.shape == (1, changes.get("sliding_window", 128))
    for _ in range(3):
        torch.testing.assert_close(decoder(tokens[:, -1:]), want)


@cardless
def test_the_table_the_file_and_the_page(made_up_card, capsys, tmp_path):
    assert main([*COMMAND, "--group-size=64"]) == 0
    text = capsys.readouterr().out
    [row] = (line.split() for line in text.splitlines() if line.startswith("ours, packed"))
    assert row[2:6] == ["100.00", "1.000", "±0.000", "10"] and "in int4, groups of 64" in text
    [case] = Results.load(tmp_path / "a.json").cases
    stock, ours, packed = case.measurements
    assert stock.weight_bytes == ours.weight_bytes > 2.5 * packed.weight_bytes
    assert all(0 < x.logits_error < 0.02 for x in case.measurements)
    assert json.loads((tmp_path / "a.json").read_text())["version"] == 1
    assert main(["report", "a.json", "--html=page.html"]) == 0
    assert "weights GiB" in (tmp_path / "page.html").read_text()


@cardless
def test_a_wrong_product_gets_no_time(made_up_card, monkeypatch, capsys):
    multiply = PackedProjection.multiply
    monkeypatch.setattr(PackedProjection, "multiply", lambda *x: [1.2 * multiply(*x)[0]])
    assert main(COMMAND) == 1
    assert capsys.readouterr().out.count("failed: the logits are off") == 1


@pytest.mark.gpu
def test_decoding_is_measured_on_the_card(tmp_path):
    assert main([*COMMAND, "--mode=burst", "--seconds=.1"]) == 0
    [case] = Results.load(tmp_path / "a.json").cases
    assert [x.seconds > 0 and x.logits_error < 0.03 for x in case.measurements] == [True] * 3


def test_without_a_card_the_packed_model_is_described(monkeypatch, capsys):
    monkeypatch.setattr(machine, "has_hopper", lambda: False)
    assert main(COMMAND) == 0
    text = capsys.readouterr().out
    assert all(x in text for x in ("2 of 2 layers", "1 x 16 tokens", "14 layers packed"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--weights=int4 --lora-rank=8", "--lora-rank is for a training step"),
        ("--group-size=64", "Add --weights"),
        ("--weights=int4 --group-size=7", "group_size is 7"),
    ],
)
def test_a_bad_command_gets_one_line(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(machine, "has_hopper", lambda: False)
    assert main(["bench", "--model=tiny", *arguments.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
