"""A CSV file as a spreadsheet saves it, cut into a header and rows of cells."""

import csv
import io
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

MAX_FILE_BYTES = 1 << 20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DELIMITERS = ",;\t|"


class Row(NamedTuple):
    line: int
    cells: list[str]


class Sheet(NamedTuple):
    delimiter: str
    preamble: list[int]  # the lines above the header that hold something
    header: Row
    rows: list[Row]  # that are not empty


def read(path: Path, is_header: Callable[[list[str]], bool]) -> Sheet:
    """The header is the first line that passes for one, and it also reveals the delimiter."""
    lines = io.StringIO(_text(path), newline=None).readlines()
    for above, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            first = next(_rows(path, [line], above, delimiter, strict=False), None)
            if first and is_header(first.cells):
                header, *rows = _rows(path, lines[above:], above, delimiter, strict=True)
                preamble = [n for n, text in enumerate(lines[:above], 1) if _has_content(text)]
                return Sheet(delimiter, preamble, header, rows)
    raise ValueError(
        f"{path}, line 1: no header follows. Save it as CSV, with a line such as m,n,k,layout."
    )


def _text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB. Split it.")
    # The default threshold is for prose, and would refuse a table for its punctuation.
    text = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    if text is None:
        raise ValueError(f"{path} is not UTF-8, UTF-16 or Windows-1252. Save it as CSV, in UTF-8.")
    return str(text)


def _rows(path: Path, lines: list[str], above: int, delimiter: str, strict: bool) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = above + 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield Row(line, cells)
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}. Save the file as CSV.") from None


def _has_content(line: str) -> bool:
    return line.strip(_DELIMITERS + ' "\n') not in ("", "sep=")  # the latter is a hint for Excel
