"""Imports run one way: a module imports only from its own layer and from those below it."""

import ast
import importlib.util
import sys

import pytest

from tests.helpers import ROOT, package_sources

# From the bottom up. `__init__` is the public interface.
LAYERS = [
    "_interrupts",
    "torch_private",
    "plan",
    "device",
    "epilogues",
    "formats",
    "kernels",
    "runtime",
    "gemm",
    "ops",
    "nn",
    "__init__",
    "bench",
    "__main__",
]


def imports(path, source):
    """The full name, in parts, of all that a module imports. `path` is within the package."""
    package = ".".join(["hopper_gemm", *path.split("/")[:-1]])
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ([*module.split("."), alias.name] for alias in node.names)


def layer_of(path):
    return path.split("/")[0].removesuffix(".py")


def layers_reached_above(path, source):
    ours = (name for name in imports(path, source) if name[0] == "hopper_gemm")
    used = {name[1] if name[1:] and name[1] in LAYERS else "__init__" for name in ours}
    return used - set(LAYERS[: LAYERS.index(layer_of(path)) + 1])


def test_every_module_is_in_a_layer():
    assert {layer_of(path) for path in package_sources()} == set(LAYERS)


def test_imports_run_one_way():
    reached = {path: layers_reached_above(path, text) for path, text in package_sources().items()}
    assert {path: layers for path, layers in reached.items() if layers} == {}


@pytest.mark.parametrize(
    ("path", "source", "above"),
    [
        ("plan/a.py", "import hopper_gemm.ops.addmm", {"ops"}),
        ("plan/a.py", "from hopper_gemm.runtime.gpu import is_hopper", {"runtime"}),
        ("gemm/a.py", "from hopper_gemm import epilogues, nn", {"nn"}),
        ("ops/a.py", "from hopper_gemm import matmul", {"__init__"}),
        ("nn/a.py", "import hopper_gemm as hg", {"__init__"}),
        ("plan/a.py", "from .. import kernels", {"kernels"}),
        ("plan/gemm/__init__.py", "from ...gemm import engine", {"gemm"}),
        ("runtime/a.py", "def late():\n    from ..ops import addmm", {"ops"}),
        ("torch_private.py", "from .plan import config", {"plan"}),
        ("__init__.py", "from hopper_gemm.bench import cli", {"bench"}),
        ("plan/float8/a.py", "from ..gemm import spec", set()),
        ("bench/a.py", "from hopper_gemm import matmul", set()),
    ],
)
def test_a_planted_import_is_judged(path, source, above):
    assert layers_reached_above(path, source) == above


def test_planning_needs_the_standard_library_alone():
    sources = {path: text for path, text in package_sources().items() if layer_of(path) == "plan"}
    names = [name for path, text in sources.items() for name in imports(path, text)]
    others = {tuple(name[:2]) for name in names if name[0] not in sys.stdlib_module_names}
    assert others == {("hopper_gemm", "plan")}


def test_no_test_file_is_imported_by_another():
    for path in (ROOT / "tests").rglob("*.py"):
        names = (name for name in imports(path.name, path.read_text()) if name[0] == "tests")
        assert not [name for name in names if any(x.startswith("test_") for x in name)], path
