"""The formats of packed weights, one in each file."""

from hopper_gemm.formats.base import Format
from hopper_gemm.formats.fp8 import Fp8
from hopper_gemm.formats.int4 import Int4
from hopper_gemm.formats.int8 import Int8
from hopper_gemm.formats.mxfp4 import Mxfp4

FORMATS: dict[str, Format] = {each.name: each for each in (Int4(), Int8(), Fp8(), Mxfp4())}
