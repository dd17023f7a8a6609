import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

import hopper_gemm as hg
from tests.helpers import ROOT, run_python


@pytest.mark.parametrize(
    "pin", ["nvidia-cutlass-dsl==4.8.0", "apache-tvm-ffi==0.1.11", "torch==2.14"]
)
def test_the_pins_of_vllm_are_in_our_ranges(pin):
    name, version = pin.split("==")
    lines = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [ours] = (x for x in map(Requirement, lines) if x.name == name)
    assert version in ours.specifier


def test_the_public_names():
    assert hg.__all__ == [
        "MATMUL_OPS",
        "Config",
        "PackedWeight",
        "accelerate",
        "addmm",
        "conv2d",
        "conv3d",
        "cross_entropy",
        "epilogues",
        "explain",
        "fused_classifier",
        "grouped_mm",
        "linear",
        "linear_cross_entropy",
        "matmul",
        "moe",
        "nn",
        "options",
        "quantize",
        "quantize_weight",
        "record",
        "rms_norm",
        "rope",
        "scaled_dot_product_attention",
        "scaled_grouped_mm",
        "scaled_mm",
        "supports",
        "transpose",
        "varlen_attention",
    ]
    assert hg.nn.__all__ == [
        "Conv2d",
        "Conv3d",
        "Float8Linear",
        "GatedMLP",
        "Linear",
        "LinearCrossEntropyLoss",
        "conversion_report",
        "convert",
        "load_quantized",
        "revert",
    ]


@pytest.mark.cardless
def test_the_cpu_works_without_the_gpu_libraries():
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["cutlass", "cuda", "tvm_ffi"]))
        import torch, hopper_gemm as hg
        from hopper_gemm.bench.cli import main
        from hopper_gemm.runtime import compiler
        a = torch.ones(2, 3, dtype=torch.bfloat16)
        print(hg.matmul(a, hg.transpose(a), config=hg.Config()).tolist())
        print(hg.explain(a, a.T).kernel_name)
        try:
            compiler.dsl()
        except RuntimeError as error:
            print(error)
    """
    product, kernel, error = run_python(code, CUDA_VISIBLE_DEVICES="").splitlines()
    assert product == "[[3.0, 3.0], [3.0, 3.0]]" and kernel.startswith("gemm_bf16")
    assert "pip install 'nvidia-cutlass-dsl[cu13]" in error


@pytest.mark.cardless
def test_a_wheel_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    names = ["pyproject.toml", "README.md", "LICENSE", "hopper_gemm", "epilogues"]
    subprocess.run(["cp", "-RP", *names, source], cwd=ROOT, check=True)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if not path.suffix] == ["hopper_gemm"]
    code = """
        import sys
        from importlib.metadata import entry_points
        sys.path.insert(0, sys.argv[1])
        [command] = entry_points(group="console_scripts", name="hopper-gemm")
        command.load()(["explain", "--suite", "square"])
        print(sys.modules["hopper_gemm.epilogues.scale"].__file__)
    """
    output = run_python(code, site)
    assert output.count("gemm_bf16_bf16_nt") == 3 and str(site) in output.splitlines()[-1]
