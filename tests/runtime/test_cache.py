import errno
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hopper_gemm as hg
from hopper_gemm.gemm import planning
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.repack import RepackSpec
from hopper_gemm.runtime import cache, compiler
from tests.helpers import ROOT, meta, output_of, problem_for, run_python, start_python
from tests.kernels.shipped import shipped_kernels

pytestmark = pytest.mark.dsl

KERNEL = RepackSpec(2, 2, True, True, True)
COUNT_BUILDS = """
    import sys
    sys.path[:0] = sys.argv[1:]
    import torch
    from hopper_gemm import Config
    from hopper_gemm.gemm import planning
    from hopper_gemm.gemm.request import Operand, Request
    from hopper_gemm.runtime import cache, compiler
    cache._patience_seconds = 400  # however busy the machine is
    builds, build = [], compiler.build
    compiler.build = lambda kernel: builds.append(kernel) or build(kernel)
    for m in (100, 3000):
        a = torch.empty(m, 64, dtype=torch.bfloat16)
        problem = planning.problem_of(Request(Operand(a), Operand(a[:64].T)))
        plan = planning.plan_for(problem, Config(tile_n=64), planning.card_of(a))
        assert callable(cache.launcher(*plan.kernels()))
    print(len(builds))
"""


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Counts compilations, with an empty folder and nothing remembered in memory."""
    monkeypatch.setenv("HOPPER_GEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "launcher", cache.launcher.__wrapped__)
    built, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda x, **more: built.append(x) or build(x, **more))
    return built


@pytest.mark.cardless
def test_eight_cold_processes_agree_and_a_ninth_compiles_nothing(tmp_path):
    processes = [start_python(COUNT_BUILDS, HOPPER_GEMM_CACHE_DIR=tmp_path) for _ in range(8)]
    assert sorted(map(output_of, processes)) == ["0"] * 7 + ["1"]
    [entry] = tmp_path.iterdir()
    assert cache.is_whole(entry)
    assert run_python(COUNT_BUILDS, HOPPER_GEMM_CACHE_DIR=tmp_path) == "0"


def test_an_edited_epilogue_is_compiled_again(builds):
    def kernel(factor):
        class Mine(hg.epilogues.Epilogue):
            def apply(self, x):
                return x * factor  # from outside the class, so its source text never changes

        problem = problem_for(*meta(64, 64, 64), Mine())
        return planning.plan_for(problem, hg.Config(tile_n=64), H100).spec

    for factor, total in [(2, 1), (2, 1), (3, 2)]:
        cache.launcher(kernel(factor))
        assert len(builds) == total


@pytest.mark.cardless
def test_an_edited_kernel_is_compiled_again(tmp_path):
    shutil.copytree(ROOT / "hopper_gemm", tmp_path / "hopper_gemm")
    folder = tmp_path / "cache"
    assert run_python(COUNT_BUILDS, tmp_path, HOPPER_GEMM_CACHE_DIR=folder) == "1"
    with (tmp_path / "hopper_gemm/kernels/gemm/epilogue.py").open("a") as source:
        source.write("EDITED = True\n")
    assert run_python(COUNT_BUILDS, tmp_path, HOPPER_GEMM_CACHE_DIR=folder) == "1"


@pytest.mark.cardless
def test_all_of_our_code_that_runs_in_a_trace_is_in_the_key():
    # Of each kind of kernel, the one with the most features.
    kernels = {type(x): x for x in sorted(shipped_kernels(), key=lambda x: len(x.name))}
    assert set(kernels) == set(compiler._MODULES)
    ran = set()
    sys.setprofile(lambda frame, *_: ran.add(frame.f_code.co_filename))
    try:
        for kernel in kernels.values():
            compiler.build(kernel)
    finally:
        sys.setprofile(None)
    modules = (x for name, x in list(sys.modules.items()) if name.startswith("hopper_gemm"))
    ours = {Path(x.__file__) for x in modules if x.__file__ in ran}
    assert len(ours) > 20 and ours <= set(cache.traceable_sources())


@pytest.mark.parametrize("name", ["kernels/new/deep.py", "plan/new.py", "new/new.py", "link/a.py"])
def test_a_source_in_any_new_place_is_in_the_key(tmp_path, monkeypatch, name):
    monkeypatch.setattr(cache, "_PACKAGE", package := tmp_path / "package")
    monkeypatch.setattr(cache, "_sources", cache._sources.__wrapped__)
    package.mkdir()
    (tmp_path / "outside").mkdir()
    (package / "link").symlink_to(tmp_path / "outside")
    (source := package / name).parent.mkdir(parents=True, exist_ok=True)
    entries = {cache.entry_path(KERNEL)}
    for text in ("STAGES = 1", "STAGES = 2"):
        source.write_text(text)
        entries.add(cache.entry_path(KERNEL))
    assert len(entries) == 3


def test_another_dsl_version_is_compiled_again(builds, monkeypatch):
    cache.launcher(KERNEL)
    cache.launcher(KERNEL)
    assert len(builds) == 1
    monkeypatch.setitem(compiler._versions(), "nvidia-cutlass-dsl", "4.8.1.post1")
    cache.launcher(KERNEL)
    assert len(builds) == 2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 instructions")
@pytest.mark.skipif(not shutil.which("objdump"), reason="needs objdump")
def test_an_entry_runs_on_any_cpu(builds):
    kernel = planning.plan_for(problem_for(*meta(64, 64, 64)), hg.Config(tile_n=64), H100).spec
    cache.launcher(kernel)
    command = ["objdump", "-d", "--no-show-raw-insn", cache.entry_path(kernel)]
    used = set(re.findall(r":\t(\w+)", subprocess.check_output(command, text=True)))
    after_sse2 = "v.*|k.*|.*(shlx|shrx|sarx|rorx|mulx|andn|bzhi|cnt|movbe|blend|insr[bdq]|cmpgtq).?"
    assert "movaps" in used and not [x for x in used if re.fullmatch(after_sse2, x)]


@pytest.mark.cardless
def test_every_process_has_the_same_keys():
    code = """
        import sys
        from hopper_gemm.runtime import cache
        from tests.kernels.shipped import shipped_kernels
        print([cache.entry_path(kernel).name for kernel in shipped_kernels()])
        assert "cutlass" not in sys.modules
    """
    elsewhere = {"CUTE_DSL_CACHE_DIR": "elsewhere", "CUTE_DSL_ARCH": "sm_90a"}
    keys = run_python(code, PYTHONHASHSEED=1, **elsewhere)
    assert keys == str([cache.entry_path(kernel).name for kernel in shipped_kernels()])


def test_a_filled_folder_works_when_it_is_moved_and_read_only(builds, tmp_path, monkeypatch):
    cache.launcher(KERNEL)
    image = cache.folder().rename(tmp_path / "image")
    monkeypatch.setenv("HOPPER_GEMM_CACHE_DIR", str(image))
    image.chmod(0o555)
    before = image.stat().st_mtime_ns, sorted(image.rglob("*"))  # root may write all the same
    assert callable(cache.launcher(KERNEL)) and len(builds) == 1
    assert (image.stat().st_mtime_ns, sorted(image.rglob("*"))) == before


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:999] + bytes([x[999] ^ 1]) + x[1000:]],
    ids=["emptied", "truncated", "one bit flipped"],
)
def test_a_damaged_entry_is_rebuilt(builds, damage):
    cache.launcher(KERNEL)
    entry = cache.entry_path(KERNEL)
    entry.write_bytes(damage(entry.read_bytes()))
    assert callable(cache.launcher(KERNEL))
    assert len(builds) == 2 and cache.is_whole(entry)


@pytest.mark.gpu
def test_compiling_beside_a_card_prints_nothing(builds, capfd):
    [kernel, *_] = (x for x in shipped_kernels() if "terms" in x.name)
    cache.launcher(kernel)
    assert builds and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=["read-only", "full"])
def test_a_folder_that_takes_no_entry_still_works(builds, monkeypatch, code):
    def fail(compiled, path):
        path.write_bytes(b"half an obj")
        raise OSError(code, "cannot write")

    monkeypatch.setattr(compiler, "export", fail)
    assert callable(cache.launcher(KERNEL))
    assert list(cache.folder().iterdir()) == []
