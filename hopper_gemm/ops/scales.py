"""The scales of FP8 operands, whose kind follows from their shape."""

from typing import NamedTuple

import torch

from hopper_gemm.epilogues.quantize import spread
from hopper_gemm.ops.checks import check_tensor
from hopper_gemm.plan.float8.blocks import OPERAND_BLOCKS, WHOLE, Block, scales_shape
from hopper_gemm.plan.gemm.spec import ScaleGrid
from hopper_gemm.plan.integers import log2
from hopper_gemm.plan.layout import Layout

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
        turn = -1 if name == "b" else 1
        if scales.dim() != 2 and scales.numel() == 1:
            scales = scales.reshape(1, 1)
        shapes = [scales_shape(operand.shape[::turn], block)[::turn] for block in OPERAND_BLOCKS]
        for block, shape in zip(OPERAND_BLOCKS, shapes, strict=True):
            if scales.shape == shape:
                return Scaled(*((operand.T, scales.T) if name == "b" else (operand, scales)), block)
        kinds = ", ".join(f"{x} for {kind}" for x, kind in zip(shapes, _KIND_NAMES, strict=True))
        words = (
            {"line": "column", "thin": "128x1"} if name == "b" else {"line": "row", "thin": "1x128"}
        )
        raise RuntimeError(
            f"scale_{name} is {tuple(scales.shape)}, which fits no kind of scale for {name}, "
            f"{tuple(operand.shape)}. Use {kinds.format(**words)}."
        )

    def dequantized(self) -> torch.Tensor:
        return self.data.float() * spread(self.scales, self.block, self.data.shape)

    def fits_an_epilogue(self) -> bool:
        """Whether it broadcasts to the product, and can wait until K has been summed."""
        return self.block[1] == WHOLE

    def grid(self, first_line: int = 0) -> ScaleGrid:
        (rows, cols), (row_stride, col_stride) = self.scales.shape, self.scales.stride()
        layout = Layout(rows, cols, row_stride, col_stride)
        return ScaleGrid(layout, log2(self.block[0]), log2(self.block[1]), first_line)
