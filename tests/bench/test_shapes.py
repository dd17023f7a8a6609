import pytest

from hopper_gemm.bench import shapes
from hopper_gemm.bench.cli import main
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
        ("m,n,k,name\n4,096,128,256\n", "line 2: 4,096 may be one number or two"),
        ("m,n,k,name\n8,192,128,256\n", "line 2: 8,192 may be one number or two"),
        ("m,n,k,b,notes\n1,2,3,4,first\n64,14,336,128,2\n", "line 3: 14,336 may be one"),
        ("m,n,k,B,batch\n1,2,3,4,5\n", "line 1: keep one column named batch"),
        ("m,n,k,dtype\n1,2,3,int8\n", "line 2: dtype is 'int8'"),
        ("m,n,k,transA,transB\n1,2,3,T,\n", "line 2: trans_b is ''"),
        ("m,n,k,layout,transA\n1,2,3,nt,T\n", "line 2: layout is nt, but .* tt"),
        ("m,n,k\n1,2,3\n#DIV/0!,2,3\n", "line 3: m is '#DIV/0!'"),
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


@pytest.fixture
def listing(tmp_path):
    def listing(text, encoding="utf-8"):
        (tmp_path / "shapes.csv").write_bytes(text.encode(encoding))
        return shapes.read_listing(tmp_path / "shapes.csv")

    return listing


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["é", "Größe", "4k×4k", "µ²", "€", "a\x1b[2J", "?!*&" * 9])  # noqa: RUF001
def test_a_name_survives_its_encoding(listing, name, encoding):
    [(shape, _)] = listing(f"m,n,k,name\n1,2,3,{name}\n", encoding).products
    assert shape.name == name


@pytest.mark.parametrize(
    ("titles", "cells", "fields", "dtype"),
    [
        *((x, "5", {"batch": 5}, "bf16") for x in ("B", "Batch Size", "batch_count", "bs")),
        ("dtype", "torch.float16", {}, "fp16"),
        ("Data Type", "FP8_E4M3", {}, "fp8"),
        ("type", "float", {}, "fp32"),
        ("dtype", "", {}, "bf16"),
        ("transA,transB", "T,N", {"layout": "tn"}, "bf16"),
        ("trans_a,Transpose B", "FALSE,0", {"layout": "nn"}, "bf16"),
        ("transA", "1.0", {"layout": "tt"}, "bf16"),
        ("layout,A layout", "T/N,column-major", {"layout": "tn"}, "bf16"),
        ("Layer", "qkv", {"name": "qkv"}, "bf16"),
    ],
)
def test_usual_spellings_change_the_product(listing, titles, cells, fields, dtype):
    read = listing(f"M (tokens),size_n,K,{titles}\n1,2,3,{cells}\n")
    assert read == ([(Shape(1, 2, 3, **fields), dtype)], [])


def test_other_columns_are_named_in_one_line(listing):
    products, [note] = listing("m,n,k,count,,type,A,B,label,name\n1,128,256,4,x,mlp,5,6,y,z\n")
    assert products == [(Shape(1, 128, 256, name="z"), "bf16")]
    assert note.endswith("not read: 'count', number 5, 'type', 'A', 'B', 'label'.")


def test_every_row_is_read_or_named(listing):
    rows = [
        ("early,9,9,9", "above the header"),
        ("name,m,n,k", None),
        ("#1 qkv,1,2,3", None),
        ("total,4,5,6", "as a shape"),
        ("Total,5,7,9", "a row of totals"),
        ("# to do, later", "a comment"),
        ("Decoder,,,", "no sizes"),
        ("-,rows,columns,depth", "no sizes"),
        ("Name,M,N,K", "repeats the header"),
        ("#old,7,8,9", "as a shape"),
    ]
    products, notes = listing("\n".join(text for text, _ in rows))
    assert [shape.name for shape, _ in products] == ["#1 qkv", "total", "#old"]
    reasons = [(line, reason) for line, (_, reason) in enumerate(rows, 1) if reason]
    for note, (line, reason) in zip(notes, reasons, strict=True):
        assert f"line {line}:" in note and reason in note


def test_the_command_runs_each_rows_own_product(tmp_path, capsys):
    (path := tmp_path / "shapes.csv").write_text("m,n,k,dtype,us\n64,64,64,half,1\n64,64,64,,2\n")
    assert main(["explain", f"--csv={path}", "--dtype=tf32"]) == 0
    out, err = capsys.readouterr()
    assert out.index("gemm_fp16") < out.index("gemm_tf32") and "'us'" in err


def test_shapes_on_the_command_line():
    assert shapes.parse_shape("64", "tn") == Shape(64, 64, 64, "tn")
    assert shapes.parse_shape("5X1x2x3") == Shape(1, 2, 3, batch=5)
    with pytest.raises(ValueError, match="MxNxK"):
        shapes.parse_shape("1x2")


def test_the_shipped_suites():
    sizes = {name: len(shapes.suite(name)) for name in shapes.suite_names()}
    assert sizes == {"square": 3, "train": 30, "decode": 15, "serve": 108, "mid": 6, "unaligned": 4}
