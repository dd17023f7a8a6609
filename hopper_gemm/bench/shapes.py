"""Shapes to benchmark: from the command line, a shipped suite, or a user's CSV file."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hopper_gemm.bench import columns, sheet
from hopper_gemm.bench.columns import SIZES, parse_size

_SUITES_FILE = Path(__file__).with_name("suites.csv")
_TOTALS = frozenset({"total", "totals", "grandtotal", "subtotal", "sum"})
_NUMBERS = (*SIZES, "batch", "groups")
_LABELS = ("name", "suite")
_FORMULA_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A")  # a spreadsheet's, which is no comment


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
    groups: int = 0  # that cut K in the layout tn, and the rows in the others; 0 for none

    def __str__(self) -> str:
        batch = f"{self.batch}x" if self.batch > 1 else ""
        return f"{batch}{self.m}x{self.n}x{self.k} {self.layout}{self.in_groups}"

    @property
    def in_groups(self) -> str:
        """The words that follow a grouped product's sizes and layout."""
        return f" in {self.groups} group{'s' * (self.groups > 1)}" if self.groups else ""


class Listing(NamedTuple):
    """What a CSV file holds."""

    products: list[tuple[Shape, str]]  # each with its dtype
    notes: list[str]  # on every column and row that was not read, or was read in doubt


def split_sizes(text: str) -> list[str]:
    return re.split("[x×]", text.lower())  # noqa: RUF001


def parse_shape(text: str, layout: str = "nt", groups: int = 0) -> Shape:
    """Reads `8192` (a cube), `MxNxK` or `BxMxNxK`."""
    words = split_sizes(text)
    if len(words) not in (1, 3, 4):
        raise ValueError(f"cannot read the shape {text!r}. Write SIZE, MxNxK or BATCHxMxNxK.")
    sizes = [parse_size(word, f"in the shape {text!r}, a size") for word in words]
    *batch, m, n, k = sizes * 3 if len(sizes) == 1 else sizes
    return Shape(m, n, k, layout, batch[0] if batch else 1, groups=groups)


def suite_names() -> list[str]:
    return list(dict.fromkeys(shape.suite for shape in read_csv(_SUITES_FILE)))


def suite(name: str) -> list[Shape]:
    shapes = [shape for shape in read_csv(_SUITES_FILE) if shape.suite == name.lower()]
    if not shapes:
        raise ValueError(f"there is no suite {name!r}. Choose from: {', '.join(suite_names())}.")
    return shapes


def read_csv(path: Path) -> list[Shape]:
    """The shapes alone, for a file such as the suites', which has nothing else to tell."""
    return [shape for shape, _ in read_listing(path).products]


def read_listing(path: Path, layout: str = "nt", dtype: str = "bf16", groups: int = 0) -> Listing:
    """Reads a table of products. The other arguments are for the rows that give none."""
    table = sheet.read(path, lambda cells: set(SIZES) <= set(map(columns.column_of, cells)))
    line = table.header.line
    products: list[tuple[Shape, str]] = []
    notes = [(number, "skipped, since it is above the header.") for number in table.preamble]
    try:
        header = _Header(table)
        if header.unread:
            notes.append((line, f"these columns are not read: {', '.join(header.unread)}."))
        for line, cells in table.rows:
            if reason := _reason_to_skip(header, cells, products):
                notes.append((line, f"skipped {_quoted(cells)}, since it {reason}."))
                continue
            header.check_alignment(cells)
            products.append(_product(header.named(cells), layout, dtype, groups))
            if _says_total(cells) or re.match(r"#(?![0-9])", cells[0]):
                notes.append((line, f"read {_quoted(cells)} as a shape. Delete it if it is none."))
    except ValueError as error:
        raise ValueError(f"{path}, line {line}: {error}") from None
    if not products:
        raise ValueError(f"{path} has no shapes below its header, on line {table.header.line}.")
    return Listing(products, [f"{path}, line {number}: {note}" for number, note in notes])


