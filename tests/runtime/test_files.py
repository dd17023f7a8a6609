"""Every file of ours is the old one or the new one, whole."""

import contextlib
import os
import resource
import signal
import stat
import subprocess
import sys

import pytest

import hopper_gemm as hg
from hopper_gemm.bench.cli import main
from hopper_gemm.bench.results import Case, Results
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.plan.card import H100
from hopper_gemm.runtime import files, tuning
from tests.helpers import ROOT, meta, problem_for

CASE = Case(Shape(8, 8, 8), "bf16", "burst", [])
OLD = b'{"format": "hopper-gemm tuning", "version": 1, "cards": {}}'  # so that `tune` adds to it


@pytest.fixture(params=["results", "tuning", "report"])
def write(request, monkeypatch):
    def tune(path):
        monkeypatch.setenv("HOPPER_GEMM_TUNING_FILE", str(path))
        tuning.record(H100, {problem_for(*meta(8, 8, 8)): hg.Config()})

    def report(path):
        if main(["report", str(ROOT / "tests/data/results-v1.json"), f"--html={path}"]):
            raise OSError("cannot write")

    return {"results": Results({}, [CASE]).save, "tuning": tune, "report": report}[request.param]


@contextlib.contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def run_with_files(code, *arguments, **options):
    """The module alone, since the package takes seconds to import."""
    start = f"import runpy; globals().update(runpy.run_path({files.__file__!r}))\n"
    return subprocess.run([sys.executable, "-c", start + code, *arguments], check=False, **options)


def test_a_full_disk_leaves_the_old_file(write, tmp_path, capsys):
    write(tmp_path / "warm")  # matplotlib has caches of its own to write
    (path := tmp_path / "file").write_bytes(OLD)
    with pytest.raises(OSError, match="cannot write"), room_for(100):
        write(path)
    assert path.read_bytes() == OLD and not list(tmp_path.glob(".*"))


def test_a_kill_leaves_the_old_file(tmp_path):
    (path := tmp_path / "file").write_bytes(OLD)
    code = """if True:
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        write(Path(sys.argv[1]), bytes(1000))
    """
    assert run_with_files(code, path).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == OLD


def test_a_link_and_a_mode_stay(write, tmp_path):
    (target := tmp_path / "target").write_bytes(OLD)
    target.chmod(0o640)
    (link := tmp_path / "link").symlink_to("target")
    write(link)
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o640
    assert len(target.read_bytes()) > len(OLD)


def test_a_link_to_no_file_yet_gets_one_with_the_usual_mode(write, tmp_path):
    (link := tmp_path / "link").symlink_to("target")
    write(link)
    (usual := tmp_path / "usual").touch()
    assert link.is_symlink() and (tmp_path / "target").stat().st_mode == usual.stat().st_mode


def test_a_read_only_file_is_refused(write, tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(OLD)
    path.chmod(0o444)
    if os.geteuid() == 0:  # root may write anything
        access = os.access
        monkeypatch.setattr(os, "access", lambda x, *a, **k: x != path and access(x, *a, **k))
    with pytest.raises(OSError, match="cannot write"):
        write(path)
    assert path.read_bytes() == OLD


def test_of_several_files_all_are_written_or_none(tmp_path):
    with pytest.raises(OSError, match=r"cannot write .*large"), room_for(100):
        files.write_all({tmp_path / "small": b"1", tmp_path / "large": bytes(1000)})
    assert list(tmp_path.iterdir()) == []


def test_standard_output_keeps_its_order_when_it_is_a_file(tmp_path):
    code = "print('a'); write(Path('/dev/stdout'), b'b'); print('c')"
    with (tmp_path / "log").open("w") as log:
        run_with_files(code, stdout=log)
    assert (tmp_path / "log").read_text() == "a\nbc\n"


def test_a_pipe_stays_and_gets_a_runs_results_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    results = Results({})
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with results.saving(pipe) as save:
            for _ in range(2):
                results.cases.append(CASE)
                save()
        (tmp_path / "copy").write_bytes(reader.read())
    assert pipe.is_fifo() and Results.load(tmp_path / "copy").cases == [CASE, CASE]


def test_a_file_gets_a_runs_results_as_they_come(tmp_path):
    with Results({}, [CASE]).saving(tmp_path / "file") as save:
        save()
        assert Results.load(tmp_path / "file").cases == [CASE]
