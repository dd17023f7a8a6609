"""The command among pipes, signals and terminals."""

import os
import signal
import subprocess
import sys
import time

import pytest

from hopper_gemm.bench import table
from hopper_gemm.bench.cli import main
from hopper_gemm.bench.results import Case, Measurement, Results
from hopper_gemm.bench.shapes import Shape
from tests.helpers import ROOT

ESCAPE = "\x1b]0;title\x07\x9b2J"
SCRIPT = "import sys\nfrom hopper_gemm.bench.cli import main\nsys.exit(main())"  # as pip writes it
# Stands in for torch, so that Ctrl-C comes in the middle of its import.
SLOW_IMPORT = "import time\nprint('importing', flush=True)\ntime.sleep(60)"


@pytest.fixture
def start(tmp_path):
    for name in ("hopper-gemm", "program.py"):
        (tmp_path / name).write_text(SCRIPT)
    path = os.pathsep.join(filter(None, [str(tmp_path), str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "", "HOPPER_GEMM_CACHE_DIR": "cache"}

    def start(command, stdout=subprocess.PIPE):
        return subprocess.Popen(
            [sys.executable, *command.split()],
            cwd=tmp_path,
            env=os.environ | settings,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may ignore it
        )

    return start


def interrupt(process):
    """As a terminal does. Returns the exit status and stderr."""
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=60)[1]
    return process.returncode, errors


@pytest.mark.parametrize("command", ["hopper-gemm", "-m hopper_gemm", "-B -mhopper_gemm"])
def test_ctrl_c_during_start_up_is_quiet(start, tmp_path, command):
    (tmp_path / "torch.py").write_text(SLOW_IMPORT)
    process = start(f"{command} explain 64")
    assert process.stdout.readline() == "importing\n"
    assert interrupt(process) == (130, "")


@pytest.mark.parametrize("command", ["program.py", "-m package", "-m package -m hopper_gemm"])
def test_ctrl_c_in_another_program_raises_as_usual(start, tmp_path, command):
    (tmp_path / "torch.py").write_text(SLOW_IMPORT)
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("import hopper_gemm")
    process = start(command)
    assert process.stdout.readline() == "importing\n"
    assert interrupt(process)[1].endswith("KeyboardInterrupt\n")


@pytest.mark.dsl
@pytest.mark.cardless
def test_ctrl_c_while_compiling_is_quiet(start, tmp_path):
    process = start("-m hopper_gemm compile")
    while process.poll() is None and not any(tmp_path.glob("cache/*.o")):
        time.sleep(0.05)
    assert interrupt(process) == (130, "")


@pytest.mark.cardless
@pytest.mark.parametrize("arguments", ["explain --suite train", "explain 64", "--help"])
def test_a_closed_pipe_is_quiet(start, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    process = start(f"-m hopper_gemm {arguments}", stdout=writer)
    os.close(writer)
    assert process.communicate()[1] == "" and process.returncode in (0, 141)


def is_plain(text):
    return "title" in text and text.replace("\n", "").isprintable()


def test_control_characters_in_results_are_shown_as_text(capsys):
    timed = [Measurement(ESCAPE, seconds=1e-6, ratio=1)] * 2 + [Measurement("b", error=ESCAPE)]
    case = Case(Shape(8, 8, 8, name=ESCAPE, suite=ESCAPE), "bf16", "burst", timed, skipped=ESCAPE)
    table.print_results(Results({"card": ESCAPE, "power_limit_watts": 1, "driver": ""}, [case]))
    assert is_plain(capsys.readouterr().out)


@pytest.mark.parametrize(
    "text", [f"m,n,k,{ESCAPE}\n8,8,8\n", f"m,n,k\n8,8,8\n#{ESCAPE}\n", f"m,n,k\n8,8,{ESCAPE}\n", ""]
)
def test_control_characters_in_messages_are_shown_as_text(capsys, tmp_path, text):
    (path := tmp_path / f"{ESCAPE}.csv").write_text(text, encoding="utf-8")
    main(["explain", f"--csv={path}"])
    assert is_plain(capsys.readouterr().err)


def test_results_never_replace_the_shapes(capsys, tmp_path):
    (path := tmp_path / "shapes.csv").write_text("m,n,k\n8,8,8\n")
    assert main(["bench", f"--csv={path}", f"--json={path}"]) == 2
    assert "named twice" in capsys.readouterr().err