class _Header:
    """Which cell of a row holds what."""

    def __init__(self, table: sheet.Sheet) -> None:
        self.titles = table.header.cells
        self.places: dict[str, int] = {}
        self.unread: list[str] = []
        self._delimiter = table.delimiter
        self._width = max(index for index, title in enumerate(self.titles) if title) + 1
        self._holds_text: list[bool] = []
        words = list(map(columns.squeezed, self.titles))
        for index, title in enumerate(self.titles[: self._width]):
            column = columns.column_of(title)
            cells = [x for _, row in table.rows for x in row[index : index + 1] if x]
            if (
                (words[index] == "b" and "a" in words)  # an operand
                or (words[index] == "type" and not any(map(columns.is_dtype, cells)))
                or (column == "name" != words[index] and ("name" in words or column in self.places))
            ):
                column = None
            if column in self.places:
                first = self.titles[self.places[column]]
                raise ValueError(f"keep one column named {column}, of {first!r} and {title!r}.")
            if column:
                self.places[column] = index
            elif title or cells:
                self.unread.append(repr(title) if title else f"number {index + 1}")
            has_words = any(cell[0].isalpha() for cell in cells)
            self._holds_text.append(column in _LABELS or (column is None and has_words))

    def named(self, cells: list[str]) -> dict[str, str]:
        return {name: cells[at] if at < len(cells) else "" for name, at in self.places.items()}

    def check_alignment(self, cells: list[str]) -> None:
        """Refuses a row in which a comma between thousands may have split a number in two."""
        if any(cells[self._width :]):
            raise ValueError("it has more cells than the header. Quote cells that hold commas.")
        if self._delimiter != ",":
            return
        for at in (self.places[name] for name in _NUMBERS if name in self.places):
            pair = ",".join(cells[at : at + 2])
            if not re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", pair):
                continue
            doubt = f"{pair} may be one number or two. Write sizes without commas"
            if cells[at + 1].startswith("0"):
                raise ValueError(f"{doubt} or leading zeros.")
            # A split pushes a number along, into the next column of text.
            text = next((x for x in range(at + 1, self._width) if self._holds_text[x]), len(cells))
            if text < len(cells) and cells[text].isdecimal():
                raise ValueError(f"{doubt}, or put a letter in {self.titles[text]!r}.")


def _reason_to_skip(header: _Header, cells: list[str], above: list[tuple[Shape, str]]) -> str:
    named, sizes = header.named(cells), None
    with contextlib.suppress(ValueError):
        sizes = [parse_size(named[name], name) for name in SIZES]
    if _says_total(cells) and (sizes is None or _adds_up(sizes, above)):
        return "is a row of totals"
    if sizes:
        return ""
    if all(columns.column_of(named[name]) == name for name in header.places):
        return "repeats the header"
    if any(_FORMULA_ERROR.fullmatch(named[name]) for name in SIZES):
        return ""
    if cells[0].startswith("#"):
        return "is a comment"
    first, *others = filter(None, cells)
    is_heading = first[0].isalpha() and not others
    return "has no sizes" if is_heading or not re.search(r"\d", "".join(cells)) else ""


def _says_total(cells: list[str]) -> bool:
    return not _TOTALS.isdisjoint(map(columns.squeezed, cells))


def _adds_up(sizes: list[int], above: list[tuple[Shape, str]]) -> bool:
    """Whether they are the sums of the last few shapes' sizes."""
    m, n, k = sizes
    for shape, _ in reversed(above):
        m, n, k = m - shape.m, n - shape.n, k - shape.k
        if m <= 0:
            break
    return m == n == k == 0


def _quoted(cells: list[str]) -> str:
    return repr(" ".join(filter(None, cells))[:60])


def _product(cells: dict[str, str], layout: str, dtype: str, groups: int) -> tuple[Shape, str]:
    m, n, k = (parse_size(cells[name], name) for name in SIZES)
    batch = parse_size(cells.get("batch") or "1", "batch")
    groups = columns.parse_groups(cells.get("groups") or str(groups), "groups")
    name, suite = (cells.get(label, "") for label in _LABELS)
    shape = Shape(m, n, k, _layout(cells, layout), batch, name, suite, groups)
    return shape, columns.parse_dtype(cells.get("dtype") or dtype)


def _layout(cells: dict[str, str], default: str) -> str:
    layout = columns.parse_layout(cells.get("layout") or default)
    operands = ("trans_a", "trans_b")
    if not any(map(cells.get, operands)):
        return layout
    by_operand = "".join(
        columns.parse_transposition(cells.get(name, letter), name)
        for name, letter in zip(operands, layout, strict=True)
    )
    if cells.get("layout") and by_operand != layout:
        raise ValueError(f"layout is {layout}, but the transposes make it {by_operand}. Keep one.")
    return by_operand
