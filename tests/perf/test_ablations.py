"""The ablations patch the kernel from outside, so a change to it could leave them toothless."""

import dataclasses
import re

import pytest

from hopper_gemm import Config
from hopper_gemm.bench.runner import plan_of
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.runtime import precompile

pytestmark = [pytest.mark.dsl, pytest.mark.cardless]


def test_each_ablation_changes_the_kernel_and_keeps_its_wgmmas():
    from perf import ablations

    spec = plan_of(Gemm(Shape(8192, 8192, 8192)), Config()).spec
    programs = set()
    for parts in [(), *zip(ablations.PATCHES)]:
        with ablations.leaving_out(*parts):
            sass = precompile.disassemble(dataclasses.replace(spec), sass=True)
        assert sass.count("HGMMA") == 4
        programs.add(tuple(re.findall(r"/\*[0-9a-f]{4}\*/\s+(.*?);", sass)))
    assert len(programs) == 1 + len(ablations.PATCHES)
