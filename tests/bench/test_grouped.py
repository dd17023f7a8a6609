"""Grouped products in `bench`, `tune` and `explain`."""

import itertools
import json
import math

import pytest
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm.bench import commands, machine, runner, shapes
from hopper_gemm.bench.cli import main
from hopper_gemm.bench.grouped import GroupedGemm
from hopper_gemm.bench.results import Case, Measurement, Results
from hopper_gemm.bench.runner import GROUP_BY_GROUP, TORCH_GROUPED
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import WrongResultError
from hopper_gemm.runtime import precompile, tuning
from tests.bench import made_up

LAYOUTS = ("nn", "nt", "tn", "tt")


@pytest.fixture
def card(device, monkeypatch, tmp_path):
    """The real one, or one that is made up."""
    monkeypatch.chdir(tmp_path)
    if device == "cpu":
        made_up.install(monkeypatch)
        monkeypatch.setattr(commands, "open_runner", made_up.open_runner)
        monkeypatch.setattr(precompile, "fill_cache", list)


def sizes_of(shape):
    return [end - begin for begin, end in itertools.pairwise([0, *GroupedGemm(shape).ends])]


def test_the_draw_never_changes():
    """Or results of two releases could not be compared."""
    assert sizes_of(Shape(1000, 8, 8, groups=4)) == [314, 294, 215, 177]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_groups_are_uneven_and_aligned_only_where_pytorch_needs_that(layout):
    sizes = sizes_of(Shape(65536, 8, 32768, layout, groups=64))
    mean = 512 if layout == "tn" else 1024
    assert sum(sizes) == 64 * mean
    assert 0.4 * mean < min(sizes) < 0.7 * mean and 1.3 * mean < max(sizes) < 1.6 * mean
    assert all(size % 8 == 0 for size in sizes) == (layout == "tt")


@pytest.mark.cardless
@pytest.mark.parametrize("layout", LAYOUTS)
def test_pytorch_is_the_baseline_on_the_strides_that_it_takes(layout):
    for sizes in itertools.product((24, 28), repeat=3):
        gemm = GroupedGemm(Shape(*sizes, layout, groups=2), device="cpu")
        a, b, offs, _ = gemm.new_tensors()
        if gemm.suits_torch:
            functional.grouped_mm(a, b, offs=offs)
        else:
            with pytest.raises(RuntimeError, match="16 bytes"):
                functional.grouped_mm(a, b, offs=offs)


@pytest.mark.parametrize(
    ("arguments", "baseline"),
    [
        *((f"200x72x136 --groups 3 --layout {layout}", TORCH_GROUPED) for layout in LAYOUTS),
        ("3x64x64 --groups 8", TORCH_GROUPED),
        ("64x64x3 --groups 8 --layout tn", GROUP_BY_GROUP),
        ("64x8x8 --groups 1024", GROUP_BY_GROUP),
        ("200x72x131 --groups 3", GROUP_BY_GROUP),
        *((f"200x64x128 --groups 3 --dtype {x}", GROUP_BY_GROUP) for x in ("fp16", "fp32", "fp8")),
    ],
)
def test_bench_names_its_baseline_in_the_table_the_file_and_the_page(
    card, capsys, tmp_path, arguments, baseline
):
    assert main(["bench", *arguments.split(), "--mode=burst", "--seconds=.02", "--json=a"]) == 0
    [case] = Results.load(tmp_path / "a").cases
    groups = int(arguments.split()[2])
    assert (case.op, case.shape.groups, list(case.configs)) == ("grouped_mm", groups, ["ours"])
    assert [x.contender for x in case.measurements if x.seconds] == [baseline, "ours"]
    text = capsys.readouterr().out
    assert baseline in text and f"in {groups} groups" in text
    assert main(["report", "a", "--html=page"]) == 0
    assert f"ours over {baseline}" in (tmp_path / "page").read_text()


def test_a_wrong_result_gets_no_time(card, monkeypatch, tmp_path):
    right = hg.grouped_mm
    monkeypatch.setattr(hg, "grouped_mm", lambda a, b, **options: right(a, b.flip(0), **options))
    assert main(["bench", "200x64x64", "--groups=2", "--mode=burst", "--json=a"]) == 1
    theirs, own = Results.load(tmp_path / "a").cases[0].measurements
    assert theirs.seconds and not own.seconds and "wrong" in own.error


@pytest.mark.cardless
@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.parametrize("fault", ["an element unwritten", "one line in the next group"])
def test_the_check_catches(layout, fault):
    gemm = GroupedGemm(Shape(96, 64, 512, layout, groups=4), device="cpu")
    a, b, offs, _ = tensors = gemm.new_tensors()
    [expected] = gemm.expected(tensors)
    gemm.check(out := hg.grouped_mm(a, b, offs=offs), expected)
    if fault == "an element unwritten":
        out.view(-1)[-1] = math.nan
    else:
        offs[1] -= 1
        out = hg.grouped_mm(a, b, offs=offs)
    with pytest.raises(WrongResultError):
        gemm.check(out, expected)


