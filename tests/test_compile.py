"""What the compiler makes of each shipped kernel. No GPU is needed."""

import re

import pytest

from hopper_gemm import Config
from hopper_gemm.bench.runner import plan_of, problem_of
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.plan import planner
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.repack import RepackSpec
from hopper_gemm.plan.spec import GemmSpec
from hopper_gemm.runtime import precompile
from tests.helpers import run_python

pytestmark = pytest.mark.dsl


def shipped_kernels():
    every_tiling = [Gemm(Shape(16, 4096, 4096), dtype) for dtype in ("bf16", "fp32", "tf32")]
    every_tiling += [Gemm(Shape(4097, 4097, 4097, "nn"), "fp16")]
    plans = [
        plan_of(gemm, config)
        for gemm in every_tiling
        for config in planner.tilings(problem_of(gemm), H100)
    ]
    plans += [
        plan_of(Gemm(Shape(512, 512, 512, layout)), Config()) for layout in ("nn", "tn", "tt")
    ]
    variants = [Config(tile_k=32), Config(tile_k=128), Config(stream_k=True, atomic=True)]
    plans += [plan_of(Gemm(Shape(512, 512, 512)), config) for config in variants]
    kernels = [kernel for plan in plans for kernel in plan.kernels()]
    kernels += [RepackSpec(size, 4, True, False, False) for size in (1, 8)]
    return list(dict.fromkeys(kernels))


@pytest.mark.parametrize("spec", shipped_kernels(), ids=lambda spec: spec.name)
def test_it_compiles_to_tensor_core_code_without_spills(spec):
    sass = precompile.disassemble(spec, sass=True)
    used = precompile.resources(sass)
    assert used.spilled_bytes == 0 and not re.search(r"\b(LDL|STL)\b", sass)
    if isinstance(spec, GemmSpec):
        assert spec.name in sass and "UTMALDG" in sass and ("UTMASTG" in sass) == spec.tma_store
        # Where ptxas serialises WGMMAs, every one of them is waited for.
        assert 0 < len(re.findall(r"GMMA.*gsb0", sass)) < sass.count("GMMA")
        if spec.register_split:  # asking for more than the CTA was given would hang
            producer, consumer = spec.register_split
            assert producer + spec.consumers * consumer <= (1 + spec.consumers) * used.registers


def test_the_programs_own_flags_do_not_reach_the_compiler():
    code = """
        import sys
        from hopper_gemm.plan.repack import RepackSpec
        from hopper_gemm.runtime import compiler
        compiler.build(RepackSpec(2, 2, True, True, True))
        print(*sys.argv[1:])
    """
    assert run_python(code, "-h", "-d", "3") == "-h -d 3"
