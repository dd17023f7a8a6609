"""What every plot shares: one look for light and dark pages, and text that stays text."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import matplotlib.style
from matplotlib.figure import Figure

# An image cannot see its page's theme. This grey has a contrast above 4 on white and near-black.
INK = "#777777"


class Pen(NamedTuple):
    colour: str
    marker: str
    glyph: str  # the marker, for a legend in HTML


_BASELINE_PEN = Pen("#8b949e", "o", "●")
_PENS = (
    Pen("#2f81f7", "s", "■"),
    Pen("#d9730d", "^", "▲"),
    Pen("#1a9e77", "D", "◆"),
    Pen("#c65bb5", "v", "▼"),
    Pen("#a89000", "*", "★"),
    Pen("#e5534b", "P", "✚"),
    Pen("#8a6fe8", "X", "✖"),
)
_STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor"], INK),
    **dict.fromkeys(["xtick.color", "ytick.color", "grid.color"], INK),
    "axes.formatter.useoffset": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 11,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10,
    "grid.alpha": 0.25,
    "svg.fonttype": "none",  # the viewer's fonts cover scripts that matplotlib's do not
    "svg.hashsalt": "hopper-gemm",  # so that the same results give the same bytes
    "text.parse_math": False,
}


def pen(index: int) -> Pen:
    """Index 0 is the baseline's."""
    return _PENS[(index - 1) % len(_PENS)] if index else _BASELINE_PEN


@contextlib.contextmanager
def canvas(width_inches: float, height_inches: float) -> Iterator[Figure]:
    """A figure that the user's own matplotlibrc has no say in."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield Figure((width_inches, height_inches))


def to_svg(figure: Figure, is_cropped: bool = False) -> str:
    text = io.StringIO()
    figure.savefig(
        text,
        format="svg",
        transparent=True,
        bbox_inches="tight" if is_cropped else None,
        metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]),
    )
    return text.getvalue()
