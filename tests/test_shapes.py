import pytest

from hopper_gemm.bench import shapes
from hopper_gemm.bench.shapes import Shape

PLAIN = "name,m,n,k,layout\nqkv é,8192,6144,4096,nt\ndown,16,4096,14336,tn\n"
SHAPES = [Shape(8192, 6144, 4096, "nt", name="qkv é"), Shape(16, 4096, 14336, "tn", name="down")]
SAVED = {
    "plain": PLAIN.encode(),
    "semicolons": PLAIN.replace(",", ";").encode(),
    "tabs in UTF-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "a BOM and CRLF": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows-1252 and CR": PLAIN.replace("\n", "\r").encode("cp1252"),
    "other case": PLAIN.replace("m,n,k,layout", "M, N, K, Layout").replace("tn", "TN").encode(),
    "empty rows": PLAIN.replace("\n", "\n,,,,\n\n").encode(),
    "a title": f"sep=,\nMy shapes, for a model,,,\n\n{PLAIN}".encode(),
    "decimals": PLAIN.replace("4096", "4096.00").encode(),
    "thousands": PLAIN.replace("14336", '"14,336"').replace("8192", "8 192").encode(),
    "exponents": PLAIN.replace("8192", "8.192E+03").replace("16,", "1.60E+01,").encode(),
    "a total": f"{PLAIN}Total,8208,10240,18432,\n".encode(),
    "trailing cells": PLAIN.replace("\n", ",,\n").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_a_spreadsheet_saves_it(tmp_path, form):
    (tmp_path / "shapes.csv").write_bytes(SAVED[form])
    assert shapes.read_csv(tmp_path / "shapes.csv") == SHAPES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\n\nm,n,k\n1,2,3\n\n4,x,6\n", "line 6: n is 'x'"),
        ("m,n,k\n1,2\n", "line 2: k is ''"),
        ("m,n,k\n0,2,3\n", "line 2: m is '0'"),
        ("m,n,k\n1.5,2,3\n", "line 2: m is '1.5'"),
        ("m,n,k\n8.000,2,3\n", "line 2: m is '8.000'"),
        ("m,n,k\n5.03E+04,2,3\n", "line 2: m is '5.03E"),
        ("m,n,k\n8,192,2,3\n", "line 2: it has more cells"),
        ("m,n,k,\n8,192,2,3\n", "line 2: it has more cells"),
        ("m,n,k,layout\n1,2,3,row\n", "line 2: layout is 'row'"),
        ("m,n,k,M\n1,2,3,4\n", "line 1: keep one column named m"),
        ('m,n,k,name\n1,2,3,"open\n4,5,6,next\n', "line 2"),
        ("1,2,3\n", "no header"),
        ("", "no header"),
        ("m,n,k\n", "no shapes"),
        ("m,n,k\n" + "1,2,3\n" * 200_000, "larger than 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_named_by_line(tmp_path, text, message):
    (tmp_path / "shapes.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        shapes.read_csv(tmp_path / "shapes.csv")


def test_shapes_on_the_command_line():
    assert shapes.parse_shape("64", "tn") == Shape(64, 64, 64, "tn")
    assert shapes.parse_shape("5X1x2x3") == Shape(1, 2, 3, batch=5)
    with pytest.raises(ValueError, match="MxNxK"):
        shapes.parse_shape("1x2")


def test_the_shipped_suites():
    sizes = {name: len(shapes.suite(name)) for name in shapes.suite_names()}
    assert sizes == {"square": 3, "train": 30, "decode": 15, "mid": 6, "unaligned": 4}
