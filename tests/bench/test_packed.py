import pytest
import torch

from hopper_gemm.bench import cli, results
from hopper_gemm.bench.packed import PackedGemm
from hopper_gemm.bench.runner import contenders_of
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import WrongResultError
from hopper_gemm.formats import FORMATS


@pytest.mark.parametrize("name", FORMATS)
def test_both_contenders_pass_the_check_and_a_wrong_code_fails_it(name):
    gemm = PackedGemm(Shape(3, 32, 256), device="cpu", weights=name)
    tensors = gemm.new_tensors()
    [expected], (baseline, ours) = gemm.expected(tensors), contenders_of(gemm, {"": None}).values()
    gemm.check(baseline(*tensors), expected), gemm.check(ours(*tensors), expected)
    tensors[3][0] = 0
    with pytest.raises(WrongResultError):
        gemm.check(ours(*tensors), expected)


def test_a_burst_rotates_by_the_packed_size():
    gemm = PackedGemm(Shape(1, 4096, 4096))
    assert 0.25 < gemm.bytes / (2 * 4096 * 4096) < 0.28


def test_explain_takes_a_format(capsys):
    assert cli.main(["explain", "16x4096x4096", "--weights", "int4", "--group-size", "64"]) == 0
    assert "int4zbf16g64" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--weights int4", "needs a shape"),
        ("64 --group-size 64", "Add --weights"),
        ("64 --weights int4 --group-size 48", "48"),
        ("64 --weights int4 --layout nn", "in the layout nt"),
        ("64 --weights int4 --groups 2", "in the layout nt"),
        ("64 --weights int4 --dtype fp32", "16-bit activations"),
    ],
)
def test_mistakes_are_named(capsys, arguments, words):
    assert cli.main(["bench", *arguments.split()]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.gpu
def test_bench_times_a_format(tmp_path):
    path = tmp_path / "results.json"
    arguments = ["bench", "1x4096x4096", "--weights", "int4", "--seconds", "0.05"]
    assert cli.main([*arguments, "--json", str(path)]) == 0
    [case] = results.Results.load(path).cases
    assert case.op == "linear, int4 by 128" and all(x.seconds for x in case.measurements)
    torch.cuda.empty_cache()
