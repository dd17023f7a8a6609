"""How a sublayer opens: an RMSNorm, if it has one, and the layers that read its result."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hopper_gemm.epilogues.add import Residual
from hopper_gemm.epilogues.base import Epilogue
from hopper_gemm.epilogues.norm import (
    FoldedNormGrad,
    FoldedNormGrads,
    RmsNorm,
    RmsNormGrad,
    RmsNormGrads,
    Unfold,
)
from hopper_gemm.ops.block.parts import Folded, Layer, Norm
from hopper_gemm.ops.block.projection import Projection
from hopper_gemm.ops.block.sublayer import Backward, Kept
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.ops.rows.map_rows import map_rows
from hopper_gemm.ops.rows.rms_norm import plain_norm
from hopper_gemm.torch_private import is_any_autocast_enabled


def can_fold(stream: torch.dtype, weights: torch.dtype, float8: str) -> bool:
    """Whether a GEMM can take rows that are not normalised yet. fp16 and FP8 lack the range."""
    return stream == weights != torch.float16 and not float8


def norm_gradient(norm: Norm, x: Tensor) -> Epilogue:
    """The piece for the backward pass of a whole norm, with its weight's gradient if it has one."""
    piece = RmsNormGrads if norm.weight.requires_grad else RmsNormGrad
    return piece(x, *norm)


class Opening(NamedTuple):
    """`projection(norm(x))`, on a matrix.

    A norm that the sublayer before has folded saves only `x`, and its backward pass is the
    epilogue of the input's gradient. Any other takes a pass of the row kernel each way.
    """

    x: Tensor
    norm: Norm | None
    projection: Projection
    is_folded: bool

    @staticmethod
    def of(
        x: Tensor, norm: Norm | None, layers: Sequence[Layer], float8: str, may_fold: bool = False
    ) -> "Opening":
        if norm is None and is_any_autocast_enabled():
            x = autocast(x)
        x = x.reshape(-1, x.shape[-1])
        projection = Projection.of(layers, x.shape[0], float8)
        is_folded = may_fold and norm is not None and can_fold(x.dtype, projection.dtype, float8)
        return Opening(x, norm, projection, is_folded)

    def forward(
        self, pieces: Sequence[Epilogue], kept: Kept, folded: Folded | None = None
    ) -> list[Tensor]:
        """The projection through `pieces`, and their further outputs."""
        operand, norm = self.x, self.norm
        if folded is not None and self.is_folded:
            operand, squares = folded
            kept["squares"] = squares.view(-1, 1)
        elif norm is not None:
            [operand] = map_rows(operand, [RmsNorm(*norm)], self.projection.dtype)
            kept["normed"] = operand
        if (low := self.projection.low(operand)) is not None:
            kept["low"] = low
        return self.projection.multiply(operand, low, pieces, self.unfolding(kept.get("squares")))

    def unfolding(self, squares: Tensor | None) -> list[Epilogue]:
        """The piece that applies a folded norm's factors, or none."""
        if self.norm is None or squares is None:
            return []
        return [Unfold(squares, 1 / int(self.x.shape[1]), self.norm.eps)]

    def backward(
        self, backward: Backward, grad: Tensor, dots: Tensor | None, of_residual: Tensor | None
    ) -> None:
        """Adds every gradient but the bias's. That of `x` includes `of_residual`.

        With a folded norm, `grad` has been through `unfolding`, and `dots` is each row's dot
        product of that with the projection's result.
        """
        projection, norm, kept = self.projection, self.norm, backward.kept
        low_grad = backward.once("opening's low", lambda: projection.low_gradient(grad))
        if backward.wants(self.x, norm):
            grad_x, *of_norm = backward.once(
                "x", lambda: self._input_gradients(kept, grad, low_grad, dots, of_residual)
            )
            backward.add(self.x, grad_x)
            if norm is not None and of_norm:
                backward.add(norm.weight, of_norm[0])
        operand, folded_norm = kept.get("normed", self.x), norm if self.is_folded else None
        projection.add_gradients(backward, operand, grad, kept.get("low"), low_grad, folded_norm)

    def plain(self) -> Tensor:
        x, norm, dtype = self.x, self.norm, self.projection.dtype
        return self.projection.plain(x if norm is None else plain_norm(x, *norm, dtype))

    def _input_gradients(
        self,
        kept: Kept,
        grad: Tensor,
        low_grad: Tensor | None,
        dots: Tensor | None,
        of_residual: Tensor | None,
    ) -> list[Tensor]:
        """Of `x`, and of the norm's weight if that has one."""
        x, norm = self.x, self.norm
        pieces: list[Epilogue] = [] if of_residual is None else [Residual(of_residual)]
        if norm is not None and dots is None:
            [of_normed] = self.projection.input_gradient(grad, low_grad, [])
            return map_rows(of_normed, [norm_gradient(norm, x), *pieces], x.dtype)
        if norm is not None and dots is not None:
            trains = norm.weight.requires_grad
            piece = FoldedNormGrads if trains else FoldedNormGrad
            factors = kept["squares"], 1 / int(x.shape[1]), norm.eps
            pieces.insert(0, piece(*factors, dots.view(-1, 1), x, norm.weight, norm.offset))
        return self.projection.input_gradient(grad, low_grad, pieces)
