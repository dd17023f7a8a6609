import json
import math

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm.bench import machine, soak, table
from hopper_gemm.bench.cli import main
from hopper_gemm.bench.meter import Method, Window
from hopper_gemm.bench.results import Case, Measurement, Results
from hopper_gemm.bench.runner import open_runner
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.telemetry import Reading, Sample, summarise
from hopper_gemm.bench.workloads import Gemm, WrongResultError
from hopper_gemm.runtime import tuning
from tests.helpers import ROOT, assert_exact, operands


def test_power_is_taken_between_steps_of_the_energy_counter():
    # 700 W, on a counter that steps every 100 ms, through a window that starts mid-step.
    samples = [Sample(t / 100, 70_000 * (t // 10), 1400, 0x4) for t in range(13, 68)]
    assert summarise(samples) == Reading(pytest.approx(700), 1400, True, ("power cap",))


def test_a_brief_throttle_is_shown():
    samples = [Sample(t, None, 1400, 0x44 if t == 3 else 0x1) for t in range(9)]
    assert summarise(samples)[2:] == (False, ("power cap", "temperature, in hardware"))


def test_a_soak_counts_every_result_whose_bits_change():
    results = iter([[0.0, 1.0], [0.0, 1.0], [-0.0, 1.0], [0.0, 1.0]])
    contender = soak.Repeatable(lambda: torch.tensor(next(results)))
    for _ in range(4):
        contender()
    assert (contender.calls, contender.changes) == (4, 1)


@pytest.mark.parametrize(("length", "count"), [(1, 6), (0.5, 12), (2.5, 3), (9, 1)])
def test_a_soak_lasts_its_time_whatever_its_windows_take(length, count):
    windows = (Window(1e-3, Reading(None, None, None), length * n) for n in range(1, 99))
    assert len(list(soak.lasting(windows, 6))) == count


def test_refused_queries_leave_their_figures_out():
    assert summarise([Sample(t, None, None, None) for t in range(9)]) == Reading(None, None, None)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("fault", ["an element unwritten", "a K step missed in one tile"])
def test_the_check_catches(dtype, fault):
    gemm = Gemm(Shape(96, 128, 4096, "tn"), dtype, "cpu")
    a, b, out = tensors = gemm.new_tensors()
    [expected] = gemm.expected(tensors)
    gemm.check(hg.matmul(a, b, out=out), expected)
    if fault == "an element unwritten":
        out[95, 127] = math.nan
    else:
        out[:16, :16] = hg.matmul(a[:16, 16:], b[16:, :16])
    with pytest.raises(WrongResultError):
        gemm.check(out, expected)


def test_a_version_1_result_file_opens_whole(tmp_path):
    original = ROOT / "tests/data/results-v1.json"
    Results.load(original).save(tmp_path / "again.json")
    again = json.loads((tmp_path / "again.json").read_text())
    for measurement in (x for case in again["cases"] for x in case["measurements"]):
        for key in ("round_ends", "round_watts", "round_clock_mhz", "round_throttles"):
            assert measurement.pop(key) == []  # optional, and this file has none
    assert again == json.loads(original.read_text())


def test_the_table_shows_failures_skips_and_names_as_they_are(capsys):
    shape = Shape(8, 8, 8, name="[bold]x[/]", suite="mine")
    timed = [Measurement("cuBLAS", seconds=2e-6, ratio=1), Measurement("a", seconds=1e-6, ratio=2)]
    cases = [
        Case(shape, "bf16", "burst", [*timed, Measurement("b", error="launch failed")]),
        Case(shape, "bf16", "burst", [], skipped="it is too large"),
    ]
    table.print_results(Results({"card": "H", "power_limit_watts": None, "driver": None}, cases))
    text = capsys.readouterr().out
    for part in ("[bold]x[/]", "b failed: launch failed", "since it is too large", "a: mean 2.000"):
        assert part in text


@pytest.mark.dsl
def test_without_a_card_bench_compiles_and_says_so(capsys, monkeypatch):
    monkeypatch.setattr(machine, "has_hopper", lambda: False)
    assert main(["bench"]) == 0
    text = capsys.readouterr().out
    launches = "112 in 4x4 + 16 in 2x1", "112 in 2x8 + 16 in 1x2"
    for part in (*launches, "168", "229,440", "needs a Hopper card"):
        assert part in text


@pytest.mark.dsl
def test_compile_fills_the_cache_once(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HOPPER_GEMM_CACHE_DIR", str(tmp_path))
    assert main(["compile", "1x4096x4096"]) == main(["compile", "2x4096x4096"]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert "1 of them" in first and "0 of them" in second and len(list(tmp_path.iterdir())) == 1


def test_explain_shows_the_whole_plan(capsys):
    assert main(["explain", "768x768x65537", "--layout", "tn", "--picture"]) == 0
    text = capsys.readouterr().out
    for part in ("launches", "loop nest", "waves", "SM use", "shared memory", "workspace", "0*"):
        assert part in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "12x"], "cannot read the shape"),
        (["bench", "--suite", "nope"], "Choose from: square"),
        (["bench", "--csv", "missing.csv"], "missing.csv"),
        (["bench", "64", "--config", "stages=9"], "fewer stages"),
        (["soak", "64", "128"], "one shape"),
        (["explain"], "name a shape"),
    ],
)
def test_a_bad_command_gets_one_line(capsys, arguments, message):
    assert main(arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.gpu
def test_bench_writes_results_and_skips_what_is_too_large(capsys, tmp_path):
    path = tmp_path / "results.json"
    assert main(["bench", "512", "900000", "--mode=burst", "--seconds=.02", f"--json={path}"]) == 0
    results = Results.load(path)
    small, huge = results.cases
    assert results.machine["card"] == torch.cuda.get_device_name()
    assert [(x.contender, x.seconds > 0) for x in small.measurements] == [
        ("cuBLAS", True),
        ("ours", True),
    ]
    assert "GiB" in huge.skipped and "skipped" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("is_faulty", [False, True])
def test_soak(capsys, monkeypatch, tmp_path, is_faulty):
    calls = torch.zeros((), device="cuda")

    def faulty(a, b, out):  # its thousandth result alone is off
        hg.matmul(a, b, out=out)[0, 0] += calls.add_(1) == 1000
        return out

    if is_faulty:
        monkeypatch.setattr(soak, "ours", lambda config: faulty)
    status = main(["soak", "512", "--seconds=2", f"--json={tmp_path / 'soak.json'}"])
    [[measurement]] = (case.measurements for case in Results.load(tmp_path / "soak.json").cases)
    text = capsys.readouterr().out
    assert status == is_faulty
    if is_faulty:
        assert "BITS CHANGED" in text and measurement.error.startswith("1 of ")
    else:
        assert "the same bits" in text and text.count("TFLOP/s") == len(measurement.round_ends)
        assert measurement.round_ends[-1] >= 2


@pytest.mark.gpu
def test_a_wrong_or_failing_contender_is_never_timed():
    def fails(a, b, out):
        raise RuntimeError("launch failed")

    peers = {"fails": fails, "wrong": lambda a, b, out: out.zero_()}
    with open_runner() as runner:
        case = runner.gemm(Gemm(Shape(512, 512, 512)), {}, Method("burst", 0.01, 2), peers)
    assert [x.seconds is None for x in case.measurements] == [False, True, True]
    assert "launch failed" in case.measurements[1].error and "wrong" in case.measurements[2].error


@pytest.mark.gpu
def test_tune_keeps_a_winner_that_later_calls_use(tuning_file):
    assert main(["tune", "520x1032x2048", "--candidates=3", "--seconds=.02"]) == 0
    [[winner]] = (configs.values() for configs in tuning.read(tuning_file).values())
    a, b = operands(520, 1032, 2048)
    assert hg.explain(a, b).config == winner
    assert_exact(a, b)
