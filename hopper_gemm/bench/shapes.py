"""Shapes to benchmark: from the command line, a shipped suite, or a user's CSV file."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hopper_gemm.plan.layout import MAX_SIZE

LAYOUTS = ("nn", "nt", "tn", "tt")
MAX_FILE_BYTES = 1 << 20
_SUITES_FILE = Path(__file__).with_name("suites.csv")
_DELIMITERS = ",;\t|"
_SIZES = ("m", "n", "k")
_TOTALS = frozenset({"total", "totals", "grand total"})  # a row that is no shape
_COLUMNS = (*_SIZES, "layout", "batch", "name", "suite")


@dataclass(frozen=True)
class Shape:
    """`(m, k) @ (k, n)`. The layout has a letter for each: n is row-major, t its transpose."""

    m: int
    n: int
    k: int
    layout: str = "nt"
    batch: int = 1
    name: str = ""
    suite: str = ""

    def __str__(self) -> str:
        batch = f"{self.batch}x" if self.batch > 1 else ""
        return f"{batch}{self.m}x{self.n}x{self.k} {self.layout}"


def parse_shape(text: str, layout: str = "nt") -> Shape:
    """Reads `8192` (a cube), `MxNxK` or `BxMxNxK`."""
    words = re.split("[x×]", text.lower())  # noqa: RUF001
    if len(words) not in (1, 3, 4):
        raise ValueError(f"cannot read the shape {text!r}. Write SIZE, MxNxK or BATCHxMxNxK.")
    sizes = [_size(word, f"in the shape {text!r}, a size") for word in words]
    *batch, m, n, k = sizes * 3 if len(sizes) == 1 else sizes
    return Shape(m, n, k, layout, *batch[:1])  # type: ignore[arg-type]


def suite_names() -> list[str]:
    return list(dict.fromkeys(shape.suite for shape in read_csv(_SUITES_FILE)))


def suite(name: str) -> list[Shape]:
    shapes = [shape for shape in read_csv(_SUITES_FILE) if shape.suite == name.lower()]
    if not shapes:
        raise ValueError(f"there is no suite {name!r}. Choose from: {', '.join(suite_names())}.")
    return shapes


def read_csv(path: Path, layout: str = "nt") -> list[Shape]:
    """Reads a table with columns m, n and k, and optionally layout, batch, name and suite."""
    rows = _rows_from_header(_read_text(path), path)
    header_line, header = next(rows)
    header = [cell.lower() for cell in header]
    if repeated := [name for name in _COLUMNS if header.count(name) > 1]:
        raise ValueError(f"{path}, line {header_line}: keep one column named {repeated[0]}.")
    width = max(index for index, name in enumerate(header) if name) + 1
    shapes = []
    for line, cells in rows:
        words = [cell.lower() for cell in cells]
        if words == header or words[0].startswith("#") or not _TOTALS.isdisjoint(words):
            continue
        try:
            if any(cells[width:]):
                raise ValueError("it has more cells than the header. Quote cells that hold commas.")
            shapes.append(_shape(dict(zip(header, cells, strict=False)), layout))
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
    if not shapes:
        raise ValueError(f"{path} has no shapes below its header, on line {header_line}.")
    return shapes


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB. Split it.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _rows_from_header(text: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """The header, which also reveals the delimiter, then each row that is not empty."""
    lines = io.StringIO(text, newline=None).readlines()
    line = 0
    try:
        for skipped, candidate in enumerate(lines):
            for delimiter in _DELIMITERS:
                line = skipped + 1
                cells = next(
                    csv.reader([candidate], delimiter=delimiter, skipinitialspace=True), []
                )
                if set(_SIZES) <= {cell.strip().lower() for cell in cells}:
                    reader = csv.reader(
                        lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True
                    )
                    for row in reader:
                        if any(cells := [cell.strip() for cell in row]):
                            yield line, cells
                        line = skipped + reader.line_num + 1
                    return
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}. Save the file as CSV.") from None
    raise ValueError(
        f"{path}, line 1: no header follows. Save it as CSV, with a line such as m,n,k,layout."
    )


def _shape(cells: dict[str, str], default_layout: str) -> Shape:
    m, n, k = (_size(cells.get(name, ""), name) for name in _SIZES)
    layout = (cells.get("layout") or default_layout).lower()
    if layout not in LAYOUTS:
        raise ValueError(f"layout is {cells['layout']!r}. Use one of {', '.join(LAYOUTS)}.")
    batch = _size(cells.get("batch") or "1", "batch")
    return Shape(m, n, k, layout, batch, cells.get("name", ""), cells.get("suite", ""))


def _size(text: str, name: str) -> int:
    # Sizes are whole, so three digits after a point or comma can only be thousands. "8.000" alone
    # is ambiguous, and refused.
    text = text.strip()
    size = 0
    if match := re.fullmatch(r"\+?([0-9]{1,12})(?:[.,]0{1,2})?", text):
        size = int(match[1])
    elif match := re.fullmatch(r"([1-9])[.,]([0-9]{1,12})[eE]\+?([0-9]{1,2})", text):
        # "5.03E+04" has lost digits, and is refused.
        digits, places = match[1] + match[2], int(match[3]) + 1
        size = (
            int(digits[:places]) if len(digits) >= places and not digits[places:].strip("0") else 0
        )
    elif not re.fullmatch(r"[0-9]+[.,]000", text) and (
        match := re.fullmatch(
            r"([1-9][0-9]{0,2}([,._'\s])[0-9]{3}(?:\2[0-9]{3})*)(?:[.,]0{1,2})?", text
        )
    ):
        size = int(match[1].replace(match[2], ""))
    if not 0 < size <= MAX_SIZE:
        raise ValueError(f"{name} is {text!r}. Write a whole number from 1 to {MAX_SIZE}.")
    return size
