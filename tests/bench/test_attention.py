import dataclasses
import json
import sys

import pytest
import torch

from hopper_gemm.bench import cli, op_commands, results
from hopper_gemm.bench.attention import contenders, reference, workload
from hopper_gemm.bench.attention.contenders import CUDNN, FLASH, OURS
from hopper_gemm.bench.attention.workload import Attention
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import WrongResultError
from hopper_gemm.runtime import precompile
from tests.bench import attention_peers, made_up

CAUSAL = Attention(Shape(50, 50, 16, batch=3), 4, 2, True, has_backward=True, device="cpu")
SMALL = ["bench", "--attention", "2x24x24x16", "--heads", "4", "--key-heads", "2", "--causal"]


@pytest.fixture
def flash(monkeypatch, tmp_path):
    """The command runs on a made-up card. Gives the stand-in for FlashAttention 4."""
    monkeypatch.chdir(tmp_path)
    made_up.install(monkeypatch)
    monkeypatch.setattr(op_commands, "open_runner", made_up.open_runner)
    monkeypatch.setattr(precompile, "fill_cache", list)
    return attention_peers.install(monkeypatch)


def errors_in(folder):
    cases = results.Results.load(folder / "hopper-gemm-results.json").cases
    return [{x.contender: x.error for x in case.measurements} for case in cases]


@pytest.mark.parametrize(
    ("changes", "has_cudnn"),
    [
        ({}, True),
        ({"is_causal": False, "dtype": "fp16", "shape": Shape(20, 50, 16)}, True),
        ({"shape": Shape(1, 50, 16), "has_backward": False}, True),
        ({"shape": Shape(1, 1, 16)}, True),
        ({"shape": Shape(3, 50, 16)}, False),
        ({"shape": Shape(1, 50, 16), "window": 7}, False),
        ({"window": 7}, False),
        ({"shortest": 2, "window": 20}, False),
    ],
    ids=str,
)
def test_every_contender_passes_the_check(monkeypatch, changes, has_cudnn):
    attention_peers.install(monkeypatch)
    monkeypatch.setattr(reference, "_SCORES_AT_ONCE", 3000)
    work = dataclasses.replace(CAUSAL, **changes)
    tensors, field = work.new_tensors(), contenders.contenders_of(work)
    assert list(field) == [CUDNN] * has_cudnn + [FLASH, OURS]
    for contender in field.values():
        for result, expected in zip(contender(*tensors), work.expected(tensors), strict=True):
            work.check(result, expected)


def test_a_window_that_is_one_key_too_wide_fails_the_check():
    work = dataclasses.replace(CAUSAL, window=30)
    tensors = work.new_tensors()
    wrong = contenders.ours(dataclasses.replace(work, window=31))(*tensors)
    for result, expected in zip(wrong, work.expected(tensors), strict=True):
        with pytest.raises(WrongResultError, match="blocks of rows"):
            work.check(result, expected)


def test_a_long_case_compares_some_heads_and_wants_all_finite(monkeypatch):
    monkeypatch.setattr(workload, "_CHECKED_SCORES", 1)
    tensors = CAUSAL.new_tensors()
    out, expected = contenders.ours(CAUSAL)(*tensors)[0], CAUSAL.expected(tensors)[0]
    assert expected.numel() == out.numel() // 2
    CAUSAL.check(out, expected)
    for head, value, words in ((3, 9, "1 of 5 blocks"), (0, torch.nan, "not finite")):
        out[1, 7, head] = value
        with pytest.raises(WrongResultError, match=words):
            CAUSAL.check(out, expected)


@pytest.mark.parametrize(("queries", "window"), [(50, None), (50, 7), (3, 49), (3, 99)])
def test_only_scores_that_are_seen_count_as_work(queries, window):
    work = dataclasses.replace(CAUSAL, shape=Shape(queries, 50, 16), window=window)
    scores = sum(min(seen, window or 50) for seen in range(51 - queries, 51))
    assert work.flops == 14 * scores * 4 * 16
    assert work.bytes == 2 * sum(x.nbytes for x in work.new_tensors())


def test_packed_lengths_never_change():
    """Or results of two releases could not be compared."""
    assert dataclasses.replace(CAUSAL, shortest=10).ends.tolist() == [0, 50, 94, 135]