def test_the_weights_of_empty_groups_do_not_count_towards_filling_l2():
    assert GroupedGemm(Shape(2, 64, 32, groups=100)).bytes == 2 * (2 * 32 + 2 * 32 * 64 + 2 * 64)


@pytest.mark.parametrize(("layout", "axis"), [("nt", "rows"), ("tn", "k")])
def test_tune_keeps_a_winner_for_the_grouped_product_alone(
    card, capsys, device, tuning_file, layout, axis
):
    arguments = ["520x264x512", "--groups=4", f"--layout={layout}"]
    assert main(["tune", *arguments, "--candidates=2", "--seconds=.02"]) == 0
    assert TORCH_GROUPED in capsys.readouterr().out
    [entries] = tuning.read(tuning_file).values()
    assert list(entries) == [f"4x520x264x512 {layout} bf16->bf16 grouped {axis}"]

    gemm = GroupedGemm(Shape(520, 264, 512, layout, groups=4), device=device)
    a, b, offs, _ = gemm.new_tensors()
    odd = hg.Config(tile_m=64, tile_n=64, stages=2)  # which the planner never chooses
    tuning.record(machine.planning_card(), {runner.problem_of(gemm): odd})
    assert hg.explain(a, b, offs=offs).config.stages == 2
    assert hg.explain(a, b if layout == "tn" else b[0]).config.stages != 2


@pytest.mark.parametrize(("layout", "axis"), [("nt", "M"), ("nn", "M"), ("tn", "K"), ("tt", "M")])
def test_explain_says_what_the_groups_cut(capsys, layout, axis):
    assert main(["explain", "4096x1024x2048", "--groups=16", f"--layout={layout}"]) == 0
    assert f"(4096 x 2048) @ (2048 x 1024), in 16 groups along {axis}" in capsys.readouterr().out


@pytest.mark.dsl
def test_without_a_card_bench_compiles_the_gemm_and_its_table(capsys, monkeypatch):
    monkeypatch.setattr(machine, "has_hopper", lambda: False)
    assert main(["bench", "64x64x64", "--groups=4"]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("groupedrows", "group_table_rows", "needs a Hopper card"))


def test_a_file_gives_each_row_its_groups(tmp_path):
    (path := tmp_path / "shapes.csv").write_text("m,n,k,Num Groups\n8,8,8,4\n8,8,8,\n8,8,8,0\n")
    for default in (0, 2):
        listing = shapes.read_listing(path, groups=default)
        assert [shape.groups for shape, _ in listing.products] == [4, default, 0]
        assert not listing.notes


def test_only_a_grouped_case_has_the_key_and_it_matches_only_its_like(capsys, tmp_path):
    timed = [Measurement(name, seconds=1e-6, ratio=1) for name in ("theirs", "ours")]
    cases = [Case(Shape(8, 8, 8, groups=groups), "bf16", "burst", timed) for groups in (0, 2, 4)]
    Results({}, cases[:2]).save(old := tmp_path / "old.json")
    Results({}, cases[::2]).save(new := tmp_path / "new.json")
    document = json.loads(old.read_text())
    assert document["version"] == 1
    assert ["groups" in case["shape"] for case in document["cases"]] == [False, True]
    assert main(["report", str(old), str(new), "--compare", f"--html={tmp_path / 'page'}"]) == 0
    text = capsys.readouterr().out
    assert "old file: 8x8x8 nt in 2 groups" in text and "new file: 8x8x8 nt in 4 groups" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench --groups 4", "needs a product"),
        ("bench 64 --groups 1.5", "--groups is '1.5'"),
        ("explain 64 --groups 65537", "up to 65536"),
        ("tune 2x64x64x64 --groups 4", "a batch and groups"),
        ("bench 64 --groups 4 --layout tn --dtype fp8", "Use bf16"),
        ("explain 64 --groups 4 --picture", "--picture cannot draw groups"),
        ("bench --model llama3-8b --groups 4", "--groups is for products"),
        ("soak --csv grouped.csv", "a dense product"),
        ("explain --csv bad.csv", "line 2: groups is 'many'"),
    ],
)
def test_a_bad_command_gets_one_line(capsys, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grouped.csv").write_text("m,n,k,groups\n8,8,8,2\n")
    (tmp_path / "bad.csv").write_text("m,n,k,groups\n8,8,8,many\n")
    assert main(arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
