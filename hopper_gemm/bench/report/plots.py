"""The page's plots: speed against rows; and speed, power and clock over time."""

import base64
import math
from typing import NamedTuple

from hopper_gemm.bench.report import drawing
from hopper_gemm.bench.report.rounds import Timeline
from hopper_gemm.bench.report.suites import Matchup

_MOST_MARKERS = 40
_LEAST_SPAN = 0.1  # of the values' size: a steady card must look steady


class Plot(NamedTuple):
    title: str
    url: str | None  # None if the card gave no readings


def against_rows(matchup: Matchup) -> Plot:
    """A line for each of the matchup's sweeps."""
    with drawing.canvas(7.5, 3) as figure:
        axes = figure.add_axes((0.08, 0.16, 0.68, 0.8), xlabel="rows", xscale="log")
        for index, (weight, ratios) in enumerate(matchup.sweeps.items(), start=1):
            colour, marker, _ = drawing.pen(index)
            rows, speeds = zip(*ratios.items(), strict=True)
            axes.plot(
                rows, speeds, label=weight, color=colour, marker=marker, markersize=4, linewidth=1.2
            )
        axes.axhline(1, color=drawing.INK, linestyle="--", linewidth=1)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.tick_params("x", which="minor", labelbottom=False)
        axes.grid(axis="y")
        axes.legend(title="N x K", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        svg = drawing.to_svg(figure)
    return Plot(f"Speed of {matchup.ours} over {matchup.peer}, against rows", _url(svg))


def pens(timeline: Timeline) -> list[drawing.Pen]:
    names = [result.contender for result in timeline.case.measurements]
    is_alone = len(names) == 1  # a soak has no baseline
    return [drawing.pen(names.index(name) + is_alone) for name, _ in timeline.series]


def over_time(timeline: Timeline, limit_watts: float | None) -> list[Plot]:
    return [
        _plot(timeline, "speed", f"Speed, {timeline.speed_unit}"),
        _plot(timeline, "watts", "Power, W", limit_watts),
        _plot(timeline, "clock_mhz", "Clock, MHz"),
    ]


def _plot(timeline: Timeline, quantity: str, title: str, limit: float | None = None) -> Plot:
    lines = [[getattr(x, quantity) for x in rounds] for _, rounds in timeline.series]
    if all(value is None for values in lines for value in values):
        return Plot(title, None)
    with drawing.canvas(3.5, 2.2) as figure:
        axes = figure.add_axes((0.16, 0.21, 0.8, 0.75), xlabel="seconds into the run")
        for (_, rounds), values, pen in zip(timeline.series, lines, pens(timeline), strict=True):
            axes.plot(
                [x.end for x in rounds],
                [math.nan if value is None else value for value in values],
                color=pen.colour,
                linewidth=1.2,
                # A reading between two gaps has no line to show it.
                marker=pen.marker if len(rounds) <= _MOST_MARKERS or None in values else "",
                markersize=4 if len(rounds) <= _MOST_MARKERS else 1,
            )
        if limit:
            axes.axhline(limit, color=drawing.INK, linestyle="--", linewidth=1)
            title += f" (dashed: the limit, {limit:.0f})"
        low, high = axes.get_ylim()
        margin = max(0, _LEAST_SPAN * abs(high) - (high - low)) / 2
        axes.set_ylim(low - margin, high + margin)
        axes.locator_params(nbins=5)
        axes.grid(axis="y")
        svg = drawing.to_svg(figure)
    return Plot(title, _url(svg))


def _url(svg: str) -> str:
    """As an image, a plot's ids and styles cannot meet another's."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
