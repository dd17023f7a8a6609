"""The README's figure: speed over cuBLAS and TFLOP per joule, on sustained bf16 squares."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes

from hopper_gemm.bench.report import drawing
from hopper_gemm.bench.report.labels import card_title, shortened
from hopper_gemm.bench.results import Case, Measurement, Results
from hopper_gemm.bench.runner import BASELINE

_ROW_INCHES = 0.23
_TITLE_INCHES = 0.75
_LABEL_ROOM = 0.3  # of the bars' span, for the number at the end of the longest

_Bars = list[tuple[int, float | None, str]]  # row, value, colour


def draw(files: Sequence[tuple[Path, Results]]) -> str:
    card, cases = _squares(files)
    rows: list[Case | Measurement | None] = []  # a heading, a bar or a gap
    for case in cases:
        rows += [case, *(result for result in case.measurements if result.ratio), None]
    bars = [(row, x) for row, x in enumerate(rows) if isinstance(x, Measurement)]
    names = list(dict.fromkeys(result.contender for _, result in bars))
    colours = {name: drawing.pen(index).colour for index, name in enumerate(names)}
    height = len(rows) * _ROW_INCHES + _TITLE_INCHES
    with drawing.canvas(7.5, height) as figure:
        area = {"left": 0.22, "right": 1, "bottom": 0, "top": 1 - _TITLE_INCHES / height}
        speed, energy = figure.subplots(1, 2, sharey=True, gridspec_kw={**area, "wspace": 0.1})
        title = f"Sustained square bf16 products on {shortened(card, 60)}"
        figure.suptitle(title, y=1, fontsize=12, fontweight="bold")
        ratios = [(row, x.ratio, colours[x.contender]) for row, x in bars]
        _panel(speed, f"Speed over {BASELINE}", ratios, origin=1)
        efficiencies = [(row, x.tflop_per_joule, colours[x.contender]) for row, x in bars]
        _panel(energy, "TFLOP per joule", efficiencies, origin=0)
        speed.set_yticks(range(len(rows)), [_label(row) for row in rows])
        speed.set_ylim(len(rows) - 1.2, -0.5)
        for label, row in zip(speed.get_yticklabels(), rows, strict=True):
            label.set_fontweight("bold" if isinstance(row, Case) else "normal")
        return drawing.to_svg(figure, is_cropped=True)


def _squares(files: Sequence[tuple[Path, Results]]) -> tuple[str, list[Case]]:
    """The card, and the last measurement of each size and layout."""
    cards, cases = {}, {}
    for path, results in files:
        for case in filter(_is_drawn, results.cases):
            cards[card_title(results)] = path
            cases[case.shape.m, case.shape.layout != "nt", case.shape.layout] = case
    if not cases:
        raise ValueError(
            f"--figure: no sustained square bf16 product is in "
            f"{' or '.join(str(path) for path, _ in files)}. `hopper-gemm bench` measures three."
        )
    if len(cards) > 1:
        raise ValueError(
            f"--figure: {' and '.join(map(str, cards.values()))} differ in card or power limit. "
            "Name the files of one."
        )
    return next(iter(cards)), [cases[key] for key in sorted(cases)]


def _is_drawn(case: Case) -> bool:
    shape = case.shape
    return (
        (case.op, case.dtype, case.mode, shape.batch) == ("matmul", "bf16", "sustained", 1)
        and shape.m == shape.n == shape.k
        and any(result.ratio for result in case.measurements[1:])
        and case.measurements[0].contender == BASELINE
    )


def _label(row: Case | Measurement | None) -> str:
    if isinstance(row, Case):
        layout = "" if row.shape.layout == "nt" else f", {row.shape.layout}"
        return shortened(f"{row.shape.m} cubed{layout}", 32)
    return shortened(row.contender, 32) if row else ""


def _panel(axes: Axes, title: str, bars: _Bars, origin: float) -> None:
    for row, value, colour in bars:
        end = origin if value is None else value
        axes.barh(row, end - origin, left=origin, height=0.72, color=colour)
        label = "not measured" if value is None else f"{value:.3f}"
        place = (max(end, origin), row)
        axes.annotate(label, place, (4, 0), textcoords="offset points", va="center")
    ends = [origin, *(value for _, value, _ in bars if value is not None)]
    span = max(max(ends) - min(ends), 0.05)  # noise must not fill the panel
    axes.set_xlim(min(ends) - 0.02 * span, min(ends) + (1 + _LABEL_ROOM) * span)
    axes.axvline(origin, color=drawing.INK, linewidth=0.8)
    axes.set_title(f"{title} (bars from {origin})", loc="left")
    axes.set_xticks([])
    axes.tick_params(length=0, pad=6)
    axes.spines[:].set_visible(False)
