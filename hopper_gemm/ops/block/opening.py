"""How a sublayer opens: an RMSNorm, if it has one, and the layers that read its result."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hopper_gemm.epilogues.add import Residual
from hopper_gemm.epilogues.base import Epilogue
from hopper_gemm.epilogues.norm import RmsNorm, RmsNormGrad, RmsNormGrads
from hopper_gemm.ops.block.packed import projection_of
from hopper_gemm.ops.block.parts import Layer, Norm
from hopper_gemm.ops.block.projection import Projection
from hopper_gemm.ops.block.sublayer import Backward, Kept
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.ops.rows.map_rows import map_rows
from hopper_gemm.ops.rows.rms_norm import plain_norm
from hopper_gemm.torch_private import is_any_autocast_enabled


def norm_gradient(norm: Norm, x: Tensor) -> Epilogue:
    """The piece for the backward pass of a norm, with its weight's gradient if it has one."""
    piece = RmsNormGrads if norm.weight.requires_grad else RmsNormGrad
    return piece(x, *norm)


class Opening(NamedTuple):
    """`projection(norm(x))`, on a matrix. The norm takes a pass of the row kernel each way."""

    x: Tensor
    norm: Norm | None
    projection: Projection

    @staticmethod
    def of(x: Tensor, norm: Norm | None, layers: Sequence[Layer], float8: str) -> "Opening":
        if norm is None and is_any_autocast_enabled():
            x = autocast(x)
        x = x.reshape(-1, x.shape[-1])
        return Opening(x, norm, projection_of(layers, x.shape[0], float8))

    def forward(self, pieces: Sequence[Epilogue], kept: Kept) -> list[Tensor]:
        """The projection through `pieces`, and their further outputs."""
        operand = self._operand()
        if self.norm is not None:
            kept["normed"] = operand
        if (low := self.projection.low(operand)) is not None:
            kept["low"] = low
        return self.projection.multiply(operand, low, pieces)

    def backward(self, backward: Backward, grad: Tensor, of_residual: Tensor | None) -> None:
        """Adds every gradient but the bias's. That of `x` includes `of_residual`."""
        projection, norm, kept = self.projection, self.norm, backward.kept
        low_grad = backward.once("opening's low", lambda: projection.low_gradient(grad))
        if backward.wants(self.x, norm):
            grad_x, *of_norm = backward.once(
                "x", lambda: self._input_gradients(grad, low_grad, of_residual)
            )
            backward.add(self.x, grad_x)
            if norm is not None and of_norm:
                backward.add(norm.weight, of_norm[0])
        if backward.wants(projection.weights, projection.low_rank):
            operand = kept["normed"] if "normed" in kept else self._operand()
            projection.add_gradients(backward, operand, grad, kept.get("low"), low_grad)

    def plain(self) -> Tensor:
        x, norm, dtype = self.x, self.norm, self.projection.dtype
        return self.projection.plain(x if norm is None else plain_norm(x, *norm, dtype))

    def _operand(self) -> Tensor:
        """What the layers read."""
        if self.norm is None:
            return self.x
        return map_rows(self.x, [RmsNorm(*self.norm)], self.projection.dtype)[0]

    def _input_gradients(
        self, grad: Tensor, low_grad: Tensor | None, of_residual: Tensor | None
    ) -> list[Tensor]:
        """Of `x`, and of the norm's weight if that has one."""
        pieces: list[Epilogue] = [] if of_residual is None else [Residual(of_residual)]
        if self.norm is None:
            return self.projection.input_gradient(grad, low_grad, pieces)
        [of_normed] = self.projection.input_gradient(grad, low_grad, [])
        return map_rows(of_normed, [norm_gradient(self.norm, self.x), *pieces], self.x.dtype)
