"""A product with a packed weight as the meter's workload. Its baseline has the dense weight."""

import functools
from dataclasses import dataclass

import torch

import hopper_gemm as hg
from hopper_gemm.bench.workloads import Gemm, Tensors
from hopper_gemm.gemm.packed import Packed
from hopper_gemm.ops.packed.product import tensors_of, weight_of


@dataclass(frozen=True)
class PackedGemm(Gemm):
    """`dtype` is that of the activations."""

    weights: str = "int4"  # the format
    group_size: int | None = None
    zero_points: bool | None = None

    def __post_init__(self) -> None:
        shape = self.shape
        if shape.layout != "nt" or shape.batch > 1 or shape.groups:
            raise ValueError(f"--weights times x @ w.T, not {shape}. Give MxNxK, in the layout nt.")
        if self.dtype not in ("bf16", "fp16"):
            raise ValueError(f"--weights needs 16-bit activations, not {self.dtype}. Use bf16.")

    @property
    def bytes(self) -> int:
        """With the packed weight, so that a burst rotates through enough sets to evict it."""
        dense = self.shape.n * self.shape.k * self._out_dtype.itemsize
        return super().bytes - dense + sum(x.nbytes for x in tensors_of(self._stand_in))

    @property
    def check_bytes(self) -> int:
        return super().check_bytes + super().bytes

    @property
    def title(self) -> str:
        _, group_size, depth = self._stand_in.packing
        return f"{self.weights} by " + ("row" if group_size == depth else f"{group_size}")

    def new_tensors(self) -> Tensors:
        """`a`, the dequantised `b`, `out`, and the packed weight's tensors."""
        a, b, out = super().new_tensors()
        weight = self._quantized(b.T)
        return a, weight.dequantize().T, out, *tensors_of(weight._packed)

    def expected(self, tensors: Tensors) -> Tensors:
        return super().expected(tensors[:3])

    def weight(self, tensors: Tensors) -> Packed:
        return weight_of(tensors[3:], self._stand_in.packing)

    @functools.cached_property
    def _stand_in(self) -> Packed:
        dense = torch.empty(self.shape.n, self.shape.k, dtype=self._out_dtype, device="meta")
        return self._quantized(dense)._packed

    def _quantized(self, dense: torch.Tensor) -> hg.PackedWeight:
        return hg.quantize_weight(
            dense, self.weights, group_size=self.group_size, zero_points=self.zero_points
        )


def packed(gemm: Gemm, weights: str, group_size: int | None) -> PackedGemm:
    return PackedGemm(gemm.shape, gemm.dtype, weights=weights, group_size=group_size)
