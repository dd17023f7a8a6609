import json
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from hopper_gemm.bench import cli, op_commands, results
from hopper_gemm.bench.convolution import commands, contenders, suites
from hopper_gemm.bench.convolution.contenders import CUDNN, OURS
from hopper_gemm.bench.convolution.workload import Convolution, square
from hopper_gemm.bench.workloads import WrongResultError
from hopper_gemm.runtime import precompile
from tests.bench import made_up

PLAIN = replace(square(2, 8, 16, 9), device="cpu")
LAYERS = [
    PLAIN,
    replace(PLAIN, stride=(2, 1), dilation=(1, 2), padding=(0, 3), groups=2, dtype="fp16"),
    replace(PLAIN, kernel=(1, 1), stride=(2, 2), padding=(0, 0), is_contiguous=True),
    Convolution(2, 4, (3, 6, 5), 8, (1, 3, 2), (1, 2, 1), (0, 1, 1), (1, 1, 1), device="cpu"),
]
PASSES = [{}, {"has_bias": True}, {"is_backward": True}]
SMALL = ["bench", "--convolution", "2x8x9x9", "--filters", "16"]


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    made_up.install(monkeypatch)
    monkeypatch.setattr(op_commands, "open_runner", made_up.open_runner)
    monkeypatch.setattr(precompile, "fill_cache", list)


@pytest.fixture
def asked(monkeypatch):
    """Gives the layers and the mode that some arguments ask for."""

    def parse(arguments):
        seen = []
        monkeypatch.setattr(commands, "bench", lambda *given: seen.extend(given) or 0)
        assert cli.main(["bench", "--convolution", *arguments.split()]) == 0
        return seen[0], seen[1].mode

    return parse


def errors_in(folder):
    cases = results.Results.load(folder / "hopper-gemm-results.json").cases
    return [{x.contender: x.error for x in case.measurements} for case in cases]


@pytest.mark.parametrize("passes", PASSES, ids=str)
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.op)
def test_both_contenders_pass_the_check_in_the_format_asked_for(layer, passes):
    work = replace(layer, **passes)
    tensors, last = work.new_tensors(), (torch.channels_last, torch.channels_last_3d)[work.rank - 2]
    form = torch.contiguous_format if work.is_contiguous else last
    for contender in contenders.contenders_of(work).values():
        outs = contender(*tensors)
        for out, expected in zip(outs, work.expected(tensors), strict=True):
            work.check(out, expected)
        assert work.bytes == sum(x.nbytes for x in (*tensors, *outs))
    assert all(x.is_contiguous(memory_format=form) for x in (*tensors, *outs) if x.dim() > 1)


@pytest.mark.parametrize("passes", PASSES, ids=str)
def test_one_wrong_element_fails_the_check(passes):
    work = replace(PLAIN, **passes)
    tensors = work.new_tensors()
    for out, expected in zip(contenders.ours(work)(*tensors), work.expected(tensors), strict=True):
        out[-1, -1, -1, -1] += expected.std() / 4
        with pytest.raises(WrongResultError, match=r"^1 of"):
            work.check(out, expected)


def test_a_missing_bias_fails_the_check_even_in_a_deep_sum():
    work = replace(PLAIN, channels=4096, image=(3, 3), has_bias=True)
    tensors = work.new_tensors()
    with pytest.raises(WrongResultError):
        work.check(*contenders.ours(work)(*tensors[:2]), *work.expected(tensors))


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.op)
def test_work_is_counted_as_pytorch_counts_it(layer):
    with FlopCounterMode(display=False) as counter:
        layer.by_pytorch(*layer.new_tensors())
    shape = layer.shape
    assert counter.get_total_flops() == layer.flops == 2 * shape.batch * shape.m * shape.n * shape.k
    assert replace(layer, is_backward=True).flops == 2 * layer.flops


def test_cudnn_searches_only_in_its_own_calls_and_may_fail_alone(card, monkeypatch, tmp_path):
    right = functional.conv2d

    def refuse_to_search(input, *others):
        if torch.backends.cudnn.benchmark:
            raise RuntimeError("no engine")
        return right(input, *others)

    monkeypatch.setattr(functional, "conv2d", refuse_to_search)
    assert cli.main(SMALL) == 0
    assert errors_in(tmp_path) == [{CUDNN: "refused: no engine", OURS: None}]
    assert not torch.backends.cudnn.benchmark


def test_bench_writes_a_file_with_no_new_key_which_report_shows(
    card, monkeypatch, tmp_path, capsys
):
    monkeypatch.setitem(suites._LAYERS, "vae", [square(1, 8, 8, 6), square(1, 8, 3, 6, stride=2)])
    assert cli.main([*SMALL, "--groups", "2", "--suite", "vae", "--gradients"]) == 0
    op, out = (
        "conv2d 3x3, 2x8x9x9 to 16, padding 1, 2 groups, both gradients",
        capsys.readouterr()[0],
    )
    assert op in out and "vae, both gradients, ours: mean 1.000, worst 1.000, of 2" in out
    assert errors_in(tmp_path) == [{CUDNN: None, OURS: None}] * 3
    document = json.loads((tmp_path / "hopper-gemm-results.json").read_text())
    keys = {"shape", "dtype", "mode", "measurements", "configs", "skipped", "op"}
    assert document["version"] == 1 and set(document["cases"][0]) == keys
    assert "groups" not in document["cases"][0]["shape"]
    pytest.importorskip("jinja2")
    assert cli.main(["report", "hopper-gemm-results.json"]) == 0
    assert op in (tmp_path / "hopper-gemm-report.html").read_text()


