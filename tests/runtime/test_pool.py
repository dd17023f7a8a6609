"""The background compilers. Most tests give them kernels that a fake compiler builds at once."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from hopper_gemm.plan.repack import RepackSpec
from hopper_gemm.runtime import cache, compiler, locks, pool, precompile
from tests.helpers import ROOT, output_of, package_sources, run_python, start_python

pytestmark = [
    pytest.mark.cardless,
    pytest.mark.skipif(sys.platform != "linux", reason="kernels compile only on Linux"),
]

KERNEL = RepackSpec(1, 2, True, True, True)

# Added to a copy of compiler.py. A build is logged, and lasts while the file `hold` exists.
FAKE_COMPILER = """
import time

def dsl():
    pass

def build(kernel):
    folder = Path(os.environ["HOPPER_GEMM_CACHE_DIR"]).parent
    with (folder / "builds").open("a") as log:
        print(os.getpid(), kernel.name, os.nice(0), "rank" in sys.modules, file=log)
    while (folder / "hold").exists() and "rank" not in sys.modules:
        time.sleep(0.01)
    return print

def export(compiled, path):
    path.write_bytes(b"code")

def load(path):
    return print
"""

# A program on four cores. It spares itself torch, as the workers do.
RANK = """
import os, sys, time, types
sys.modules["hopper_gemm"] = sys.modules["rank"] = package = types.ModuleType("hopper_gemm")
package.__path__ = [sys.argv[1]]
os.sched_getaffinity = lambda _: {0, 1, 2, 3}
from hopper_gemm.plan.repack import RepackSpec
from hopper_gemm.runtime import background, cache, precompile
kernels = [RepackSpec(2, rank, True, True, True) for rank in range(12)]
batches = [background.Batch(kernels[:6], is_urgent=True), background.Batch(kernels)]
"""


class Machine:
    """Runs programs that share a cache and the fake compiler."""

    def __init__(self, folder):
        self.folder, self.hold, self.programs = folder, folder / "hold", []
        for layer in ("plan", "runtime"):
            shutil.copytree(ROOT / "hopper_gemm" / layer, folder / "package" / layer)
        with (folder / "package/runtime/compiler.py").open("a") as source:
            source.write(FAKE_COMPILER)
        (folder / "builds").touch()

    def start(self, code):
        cache_dir = self.folder / "cache"
        program = start_python(
            RANK + code, self.folder / "package", HOPPER_GEMM_CACHE_DIR=cache_dir
        )
        self.programs.append(program)
        return program

    def start_held(self, code):
        """Returns once each of three workers is in the middle of a kernel."""
        self.hold.touch()
        program = self.start(f"thread = background.start(batches)\n{WAIT}\n{code}")
        wait_until(lambda: len(self.workers()) == 3)
        return program

    def go(self):
        (self.folder / "go").touch()

    def builds(self):
        return [line.split() for line in (self.folder / "builds").read_text().splitlines()]

    def workers(self):
        return {int(pid) for pid, _, _, is_rank in self.builds() if is_rank == "False"}

    def entries(self):
        return [path for path in (self.folder / "cache").iterdir() if cache.is_whole(path)]


WAIT = "while not os.path.exists(sys.argv[1] + '/../go'): time.sleep(0.01)"


@pytest.fixture
def machine(tmp_path):
    yield (machine := Machine(tmp_path))
    for program in machine.programs:
        program.kill()
        program.communicate()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_eight_ranks_share_the_cores_the_kernels_and_the_progress_line(machine):
    machine.hold.touch()
    code = """
def all_batches():
    yield from batches
    print(flush=True)
background.start(all_batches()).join()
"""
    ranks = [machine.start(code) for _ in range(8)]
    assert [rank.stdout.readline() for rank in ranks] == ["\n"] * 8
    wait_until(lambda: len(machine.workers()) >= 3)
    tasks = (task for rank in ranks for task in Path(f"/proc/{rank.pid}/task").iterdir())
    assert sum(len((task / "children").read_text().split()) for task in tasks) == 3
    machine.hold.unlink()
    errors = "".join(rank.communicate()[1] for rank in ranks).splitlines()
    assert len(errors) == 2 and errors[0] == "hopper-gemm: compiling kernels in the background"
    names = [name for _, name, *_ in machine.builds()]
    assert len(names) == len(set(names)) == len(machine.entries()) == 12

    again = machine.start("background.start(batches).join()")
    assert again.communicate() == ("", "") and len(machine.builds()) == 12


def test_only_the_urgent_kernels_are_compiled_at_the_programs_priority(machine):
    output_of(machine.start("background.start(batches).join()"))
    niceness = {int(name.rpartition("_b")[2]): int(nice) for _, name, nice, _ in machine.builds()}
    assert [niceness[x] for x in range(12)] == [os.nice(0)] * 6 + [max(10, os.nice(0))] * 6


def test_the_other_kernels_wait_for_the_urgent_ones(machine):
    code = """
from hopper_gemm.runtime import locks
with locks.acquire(cache.lock_path(cache.entry_path(kernels[0]))):  # as a slow worker would
    thread = background.start(batches)
    while not all(cache.is_whole(cache.entry_path(x)) for x in kernels[1:6]):
        time.sleep(0.01)
    time.sleep(0.5)
    print(sum(cache.is_whole(cache.entry_path(x)) for x in kernels[6:]))
