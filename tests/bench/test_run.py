"""`hopper-gemm run`, held against `python` itself."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from hopper_gemm.bench import run
from hopper_gemm.bench.cli import main
from hopper_gemm.bench.shapes import read_csv
from tests.helpers import ROOT

NO_TORCH = "hopper-gemm: the program did not import PyTorch.\n"
SHOW_AND_FAIL = """
    import sys
    print(sys.argv, sys.path, __name__, __file__, sorted(globals()), "torch" in sys.modules)
    print(sys.modules["sitecustomize"].OWNER, input())
    1 / 0
"""


@pytest.fixture
def start(tmp_path):
    for name in ("site", "temporary"):
        (tmp_path / name).mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("OWNER = 'the user'")
    path = filter(None, [str(tmp_path / "site"), str(ROOT), os.environ.get("PYTHONPATH")])
    settings = {"PYTHONPATH": os.pathsep.join(path), "TMPDIR": str(tmp_path / "temporary")}

    def start(command, code):
        (tmp_path / "script.py").write_text(textwrap.dedent(code))
        return subprocess.Popen(
            [sys.executable, *command.split()],
            cwd=tmp_path,
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may ignore it
        )

    yield start
    assert not list(tmp_path.glob("temporary/hopper-gemm*"))


@pytest.mark.cardless
@pytest.mark.parametrize("program", ["script.py", "-m script"])
def test_a_program_sees_and_says_what_it_does_under_python(start, program):
    commands = (f"{prefix}{program} --record -- -h" for prefix in ("", "-m hopper_gemm run "))
    python, ours = processes = [start(command, SHOW_AND_FAIL) for command in commands]
    (output, errors), outcome = (process.communicate("typed\n") for process in processes)
    assert "the user typed" in output and errors.endswith("division by zero\n")
    assert (ours.returncode, *outcome) == (python.returncode, output, errors + NO_TORCH)


@pytest.mark.cardless
def test_ctrl_c_is_the_programs(start):
    code = "import time, hopper_gemm\nprint('ready', flush=True)\ntime.sleep(60)"
    process = start("-m hopper_gemm run script.py", code)
    assert process.stdout.readline() == "ready\n"
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate()[1]
    assert process.returncode == -signal.SIGINT
    assert errors.endswith(
        "KeyboardInterrupt\nhopper-gemm: 0 of 0 GPU products ran on our kernels\n"
    )


@pytest.mark.cardless
@pytest.mark.parametrize("parent_multiplies", [True, False])
def test_spawned_workers_are_accelerated_and_recorded(start, tmp_path, parent_multiplies):
    code = f"""
        import multiprocessing, os, sys

        def multiply(rows):
            import torch
            interception = sys.modules["hopper_gemm.ops.aten.interception"]
            assert interception.BACKENDS["CUDA"].is_accelerated
            interception.BACKENDS["CPU"].set_accelerated(True)  # so that there is a count
            torch.ones(rows, 16) @ torch.ones(16, 8)

        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=multiply, args=(2,))
            worker.start()
            if {parent_multiplies}:
                multiply(3)
            os.chdir("site")
            sys.exit(7)
    """
    process = start("-m hopper_gemm run --record products.csv script.py", code)
    lines, count = process.communicate()[1].splitlines(), 1 + parent_multiplies
    assert process.returncode == 7 and lines[:2] == [
        f"hopper-gemm: 0 of {count} GPU products ran on our kernels",
        f"hopper-gemm:   {count} left to PyTorch: small or thin",
    ]
    assert [shape.m for shape in read_csv(tmp_path / "products.csv")] == [3, 2][-count:]


@pytest.mark.gpu
def test_a_script_runs_on_our_kernels(start):
    code = """
        import torch
        x = torch.ones(4096, 4096, device="cuda", dtype=torch.bfloat16)
        print(int((x @ x.T).min()), int((x[:8] @ x.T).max()))
    """
    output, errors = start("-m hopper_gemm run script.py", code).communicate()
    assert output == "4096 4096\n" and "1 of 2 GPU products ran on our kernels" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name a script"),
        ("-m", "name a script"),
        ("--record missing/products.csv script.py", "cannot write"),
        ("--record script.py script.py", "named twice"),
    ],
)
def test_a_bad_command_starts_nothing(capsys, monkeypatch, arguments, message):
    monkeypatch.setattr(run.os, "execve", lambda *_: pytest.fail("it started"))
    assert main(["run", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
