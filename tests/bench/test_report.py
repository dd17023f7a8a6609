import base64
import dataclasses
import json
import re
import runpy
import sys
import tomllib
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from hopper_gemm.bench import meter
from hopper_gemm.bench.cli import main
from hopper_gemm.bench.results import Case, Measurement, Results
from hopper_gemm.bench.shapes import Shape, read_csv
from tests.helpers import ROOT

MACHINE = {"card": "Made-up card", "power_limit_watts": 700.0}
OLD_FILE = ROOT / "tests/data/results-v1.json"
MARKUP = "_</td><script>x</script>\"'&amp; $\\nope{$ {{ 7 * 7 }} [bold]大"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.urls, self.rows, self.text = set(), [], [], ""
        self._is_in_cell = False
        self.feed(path.read_text(encoding="utf-8"))
        self.rows = [[cell.strip() for cell in row] for row in self.rows]
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._is_in_cell = True

    def handle_endtag(self, tag):
        self._is_in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._is_in_cell:
            self.rows[-1][-1] += data

    @property
    def plots(self):
        return [base64.b64decode(x.split(",")[1]) for x in self.urls if x.startswith("data:")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def save(folder):
    def save(*cases, name="a.json", machine=MACHINE):
        Results(machine, list(cases)).save(folder / name)
        return name

    return save


@pytest.fixture
def report(folder):
    def report(*arguments):
        assert main(["report", *map(str, arguments)]) == 0
        return Page(folder / "hopper-gemm-report.html")

    return report


@pytest.fixture
def refusal(folder, capsys):
    def refusal(*arguments):
        before = {path: path.is_file() and path.read_bytes() for path in folder.iterdir()}
        assert main(["report", *arguments]) == 2
        assert before == {path: path.is_file() and path.read_bytes() for path in folder.iterdir()}
        [line] = capsys.readouterr().err.splitlines()
        return line

    return refusal


def timed(name, ratio, tflops=600.0, **fields):
    return Measurement(name, seconds=1e-3 / (ratio or 1), tflops=tflops, ratio=ratio, **fields)


def square(size, *others, mode="sustained", tflops=600.0, **shape):
    baseline = timed("cuBLAS", 1, tflops, watts=700, tflop_per_joule=0.857)
    return Case(Shape(size, size, size, **shape), "bf16", mode, [baseline, *others])


def svg_texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_a_file_without_rounds_gives_a_page_that_needs_nothing_else(report, folder):
    page = report(OLD_FILE)
    assert "QuACK failed: Invalid mA.strides[0]" in page.text
    assert "no sustained case or soak" in page.text
    assert page.tags.isdisjoint({"script", "link"}) and all(url[0] == "#" for url in page.urls)
    assert not re.search(r"url\(|@import", (folder / "hopper-gemm-report.html").read_text())


def test_a_suite_meets_each_peer_on_the_shapes_that_both_ran(report, save):
    page = report(
        save(
            square(1, timed("ours", 2), timed("rival", 0.5), suite="s"),
            square(2, timed("ours", 8), Measurement("rival", error="refused"), suite="s"),
            square(3, timed("ours", 0.1), suite="s", mode="burst"),
            Case(Shape(4, 4, 4, suite="s"), "bf16", "burst", [], skipped="it is too large"),
        )
    )
    assert ["ours over cuBLAS", "4.000", "2.000", "8.000", "2/2"] in page.rows
    assert ["ours over rival", "4.000", "4.000", "4.000", "1/2"] in page.rows
    assert ["2x2x2 nt", "rival failed"] in page.rows
    assert ["cuBLAS", "0.857", "600.0", "700"] in page.rows
    assert "skipped, since it is too large" in page.text


@pytest.mark.parametrize(("tflops", "speeds"), [(600, "600.0 300.0"), (0, "1000.0 500.0")])
def test_a_soak_is_plotted_and_tabled_with_its_gaps(report, save, tflops, speeds):
    rounds = {
        "round_seconds": [1e-3, 2e-3],
        "round_ends": [1, 2],
        "round_watts": [None, 690],
        "round_clock_mhz": [None, None],
        "round_throttles": [[], ["temperature"]],
    }
    page = report(
        save(Case(Shape(8, 8, 8), "bf16", "soak", [timed("ours", None, tflops, **rounds)]))
    )
    first, second = speeds.split()
    assert ["1.0", first, "-", "-", "-"] in page.rows
    assert ["2.0", second, "690", "-", "temperature"] in page.rows
    speed, power = map(svg_texts, page.plots)
    assert f"{float(first):.0f}" in speed and "700" in power
    assert "Clock, MHz Not measured" in page.text


def test_every_string_stays_text(report, save, folder, capsys):
    (folder / "shapes.csv").write_text(
        'm,n,k,name,suite\n8,8,8,"{0}","{0}"'.format(MARKUP.replace('"', '""')), encoding="utf-8"
    )
    [shape] = read_csv(folder / "shapes.csv")
    rounds = {"round_seconds": [1e-3], "round_ends": [1], "round_throttles": [[MARKUP]]}
    name, error = "_$\\nope{$ <b>大\0\ud800", f"\x1b[91m{MARKUP}\x1b[2J"
    others = timed(name, 2, **rounds), Measurement(MARKUP, error=error)
    case = dataclasses.replace(square(8, *others), shape=shape, configs={name: MARKUP})
    odd = Case(Shape(8, 8, 8, MARKUP), MARKUP, MARKUP, list(others), skipped=MARKUP, op=MARKUP)
    path = save(case, odd, machine={"card": "<b>$x$", "date": MARKUP, MARKUP: {MARKUP: MARKUP}})
    page = report(path, path, "--compare", "--figure", "f.svg")
    assert "script" not in page.tags and [f"8x8x8 nt ({MARKUP})", "2.000"] in page.rows
    assert f"failed: {MARKUP}\ufffd[2J" in page.text
    assert "<b>$x$, " + MARKUP in page.text
    texts = svg_texts((folder / "f.svg").read_bytes())
    assert "_$\\nope{$ <b>大\ufffd\ufffd" in texts and texts[-1].endswith("on <b>$x$")
    printed = capsys.readouterr().out
    assert MARKUP in printed and "\x1b" not in printed


def test_the_figure_has_the_last_of_each_sustained_bf16_square(report, save, folder):
    old = save(square(4096, timed("ours", 1.5)), name="old.json")
    new = save(
        square(8192, timed("ours", 0.97), Measurement("broken", error="wrong")),
        square(4096, timed("ours", 1.043, tflop_per_joule=0.991)),
        square(512, timed("ours", 2), mode="burst"),
        dataclasses.replace(square(256, timed("ours", 2)), dtype="fp16"),
    )
    report(old, new, "--figure", "f.svg")
    assert set(svg_texts((folder / "f.svg").read_bytes())) == {
        "Sustained square bf16 products on Made-up card at 700 W",
        *("Speed over cuBLAS (bars from 1)", "TFLOP per joule (bars from 0)"),
        *("4096 cubed", "8192 cubed", "cuBLAS", "ours"),
        *("1.000", "1.043", "0.970", "0.857", "0.991", "not measured"),
    }


def test_a_comparison_tells_a_slower_card_from_a_slower_kernel(report, save, capsys):
    def over(baseline):
        return Case(Shape(9, 9, 9), "bf16", "burst", [timed(baseline, 1), timed("ours", 2, 0)])

    old = square(1, timed("ours", 1, 600), timed("flaky", 1)), square(2), over("copy")
    now = timed("ours", 1.1, 550), Measurement("flaky", error="wrong"), timed("rival", 1)
    new = square(1, *now, tflops=500, name="renamed"), over("clone")
    page = report(save(*old), save(*new, name="b.json", machine={"card": "Other"}), "--compare")
    printed = " ".join(capsys.readouterr().out.split())
    for row in (
        "ours 1.000 1.100 +10.0% 600.0 550.0 -8.3%",
        "flaky 1.000 failed - 600.0 failed -",
        "ours 2.000 2.000 - - - -",
    ):
        assert row in printed and row.split() in page.rows
    for note in ("The cards differ", "the baseline was copy, and is now clone"):
        assert note in printed and note in page.text
    assert "Only in the old file: 2x2x2 nt, bf16, sustained: cuBLAS" in printed
    assert "Only in the new file: 1x1x1 nt (renamed), bf16, sustained: rival" in printed


def test_a_repeated_case_pairs_off_in_order(report, save):
    path = save(square(1, timed("ours", 2)), square(1, timed("ours", 3)))
    rows = report(path, path, "--compare").rows
    assert [row[1:3] for row in rows if len(row) == 7 and row[0] == "ours"] == [
        ["2.000", "2.000"],
        ["3.000", "3.000"],
    ]


def test_the_method_gives_the_meters_own_numbers(report, save):
    text = report(save()).text
    for part in (
        f"Up to {meter._MAX_GRAPH_CALLS} calls",
        f"first {meter._LEAD_IN:.0%}",
        f"windows of {meter._SETTLE_WINDOW_SECONDS} s",
        "within {:.0%}: {} to {} windows".format(meter._SETTLED, *meter._SETTLE_WINDOWS),
        f"fill L2 {meter._L2_MULTIPLE} times",
    ):
        assert part in text


@pytest.mark.parametrize(
    ("sound", "damaged", "message"),
    [
        ("hopper-gemm results", "other", "not a file of hopper-gemm results. Name a file"),
        ('"version": 1', '"version": 2', "version 2. Upgrade"),
        ('"version": 1', '"version": "1"', "no format version. Copy it again"),
        ('"cases": [', '"cases": ', "JSON is broken. Copy it again"),
        ('"dtype": "bf16", ', "", "cases[0].dtype is missing"),
        ('"m": 8', '"m": true', "cases[0].shape.m is not a whole number"),
        ('"watts": 700', '"watts": "700"', "measurements[0].watts is not a number"),
        ('"watts": 700', '"watts": NaN', "watts is out of range"),
        ('"watts": 700', '"vol\\nts": 1', "unknown key 'vol\\nts'. Upgrade"),
        ('"ratio": 1', '"ratio": 0', "not positive"),
        ('"round_ends": []', '"round_ends": [1]', "differ in length"),
    ],
)
def test_a_damaged_file_is_refused(refusal, save, folder, sound, damaged, message):
    text = json.dumps(json.loads((folder / save(square(8))).read_text()))
    (folder / "bad.json").write_text(text.replace(sound, damaged))
    line = refusal("a.json", "bad.json")
    assert "bad.json" in line and message in line


@pytest.mark.parametrize("data", [b"", b"[]", b"\x89PNG\xff", b"[" * 100_000], ids=len)
def test_a_foreign_file_is_refused(refusal, folder, data):
    (folder / "bad.json").write_bytes(data)
    assert "bad.json is not a file of hopper-gemm results" in refusal("bad.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.json", "cannot read missing.json"),
        ("a.json --compare", "two files"),
        ("a.json --html a.json", "a.json is named twice"),
        ("a.json --html f.svg --figure f.svg", "f.svg is named twice"),
        ("a.json --html .", "cannot write ."),
        ("a.json --html no/page.html --figure f.svg", "cannot write no/page.html"),
        ("a.json --figure f.png", "End its name with .svg"),
        ("empty.json --figure f.svg", "no sustained square bf16 product is in empty.json"),
        ("a.json other.json --figure f.svg", "a.json and other.json differ in card"),
    ],
)
def test_a_bad_command_writes_nothing(refusal, save, arguments, message):
    save(case := square(8, timed("ours", 1)))
    save(case, name="other.json", machine={"card": "Other"})
    save(name="empty.json")
    assert message in refusal(*arguments.split())