thread.join()
print(sum(cache.is_whole(cache.entry_path(x)) for x in kernels[6:]))
"""
    assert output_of(machine.start(code)).split() == ["0", "6"]


ENDINGS = {
    "exit": ("", 0),
    "exception": ("1 / 0", 1),
    "ctrl-c": ("import signal\nsignal.default_int_handler(2, None)", -signal.SIGINT),
    "kill": ("os.kill(os.getpid(), 9)", -signal.SIGKILL),
    # The child outlives the program, with a copy of each of its files.
    "kill after a fork": ("os.kill(os.getpid(), 9) if os.fork() else time.sleep(3)", -9),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_worker_outlives_the_program(machine, ending):
    code, status = ENDINGS[ending]
    program = machine.start_held(code)
    os.kill(min(machine.workers()), signal.SIGSTOP)
    machine.go()
    assert program.wait() == status
    wait_until(lambda: not any(map(is_running, machine.workers())))
    if status != -signal.SIGKILL:
        assert list((machine.folder / "cache").iterdir()) == []


def test_the_workers_outlive_a_forked_child_and_a_ctrl_c(machine):
    code = "os.wait() if os.fork() else sys.exit()\nprint(flush=True)\nthread.join()"
    program = machine.start_held(code)
    for pid in machine.workers():
        os.kill(pid, signal.SIGINT)
    machine.go()
    program.stdout.readline()
    machine.hold.unlink()
    output_of(program)
    assert len(machine.builds()) == len(machine.entries()) == 12


def test_a_call_waits_for_a_kernel_that_is_being_compiled(machine):
    code = """
acquire, cache._patience_seconds = cache.locks.acquire, 400
def announced(path, seconds=0):
    if seconds:
        print(flush=True)
    return acquire(path, seconds)
cache.locks.acquire = announced
cache.launcher(kernels[0])
"""
    program = machine.start_held(code)
    machine.go()
    program.stdout.readline()
    machine.hold.unlink()
    output_of(program)
    assert [is_rank for _, name, _, is_rank in machine.builds() if name.endswith("b0")] == ["False"]


@pytest.mark.parametrize(("fate", "patience"), [(signal.SIGKILL, 1e6), (signal.SIGSTOP, 0.2)])
@pytest.mark.parametrize(
    "call", ["[*map(cache.launcher, kernels)]", "precompile.fill_cache(kernels)"]
)
def test_nothing_hangs_on_a_dead_or_stopped_worker(machine, fate, patience, call):
    program = machine.start_held(f"cache._patience_seconds = {patience}\n{call}")
    for pid in machine.workers():
        os.kill(pid, fate)
    machine.go()
    output_of(program)
    assert len(machine.entries()) == 12


def test_fill_cache_counts_what_was_missing_and_compiles_each_once(machine):
    code = (
        "cache._patience_seconds = 400\nprint(*map(precompile.fill_cache, [kernels[:2], kernels]))"
    )
    assert machine.start(code).communicate() == ("2 10\n", "")
    assert len(machine.builds()) == len(machine.entries()) == 12


def test_a_folder_that_cannot_be_made_starts_no_worker(machine):
    (machine.folder / "cache").touch()
    output_of(machine.start("precompile.fill_cache(kernels)"))
    assert len(machine.builds()) == 1 and not machine.workers()


def test_a_folder_without_locks_gives_everyone_the_lock(tmp_path):
    with locks.acquire(tmp_path / "a.lock"):
        assert locks.acquire(tmp_path / "a.lock") is None
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    assert locks.acquire(tmp_path / "file/a.lock") and locks.acquire(tmp_path / "file/a.lock")


@pytest.mark.dsl
def test_no_kernel_needs_torch_which_the_workers_lack():
    code = """
        import importlib, sys, types
        package = types.ModuleType("hopper_gemm")
        package.__path__ = [sys.argv[1]]
        sys.modules.update(hopper_gemm=package, torch=None, jax=None)
        print(len([importlib.import_module(f"hopper_gemm.{name}") for name in sys.argv[2:]]))
    """
    paths = [path for path in package_sources() if path.startswith(("kernels/", "device/"))]
    names = [path.removesuffix(".py").replace("/", ".") for path in paths]
    assert run_python(code, str(ROOT / "hopper_gemm"), *names) == str(len(names))


@pytest.mark.dsl
def test_a_real_worker_makes_an_entry_that_this_process_loads(tmp_path, monkeypatch):
    code = """
        import os
        from hopper_gemm.plan.repack import RepackSpec
        from hopper_gemm.runtime import background
        os.sched_getaffinity = lambda _: {0, 1}
        background.start([background.Batch([RepackSpec(1, 2, True, True, True)], True)]).join()
    """
    monkeypatch.setenv("HOPPER_GEMM_CACHE_DIR", str(tmp_path))
    _, errors = start_python(code).communicate()
    assert "hopper-gemm: compiled 1 kernel" in errors
    monkeypatch.setattr(compiler, "build", None)
    assert callable(cache.launcher.__wrapped__(KERNEL))


@pytest.mark.dsl
def test_a_worker_does_not_start_the_driver():
    code = """
        from cuda.bindings import driver
        from hopper_gemm.plan.repack import RepackSpec
        from hopper_gemm.runtime import compiler
        starts = []
        driver.cuInit = lambda flags: starts.append(flags) or (driver.CUresult(100),)
        compiler.build(RepackSpec(1, 2, True, True, True))
        print(len(starts))
    """
    assert run_python(code, **pool._ENVIRONMENT) == "0"


@pytest.mark.dsl
def test_an_error_reaches_the_caller_of_fill_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOPPER_GEMM_CACHE_DIR", str(tmp_path))
    with pytest.raises(KeyError, match="Unknown"):
        precompile.fill_cache([Unknown(), KERNEL])
    assert cache.is_whole(cache.entry_path(KERNEL))


class Unknown:
    name = "unknown"