def test_bench_writes_a_file_with_no_new_key_which_report_shows(flash, tmp_path, capsys):
    assert cli.main(SMALL) == 0
    assert "4 heads on 2, forward and backward 2x24x24x16" in capsys.readouterr().out
    assert errors_in(tmp_path) == [dict.fromkeys((CUDNN, FLASH, OURS))] * 2
    document = json.loads((tmp_path / "hopper-gemm-results.json").read_text())
    keys = {"shape", "dtype", "mode", "measurements", "configs", "skipped", "op"}
    assert document["version"] == 1 and set(document["cases"][0]) == keys
    assert all(x["tflop_per_joule"] for x in document["cases"][0]["measurements"])
    pytest.importorskip("jinja2")
    assert cli.main([*SMALL, "--mode", "burst", "--forward-only", "--json", "burst.json"]) == 0
    assert cli.main(["report", "burst.json"]) == 0
    page = (tmp_path / "hopper-gemm-report.html").read_text()
    assert "attention, causal, 4 heads on 2, forward" in page and FLASH in page


def test_a_peer_that_fails_loses_only_its_own_figure(flash, tmp_path):
    flash.flash_attn_func = lambda *_, **__: [][0]
    assert cli.main([*SMALL, "--forward-only"]) == 0
    [errors] = errors_in(tmp_path)
    assert errors == {CUDNN: None, FLASH: "refused: list index out of range", OURS: None}


def test_a_missing_peer_is_named_and_skipped(flash, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)
    assert cli.main([*SMALL, "--forward-only", "--window", "5"]) == 0
    out, err = capsys.readouterr()
    assert f"{FLASH} is skipped" in err and f"{CUDNN} was left out" in out
    assert errors_in(tmp_path) == [{OURS: None}]


def test_a_wrong_result_of_ours_is_not_timed(flash, monkeypatch, tmp_path):
    monkeypatch.setattr(contenders, "ours", lambda _: lambda query, *_: query.clone())
    assert cli.main([*SMALL, "--forward-only"]) == 1
    assert "are wrong" in errors_in(tmp_path)[0][OURS]


@pytest.mark.cardless
def test_without_a_card_bench_lists_the_kernels(capsys):
    assert cli.main(["bench", "--attention"]) == 0
    out = capsys.readouterr().out
    assert "16384x16384x128" in out and "attention_backward" in out


def test_compile_takes_the_same_arguments(monkeypatch):
    wanted = []
    target = "hopper_gemm.bench.attention.arguments.fill_cache"
    monkeypatch.setattr(target, lambda kernels: wanted.extend(kernels) or 0)
    assert cli.main(["compile", "--attention", "512", "--dtype", "fp16", "--forward-only"]) == 0
    assert wanted and all("fp16" in x.name and "backward" not in x.name for x in wanted)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("64 --causal", "Add --attention"),
        ("--attention --model llama3-8b", "--model does not go"),
        ("--attention --batch 4", "--batch does not go"),
        ("--attention --weights int4", "--weights does not go"),
        ("--attention --layout nn", "--layout does not go"),
        ("--attention --dtype fp32", "bf16 or fp16"),
        ("--attention 4x4096", "QUERIESxKEYS"),
        ("--attention 64x64x100", "multiple of 8"),
        ("--attention 99999x1x1x64", "too large"),
        ("--attention --heads 0", "--heads is '0'"),
        ("--attention --heads 6 --key-heads 4", "a divisor of 6"),
        ("--attention --window 8", "Add --causal"),
        ("--attention 9x8x64 --causal", "more keys"),
        ("--attention 64 --shortest 65", "--shortest is 65"),
    ],
)
def test_mistakes_are_named(capsys, arguments, words):
    assert cli.main(["bench", *arguments.split()]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.gpu
def test_bench_times_attention_beside_cudnn(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(contenders, "flash_module", lambda: None)  # it would patch the DSL
    arguments = ["4x512x512x128", "--causal", "--mode", "burst", "--seconds", "0.05"]
    assert cli.main(["bench", "--attention", *arguments]) == 0
    assert errors_in(tmp_path) == [{CUDNN: None, OURS: None}] * 2
    torch.cuda.empty_cache()
