"""What the meter times: random inputs, and the check that a result must pass first."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from hopper_gemm.bench.shapes import Shape

Tensors = tuple[torch.Tensor, ...]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPES["tf32"] = torch.float32  # with TF32 allowed, for every contender
DTYPES["fp8"] = torch.float8_e4m3fn  # unscaled and promoted, with a bf16 result

# How far a sum may stray, over the size of a typical one. cuBLAS may add partial sums in 16 bits.
_SUM_ERROR = {"bf16": 2**-6, "fp8": 2**-6, "fp16": 2**-9, "tf32": 2**-7, "fp32": 2**-13}
_CHECK_ELEMENTS = 1 << 26  # at a time, to bound the memory of the float64 reference


class WrongResultError(RuntimeError):
    pass


class Workload(Protocol):
    @property
    def flops(self) -> int: ...

    @property
    def bytes(self) -> int:
        """Of its inputs and output."""

    def new_tensors(self) -> Tensors: ...

    def expected(self, tensors: Tensors) -> Tensors: ...

    def check(self, out: torch.Tensor, expected: torch.Tensor) -> None:
        """Raises WrongResultError if any element is off."""


def check_sums(out: torch.Tensor, expected: torch.Tensor, sum_error: float) -> None:
    """Each element may be off by its rounding, and by `sum_error` times a typical one."""
    typical = max(1.0, float(torch.linalg.vector_norm(expected)) / expected.numel() ** 0.5)
    slack, rounding = sum_error * typical, torch.finfo(out.dtype).eps
    parts = (tensor.flatten().split(_CHECK_ELEMENTS) for tensor in (out, expected))
    right = sum(
        int(((got - want).abs_() <= want.abs().mul_(rounding).add_(slack)).sum())
        for got, want in zip(*parts, strict=True)
    )
    if right != out.numel():
        raise WrongResultError(f"{out.numel() - right:,} of {out.numel():,} elements are wrong")


@dataclass(frozen=True)
class Gemm:
    shape: Shape
    dtype: str = "bf16"
    device: str = "cuda"

    @property
    def flops(self) -> int:
        return 2 * self.shape.batch * self.shape.m * self.shape.n * self.shape.k

    @property
    def bytes(self) -> int:
        m, n, k = self.shape.m, self.shape.n, self.shape.k
        inputs = (m * k + k * n) * DTYPES[self.dtype].itemsize
        return self.shape.batch * (inputs + m * n * self._out_dtype.itemsize)

    @property
    def check_bytes(self) -> int:
        """What the check needs beside the tensors: the reference, `b` in float64, some chunks."""
        return 4 * self.shape.batch * self.shape.n * (self.shape.m + 2 * self.shape.k) + (2 << 30)

    def new_tensors(self) -> Tensors:
        """`a`, `b` and `out`."""
        m, n, k, layout = self.shape.m, self.shape.n, self.shape.k, self.shape.layout
        batch = (self.shape.batch,) if self.shape.batch > 1 else ()
        a, b = self._random(batch, m, k, layout[0]), self._random(batch, k, n, layout[1])
        return a.to(DTYPES[self.dtype]), b.to(DTYPES[self.dtype]), self._random(batch, m, n, "n")

    def expected(self, tensors: Tensors) -> Tensors:
        a, b, out = tensors
        expected = torch.empty_like(out, dtype=torch.float32)
        exact_b = b.double()
        rows = max(1, _CHECK_ELEMENTS // (self.shape.batch * max(self.shape.n, self.shape.k)))
        for part, target in zip(a.split(rows, -2), expected.split(rows, -2), strict=True):
            target.copy_(part.double() @ exact_b)
        return (expected,)

    def check(self, out: torch.Tensor, expected: torch.Tensor) -> None:
        check_sums(out, expected, _SUM_ERROR[self.dtype])

    def stand_ins(self) -> Tensors:
        """Tensors without memory, for planning."""
        return replace(self, device="meta").new_tensors()

    @contextlib.contextmanager
    def precision(self) -> Iterator[None]:
        """Allows TF32 for the dtype "tf32", and forbids it otherwise."""
        backend = torch.backends.cuda.matmul
        previous = backend.fp32_precision
        backend.fp32_precision = "tf32" if self.dtype == "tf32" else "ieee"
        try:
            yield
        finally:
            backend.fp32_precision = previous

    @property
    def _out_dtype(self) -> torch.dtype:
        return DTYPES["bf16" if self.dtype == "fp8" else self.dtype]

    def _random(self, batch: tuple[int, ...], rows: int, cols: int, layout: str) -> torch.Tensor:
        stored = (rows, cols) if layout == "n" else (cols, rows)
        tensor = torch.randn(*batch, *stored, dtype=self._out_dtype, device=self.device)
        return tensor if layout == "n" else tensor.mT
