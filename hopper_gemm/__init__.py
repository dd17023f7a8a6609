"""GEMM kernels for NVIDIA Hopper, called on PyTorch tensors.

The names in `__all__`, and in that of `epilogues` and of `nn`, are the public interface.
Everything else may change.
"""

from hopper_gemm import _interrupts  # noqa: F401

# isort: split
import torch as _torch

from hopper_gemm import epilogues, nn
from hopper_gemm.ops.addmm import addmm
from hopper_gemm.ops.aten.accelerate import accelerate
from hopper_gemm.ops.aten.record import record
from hopper_gemm.ops.attention.dense import scaled_dot_product_attention
from hopper_gemm.ops.attention.varlen import varlen_attention
from hopper_gemm.ops.classifier.cross_entropy import cross_entropy, fused_classifier
from hopper_gemm.ops.classifier.linear_cross_entropy import linear_cross_entropy
from hopper_gemm.ops.convolution.conv import conv2d, conv3d
from hopper_gemm.ops.experts.moe import moe
from hopper_gemm.ops.explain import explain, supports
from hopper_gemm.ops.float8.quantize import quantize
from hopper_gemm.ops.float8.scaled_mm import scaled_mm
from hopper_gemm.ops.grouped.grouped_mm import grouped_mm
from hopper_gemm.ops.grouped.scaled_grouped_mm import scaled_grouped_mm
from hopper_gemm.ops.linear.linear import linear
from hopper_gemm.ops.matmul.matmul import matmul
from hopper_gemm.ops.options import options
from hopper_gemm.ops.packed.weight import PackedWeight, quantize_weight
from hopper_gemm.ops.pytorch.flops import MATMUL_OPS
from hopper_gemm.ops.rows.rms_norm import rms_norm
from hopper_gemm.ops.rows.rope import rope
from hopper_gemm.ops.transpose import transpose
from hopper_gemm.plan.config import Config

if _torch.distributed.is_available():
    from hopper_gemm.ops.pytorch import sharding as _sharding  # noqa: F401

__version__ = "0.1.0"
__all__ = [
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
