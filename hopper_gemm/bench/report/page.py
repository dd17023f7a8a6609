"""Fills the page's templates in."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from hopper_gemm.bench import table
from hopper_gemm.bench.report import comparison, labels, plots, rounds, suites
from hopper_gemm.bench.results import Results
from hopper_gemm.bench.table import number
from hopper_gemm.bench.text import printable

_BAR_REACH = 1.5  # a ratio beyond it, or below its inverse, runs off the scale


class _Bar(NamedTuple):
    percent: float  # of the whole track, which has 1 in its middle
    is_clipped: bool


def render(files: Sequence[tuple[Path, Results]], changes: comparison.Comparison | None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, ratio_bar=_ratio_bar, timeline=rounds.timeline)
    environment.globals.update(
        comparison=comparison,
        labels=labels,
        plots=plots,
        suites=suites,
        table=table,
        bar_reach=_BAR_REACH,
    )
    # A page is passed around, so it shows folders only where it must tell files apart.
    has_namesakes = len({path.name for path, _ in files}) < len(files)
    named = [(str(path) if has_namesakes else path.name, results) for path, results in files]
    return environment.get_template("page.html").render(files=named, changes=changes)


def _printable(value: Any) -> Any:
    is_markup = hasattr(value, "__html__")  # a macro's output, which has been through here
    return value if is_markup else printable(str(value))


def _ratio_bar(ratio: float) -> _Bar:
    reach = abs(math.log(ratio, _BAR_REACH))
    return _Bar(50 * min(reach, 1), reach > 1)
