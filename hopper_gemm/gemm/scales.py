"""The scales of FP8 operands, whose kind follows from their shape."""

from typing import NamedTuple

import torch

from hopper_gemm.epilogues.quantize import spread
from hopper_gemm.gemm.checks import check_tensor
from hopper_gemm.gemm.request import Request
from hopper_gemm.plan.float8.blocks import OPERAND_BLOCKS, WHOLE, Block, scales_shape
from hopper_gemm.plan.gemm.spec import ScaleGrid
from hopper_gemm.plan.integers import log2
from hopper_gemm.plan.layout import View, broadcast_layout

_KIND_NAMES = ("the tensor", "each {line}", "{thin} blocks", "128x128 blocks", "256x256 blocks")


class Scaled(NamedTuple):
    """An operand and its scales, both turned so that K runs along their columns."""

    data: torch.Tensor
    scales: torch.Tensor
    block: Block

    @staticmethod
    def of(name: str, operand: torch.Tensor, scales: torch.Tensor) -> "Scaled":
        """Checks the scales of the operand "a" or "b"."""
        check_tensor(f"scale_{name}", scales)
        if scales.dtype != torch.float32 or scales.device != operand.device:
            raise RuntimeError(
                f"scale_{name} is {scales.dtype}, on {scales.device}. Pass a float32 tensor on "
                f"{operand.device}."
            )
        if scales.dim() != 2 and scales.numel() == 1:
            scales = scales.reshape(1, 1)
        data, groups = operand.mT if name == "b" else operand, tuple(operand.shape[:-2])
        if groups and scales.shape == (1, 1):
            scales = scales.expand(*groups, 1, 1)
        sizes = [scales_shape(data.shape[-2:], block) for block in OPERAND_BLOCKS]
        shapes = [(*groups, *(x[::-1] if name == "b" else x)) for x in sizes]
        for block, shape in zip(OPERAND_BLOCKS, shapes, strict=True):
            if scales.shape == shape:
                return Scaled(data, scales.mT if name == "b" else scales, block)
        kinds = ", ".join(f"{x} for {kind}" for x, kind in zip(shapes, _KIND_NAMES, strict=True))
        words = (
            {"line": "column", "thin": "128x1"} if name == "b" else {"line": "row", "thin": "1x128"}
        )
        raise RuntimeError(
            f"scale_{name} is {tuple(scales.shape)}, which fits no kind of scale for {name}, "
            f"{tuple(operand.shape)}. Use {kinds.format(**words)}."
        )

    def dequantized(self) -> torch.Tensor:
        return self.data.float() * spread(self.scales, self.block, self.data.shape[-2:])

    def grid(self, first_line: int = 0) -> ScaleGrid:
        layout = broadcast_layout(
            View(tuple(self.scales.shape), self.scales.stride()), tuple(self.data.shape[:-2])
        )
        return ScaleGrid(layout, log2(self.block[0]), log2(self.block[1]), first_line)


def scaled_operands(request: Request) -> list[Scaled]:
    """Checks an upright request's scales. Returns `a` and each weight, or nothing if unscaled."""
    operands = [("a", request.a), *(("b", part) for part in request.b.parts())]
    scaled = [Scaled.of(name, x.data, x.scales) for name, x in operands if x.scales is not None]
    if scaled and scaled[1].block[1] != scaled[-1].block[1]:
        raise RuntimeError("scale_b is a pair of two kinds. Quantise both weights alike.")
    return scaled


def fit_an_epilogue(scaled: list[Scaled]) -> bool:
    """Whether there are scales, and none changes along K, so that they can wait for the sums."""
    return bool(scaled) and all(x.block[1] == WHOLE for x in scaled)
