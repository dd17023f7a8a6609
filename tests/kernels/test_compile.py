"""What the compiler makes of each shipped kernel. No GPU is needed."""

import re

import pytest

import hopper_gemm as hg
from hopper_gemm import Config
from hopper_gemm.bench.runner import plan_of
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.plan.attention.spec import BackwardSpec, ForwardSpec
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.program import ADD
from hopper_gemm.runtime import precompile
from tests.helpers import run_python
from tests.kernels.shipped import shipped_kernels

pytestmark = [pytest.mark.dsl, pytest.mark.cardless]

SPILL = r"\b(LDL|STL)\b"

# Bytes. These epilogues use every register, and some releases of the compiler make them spill.
# That is once a tile, while the other warpgroup multiplies.
SPILL_ALLOWANCES = {
    "clampedswiglu": 288,
    "headnorms": 48,
    "exponential_onlyif_pad": 8,
    "pingpong_swiglugrad": 8,
    "swigluroutedgrad": 16,
    "im2col": 16,  # its producer runs out of uniform registers, and rereads its range once a tile
}


def spill_allowance(name):
    return next((size for part, size in SPILL_ALLOWANCES.items() if part in name), 0)


def mainloop_of(sass):
    """The instructions of the innermost loop round all the WGMMAs."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,5})\*/ +(.*?);", sass)}
    first, *_, last = (at for at, text in code.items() if "GMMA" in text)
    jumps = ((at, re.search(r"BRA .*0x(\w+)", text)) for at, text in code.items() if at > last)
    loops = ((int(jump[1], 16), at) for at, jump in jumps if jump and int(jump[1], 16) <= first)
    start, end = next(loops)
    return "\n".join(text for at, text in code.items() if start <= at <= end)


@pytest.mark.parametrize("spec", shipped_kernels(), ids=lambda spec: spec.name)
def test_it_compiles_quietly_to_tensor_core_code_without_spills(spec, capfd):
    sass = precompile.disassemble(spec, sass=True)
    assert capfd.readouterr() == ("", "")
    used = precompile.resources(sass)
    allowed = spill_allowance(spec.name)
    spill_free = mainloop_of(sass) if allowed else sass
    assert used.spilled_bytes <= allowed and not re.search(SPILL, spill_free)
    if isinstance(spec, GemmSpec):
        store = "UTMAREDG" if spec.epilogue.program.delivery == ADD else "UTMASTG"
        assert spec.name in sass and "UTMALDG" in sass and (store in sass) == spec.tma_store
    if isinstance(spec, GemmSpec | ForwardSpec | BackwardSpec):
        # Where ptxas serialises WGMMAs, every one of them is waited for.
        assert 0 < len(re.findall(r"GMMA.*gsb0", sass)) < sass.count("GMMA")
        if spec.register_split:  # asking for more than the CTA was given would hang
            producer, consumer = spec.register_split
            assert producer + spec.consumers * consumer <= (1 + spec.consumers) * used.registers


@pytest.mark.parametrize("dtype", ["bf16", "fp32", "fp8"])
@pytest.mark.parametrize("tile_m", [64, 192, 256])
def test_the_widest_tile_that_is_supported_compiles(tile_m, dtype):
    gemm = Gemm(Shape(512, 512, 512), dtype)
    configs = [Config(tile_m=tile_m, tile_n=n, cluster=None) for n in range(256, 0, -16)]
    widest = next(x for x in configs if hg.supports(*gemm.stand_ins()[:2], config=x))
    assert "GMMA" in precompile.disassemble(plan_of(gemm, widest).spec, sass=True)


def test_the_programs_own_flags_do_not_reach_the_compiler():
    code = """
        import sys
        from hopper_gemm.plan.repack import RepackSpec
        from hopper_gemm.runtime import compiler
        compiler.build(RepackSpec(2, 2, True, True, True))
        print(*sys.argv[1:])
    """
    assert run_python(code, "-h", "-d", "3") == "-h -d 3"
