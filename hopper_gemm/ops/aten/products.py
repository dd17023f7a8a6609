"""`Product`: a matrix product, as a row of the CSV files that `bench` and `tune` read."""

import math
from typing import NamedTuple

import torch

from hopper_gemm.epilogues.quantize import FLOAT8_NAMES
from hopper_gemm.gemm.request import Request, Sections
from hopper_gemm.gemm.settings import Settings

_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_NAMES |= dict.fromkeys(FLOAT8_NAMES, "fp8")
DTYPES = frozenset({*_NAMES.values(), "tf32"})  # those that we can run


class Product(NamedTuple):
    """`batch` times `(m, k) @ (k, n)`. In the layout, n is row-major and t its transpose."""

    m: int
    n: int
    k: int
    layout: str = "nt"
    dtype: str = "bf16"
    batch: int = 1

    @staticmethod
    def of(a: torch.Tensor, b: torch.Tensor) -> "Product":
        """Of `a @ b`. Matrices that share one `b` count as one tall matrix."""
        layout = _letter(a) + _letter(b)
        if b.dim() <= 2:
            m, batch = math.prod(a.shape[:-1]), 1
        else:
            m = a.shape[-2] if a.dim() > 1 else 1
            batch = math.prod(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
        dtype = _NAMES.get(a.dtype) or str(a.dtype).removeprefix("torch.")
        if dtype == "fp32" and Settings.current().allows_tf32:
            dtype = "tf32"
        return Product(m, b.shape[-1] if b.dim() > 1 else 1, a.shape[-1], layout, dtype, batch)

    @staticmethod
    def of_request(request: Request) -> "Product":
        """The bare product in a request: weights that share a launch add to N, and terms to K."""
        packing, request = request.options.packing, request.upright()
        stack, terms = request.sections or Sections()
        product = Product.of(request.a.data, request.b.data)
        product = product._replace(
            n=product.n * len(request.b.parts()) + sum(weight.shape[1] for weight in stack),
            k=product.k + sum(left.shape[1] for left, _ in terms),
        )
        if packing is not None:
            return product._replace(
                layout=product.layout[0] + "t", dtype=f"packed {packing.format}"
            )
        # A recipe's quantised operands are K-major, whatever they were made from.
        return product._replace(layout="nt", dtype="fp8") if request.options.float8 else product

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def __str__(self) -> str:
        batch = f"{self.batch}x" if self.batch > 1 else ""
        return f"{batch}{self.m}x{self.n}x{self.k} {self.layout} {self.dtype}"


def _letter(operand: torch.Tensor) -> str:
    is_transposed = operand.dim() > 1 and operand.stride(-2) == 1 != operand.stride(-1)
    return "t" if is_transposed else "n"
