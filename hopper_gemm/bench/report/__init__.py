"""`hopper-gemm report`: result files as a page, a figure and a comparison."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from hopper_gemm.bench.report import comparison, outputs
from hopper_gemm.bench.results import Results

_EXTRA = ("jinja2", "matplotlib")


def run(paths: Sequence[Path], html: Path, svg: Path | None, compare: bool) -> int:
    """Returns the exit status. Nothing is written unless everything can be."""
    if compare and len(paths) != 2:
        raise ValueError("--compare takes two files. Name the old one, and then the new one.")
    if svg and svg.suffix.lower() != ".svg":
        raise ValueError(f"--figure: {svg} would hold SVG. End its name with .svg.")
    files = [(path, Results.load(path)) for path in paths]
    outputs.check([html, svg] if svg else [html], paths)
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        names = " ".join(missing)
        raise ValueError(f"a report needs the extra `report`. Run: pip install {names}")
    from hopper_gemm.bench.report import figure, page  # the other commands work without the extra

    texts = {svg: figure.draw(files)} if svg else {}
    changes = comparison.compare(files[0][1], files[1][1]) if compare else None
    texts[html] = page.render(files, changes)
    outputs.write(texts)
    if changes:
        print(f"Old: {paths[0]}\nNew: {paths[1]}\n")
        comparison.print_comparison(changes)
    print(f"The page is in {html}." + (f" The figure is in {svg}." if svg else ""))
    return 0
