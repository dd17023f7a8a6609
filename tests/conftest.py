import importlib.util
import os
import shutil
import tempfile

import hypothesis
import pytest
import torch

from hopper_gemm.bench.machine import has_hopper
from hopper_gemm.gemm import memo
from tests.helpers import ROOT

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

NO_GPU = "needs a Hopper GPU"
NO_CARD_NEEDED = "needs no card"


def pytest_addoption(parser):
    parser.addoption("--stress-seconds", type=float, default=8, help="of the threads' stress test")


def pytest_configure(config):
    # The workers inherit these. Kernels are kept from run to run, but apart from the user's own.
    if not hasattr(config, "workerinput"):
        folder = tempfile.mkdtemp(prefix="hopper-gemm-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        os.environ.setdefault("HOPPER_GEMM_CACHE_DIR", str(ROOT / ".pytest_cache/kernels"))
        os.environ["HOPPER_GEMM_WARM_UP"] = "0"  # or each `convert` would compile a model's worth
        os.environ["HOPPER_GEMM_TUNING_FILE"] = f"{folder}/tuning.json"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_sanitizer.py")  # the longest starts first


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_hopper():
        pytest.skip(NO_GPU)
    if item.get_closest_marker("cardless") and has_hopper():
        pytest.skip(NO_CARD_NEEDED)
    if item.get_closest_marker("dsl") and importlib.util.find_spec("cutlass") is None:
        pytest.skip("needs the CuTe DSL")
    torch.manual_seed(0)


def pytest_runtest_teardown():
    # Sixteen workers share the card.
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


def pytest_terminal_summary(terminalreporter):
    notes = {
        NO_GPU: "No Hopper GPU here: {} GPU tests were skipped, and no kernel was run.",
        NO_CARD_NEEDED: "{} tests that need no card were skipped. "
        "To run them: CUDA_VISIBLE_DEVICES= scripts/test",
    }
    for reason, note in notes.items():
        skipped = terminalreporter.stats.get("skipped", [])
        if count := sum(reason in str(report.longrepr) for report in skipped):
            terminalreporter.write_line(note.format(count), yellow=True)


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.cardless),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request):
    return request.param


@pytest.fixture
def tuning_file(tmp_path, monkeypatch):
    path = tmp_path / "tuning.json"
    monkeypatch.setenv("HOPPER_GEMM_TUNING_FILE", str(path))
    memo.forget()
    yield path
    memo.forget()


@pytest.fixture
def allow_tf32():
    previous = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = previous
