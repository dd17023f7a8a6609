"""The pieces in `device/` serve any kernel."""

import ast
import re

import pytest

from hopper_gemm.runtime import compiler
from tests.helpers import ROOT

PACKAGE = ROOT / "hopper_gemm"
FAMILIES = {path.parent.name for path in PACKAGE.glob("kernels/*/__init__.py")}


def words_of_imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from re.findall(r"\w+", ast.unparse(node))


@pytest.mark.parametrize("path", sorted(PACKAGE.glob("device/*.py")), ids=lambda path: path.name)
def test_a_piece_knows_no_family_of_kernels(path):
    source = path.read_text()
    assert "gemm" in FAMILIES and not FAMILIES & set(words_of_imports(source))
    assert "GemmSpec" not in source


@pytest.mark.dsl
@pytest.mark.cardless
def test_another_kernel_compiles_from_the_pieces(tmp_path):
    import cutlass.cute as cute

    from hopper_gemm.device.arguments import typed
    from hopper_gemm.device.memory import Strided
    from tests.device import two_products

    arguments = *[typed(Strided)] * 4, typed(int), typed(int), cute.runtime.make_fake_stream()
    options = f"{compiler._options()} --keep-ptx --dump-dir {tmp_path}"
    cute.compile(two_products.launch, *arguments, options=options)
    [ptx] = (path.read_text() for path in tmp_path.glob("*.ptx"))
    assert set(re.findall(r"wgmma\.mma_async\S*\.(m64n\d+k16)", ptx)) == {"m64n128k16", "m64n64k16"}
    for instruction in (
        "multicast::cluster",
        r"bar(rier)?(\.cta)?\.arrive",
        "stmatrix",
        "setmaxnreg",
    ):
        assert re.search(instruction, ptx)
    assert ptx.count("tensor.4d.global.shared::cta") == 3
