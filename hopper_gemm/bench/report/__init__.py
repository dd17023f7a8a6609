"""`hopper-gemm report`: result files as a page, a figure and a comparison."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from hopper_gemm.bench.report import comparison
from hopper_gemm.bench.results import Results
from hopper_gemm.bench.text import print_line
from hopper_gemm.runtime import files

_EXTRA = ("jinja2", "matplotlib")


def run(paths: Sequence[Path], html: Path, svg: Path | None, compare: bool) -> int:
    """Returns the exit status. Nothing is written unless everything can be."""
    if compare and len(paths) != 2:
        raise ValueError("--compare takes two files. Name the old one, and then the new one.")
    if svg and svg.suffix.lower() != ".svg":
        raise ValueError(f"--figure: {svg} would hold SVG. End its name with .svg.")
    loaded = [(path, Results.load(path)) for path in paths]
    files.check_distinct([html, svg] if svg else [html], paths)
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        names = " ".join(missing)
        raise ValueError(f"a report needs the extra `report`. Run: pip install {names}")
    from hopper_gemm.bench.report import figure, page  # the other commands work without the extra

    texts = {svg: figure.draw(loaded)} if svg else {}
    changes = comparison.compare(loaded[0][1], loaded[1][1]) if compare else None
    texts[html] = page.render(loaded, changes)
    files.write_all({path: text.encode() for path, text in texts.items()})
    if changes:
        print_line(f"Old: {paths[0]}")
        print_line(f"New: {paths[1]}")
        print()
        comparison.print_comparison(changes)
    print_line(f"The page is in {html}." + (f" The figure is in {svg}." if svg else ""))
    return 0
