"""What a GEMM does to its fp32 sums before it rounds and stores them.

Pieces compose with `>>`: `hg.matmul(a, b, epilogue=Bias(bias) >> Gelu())`.
"""

from hopper_gemm.epilogues.add import Bias, Residual
from hopper_gemm.epilogues.base import Epilogue, Gated
from hopper_gemm.epilogues.clamped_swiglu import ClampedSwiGLU, ClampedSwiGLUGrad
from hopper_gemm.epilogues.gelu import GeGLU, GeGLUGrad, Gelu, GeluGrad
from hopper_gemm.epilogues.gelu_tanh import GeGLUTanh, GeGLUTanhGrad, GeluTanh, GeluTanhGrad
from hopper_gemm.epilogues.quantize import Quantize
from hopper_gemm.epilogues.relu import Relu, Relu2, Relu2Grad, ReluGrad
from hopper_gemm.epilogues.rope import Rope
from hopper_gemm.epilogues.scale import ColumnScale, RowScale, Scale
from hopper_gemm.epilogues.silu import Silu, SiluGrad, SwiGLU, SwiGLUGrad
from hopper_gemm.epilogues.taps import ColumnMax, ColumnSum, Keep, RowMax, RowSum
from hopper_gemm.plan.program import COLUMN, ROW

__all__ = [
    "COLUMN",
    "ROW",
    "Bias",
    "ClampedSwiGLU",
    "ClampedSwiGLUGrad",
    "ColumnMax",
    "ColumnScale",
    "ColumnSum",
    "Epilogue",
    "Gated",
    "GeGLU",
    "GeGLUGrad",
    "GeGLUTanh",
    "GeGLUTanhGrad",
    "Gelu",
    "GeluGrad",
    "GeluTanh",
    "GeluTanhGrad",
    "Keep",
    "Quantize",
    "Relu",
    "Relu2",
    "Relu2Grad",
    "ReluGrad",
    "Residual",
    "Rope",
    "RowMax",
    "RowScale",
    "RowSum",
    "Scale",
    "Silu",
    "SiluGrad",
    "SwiGLU",
    "SwiGLUGrad",
]