def test_a_wrong_result_of_ours_is_not_timed(card, monkeypatch, tmp_path):
    right = contenders.ours
    monkeypatch.setattr(contenders, "ours", lambda work: lambda x, w: right(work)(x, w.flip(2)))
    assert cli.main(SMALL) == 1
    assert "are wrong" in errors_in(tmp_path)[0][OURS]


def test_the_default_is_every_suite_in_bursts(asked):
    works, mode = asked("--bias --dtype fp16")
    assert [x.suite for x in works] == ["resnet50"] * 9 + ["unet"] * 6 + ["vae"] * 6
    assert mode == "burst" and all(x.has_bias and x.dtype == "fp16" for x in works)
    assert len({x.op for x in works}) == 21 and works[0].result_shape == (256, 64, 112, 112)


@pytest.mark.parametrize(
    ("arguments", "op"),
    [
        ("4x8x9x7", "conv2d 3x3, 4x8x9x7 to 8, padding 1, forward"),
        (
            "4x8x9x7 --kernel 5x3 --dilation 2 --bias",
            "conv2d 5x3, 4x8x9x7 to 8, padding 4x2, dilation 2, forward with a bias",
        ),
        (
            "1x6x4x8x8 --filters 9 --stride 1x2x2 --padding 0 --groups 3 --contiguous --gradients",
            "conv3d 3x3x3, 1x6x4x8x8 to 9, stride 1x2x2, 3 groups, contiguous, both gradients",
        ),
    ],
)
def test_a_layer_of_ones_own(asked, arguments, op):
    [work], mode = asked(arguments)
    assert (work.op, mode) == (op, "sustained")


@pytest.mark.cardless
def test_without_a_card_bench_lists_the_kernels(capsys):
    assert cli.main(["bench", "--convolution"]) == 0
    out = capsys.readouterr().out
    assert all(layer.op in out for layer in suites.all_layers())


def test_compile_takes_the_same_arguments(monkeypatch):
    wanted = []
    target = "hopper_gemm.bench.convolution.arguments.fill_cache"
    monkeypatch.setattr(target, lambda kernels: wanted.extend(kernels) or 0)
    assert cli.main(["compile", "--convolution", "8x64x28x28", "--dtype", "fp16"]) == 0
    assert any("fp16" in x.name for x in wanted) and not any("bf16" in x.name for x in wanted)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("64 --stride 2", "Add --convolution"),
        ("--attention --bias", "Add --convolution"),
        ("--convolution --attention", "--attention does not go"),
        ("--convolution --causal", "--causal does not go"),
        ("--convolution --batch 4", "--batch does not go"),
        ("--convolution --weights int4", "--weights does not go"),
        ("--convolution --layout nn", "--layout does not go"),
        ("--convolution --dtype fp32", "bf16 or fp16"),
        ("--convolution --suite train", "resnet50, unet, vae"),
        ("--convolution --suite vae --kernel 5", "--kernel is for a layer of your own"),
        ("--convolution --groups 2", "--groups is for a layer of your own"),
        ("--convolution --bias --gradients", "Drop --bias"),
        ("--convolution 64x56x56", "HEIGHTxWIDTH"),
        ("--convolution 1x0x8x8", "a size is '0'"),
        ("--convolution 1x8x8x8 --filters many", "--filters is 'many'"),
        ("--convolution 1x8x8x8 --groups 0", "--groups is '0'"),
        ("--convolution 1x8x8x8 --filters 6 --groups 4", "a divisor of both"),
        ("--convolution 1x8x8x8 --kernel 3x3x3", "2 axes"),
        ("--convolution 1x8x8x8 --stride 0", "--stride is '0'"),
        ("--convolution 1x8x8x8 --padding 1,0", "--padding is '1,0'"),
        ("--convolution 1x8x8x8 --padding -1", "--padding is '-1'"),
        ("--convolution 1x8x8x8 --kernel 9 --padding 0", "larger than the padded image"),
        ("--convolution 99999x8x999x999", "too large"),
        ("--convolution 1x999999999x8x8", "too large"),
    ],
)
def test_mistakes_are_named(capsys, arguments, words):
    assert cli.main(["bench", *arguments.split()]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("passes", ["--bias", "--gradients"])
def test_bench_times_a_convolution_beside_cudnn(monkeypatch, tmp_path, passes):
    monkeypatch.chdir(tmp_path)
    arguments = ["32x128x28x28", passes, "--mode", "burst", "--seconds", "0.05"]
    assert cli.main(["bench", "--convolution", *arguments]) == 0
    assert errors_in(tmp_path) == [{CUDNN: None, OURS: None}]
    torch.cuda.empty_cache()
