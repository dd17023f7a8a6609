"""`examples/perplexity.py`, on a small model with a tokenizer of its own."""

import math
import re
import runpy
import sys

import pytest
import torch

from tests.helpers import ROOT
from tests.nn.packed.cases import build

transformers = pytest.importorskip("transformers")


@pytest.mark.cardless
def test_it_prints_the_models_perplexity_and_each_formats(tmp_path, monkeypatch, capsys):
    model, tokenizer, text = build("llama"), transformers.ByT5Tokenizer(), "Größe, 大小. " * 2
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: tokenizer)
    (path := tmp_path / "text.txt").write_text(text, "utf-8-sig")
    options = [f"--model={tmp_path}", "--windows=2", "--length=16"]
    monkeypatch.setattr(sys, "argv", ["perplexity.py", str(path), *options])
    runpy.run_path(ROOT / "examples/perplexity.py", run_name="__main__")
    dense, *packed = map(float, re.findall(r"perplexity +(\S+)", capsys.readouterr().out))
    tokens = torch.tensor(tokenizer(text).input_ids[:32]).view(2, 16)
    assert dense == pytest.approx(math.exp(model(tokens, labels=tokens).loss.item()), rel=0.01)
    assert len(set(packed)) == 6 and packed == pytest.approx([dense] * 6, rel=0.1)