def test_a_missing_extra_is_named(refusal, save, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in refusal(save())


def test_the_other_commands_work_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delattr("hopper_gemm.bench.report")
    for name in [x for x in sys.modules if x.startswith(("hopper_gemm.bench.rep", "matplotlib."))]:
        monkeypatch.delitem(sys.modules, name)
    cli = runpy.run_path(str(ROOT / "hopper_gemm/bench/cli.py"))
    assert cli["main"](["explain", "64"]) == 0


def test_the_templates_are_package_data_and_dev_has_the_extra():
    settings, package = tomllib.loads((ROOT / "pyproject.toml").read_text()), ROOT / "hopper_gemm"
    patterns = settings["tool"]["setuptools"]["package-data"]["hopper_gemm"]
    shipped = {path for pattern in patterns for path in package.glob(pattern)}
    assert set((package / "bench/report/templates").iterdir()) <= shipped
    extras = settings["project"]["optional-dependencies"]
    assert set(extras["report"]) <= set(extras["dev"])


def test_weights_that_were_timed_at_several_rows_are_plotted_against_them(save, report):
    def case(m, n, ratio):
        results = [timed("cuBLAS", 1), timed("ours", ratio)]
        return Case(Shape(m, n, 512, suite="serve"), "bf16", "burst", results)

    swept = [case(m, 4096, ratio) for m, ratio in [(1000, 1.1), (1, 0.9), (30, 1.0)]]
    page = report(save(*swept, case(1, 768, 1.0), case(30, 768, 1.0)))
    [plot] = page.plots
    assert "Speed of ours over cuBLAS, against rows. serve" in page.text
    assert {"rows", "1", "1000", "4096x512 nt"} <= set(svg_texts(plot))
    assert "768x512 nt" not in svg_texts(plot)
    assert not report(save(*swept[:2])).plots
