"""GEMM kernels for NVIDIA Hopper, called on PyTorch tensors.

The names in `__all__` are the public interface. Everything else may change.
"""

from hopper_gemm.ops.explain import explain, supports
from hopper_gemm.ops.matmul import matmul
from hopper_gemm.ops.options import options
from hopper_gemm.ops.transpose import transpose
from hopper_gemm.plan.config import Config

__version__ = "0.1.0"
__all__ = ["Config", "explain", "matmul", "options", "supports", "transpose"]
