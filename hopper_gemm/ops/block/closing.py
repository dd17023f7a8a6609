"""How a sublayer closes: a layer, an RMSNorm if it has one, a scale, and the residual."""

from typing import NamedTuple

import torch
from torch import Tensor

from hopper_gemm.epilogues.add import Residual
from hopper_gemm.epilogues.base import Epilogue
from hopper_gemm.epilogues.norm import RmsNorm
from hopper_gemm.epilogues.scale import Scale
from hopper_gemm.ops.block.opening import norm_gradient
from hopper_gemm.ops.block.packed import projection_of
from hopper_gemm.ops.block.parts import Ending, Norm
from hopper_gemm.ops.block.projection import Projection
from hopper_gemm.ops.block.sublayer import Backward, Kept
from hopper_gemm.ops.rows.map_rows import map_rows
from hopper_gemm.ops.rows.rms_norm import plain_norm

Begun = tuple[Tensor, Tensor | None]  # the layer's input and its `low`; with a norm, its result


class Closing(NamedTuple):
    """`residual + scale * norm(projection(x))` on a matrix, forward and backward."""

    projection: Projection
    norm: Norm | None
    scale: float

    @staticmethod
    def of(ending: Ending, rows: int, float8: str) -> "Closing":
        return Closing(projection_of([ending.layer], rows, float8), ending.norm, ending.scale)

    def begin(self, x: Tensor, kept: Kept) -> Begun:
        if (low := self.projection.low(x)) is not None:
            kept["closing's low"] = low
        if self.norm is None:
            return x, low
        [kept["before the norm"]] = self.projection.multiply(x, low, [])
        return kept["before the norm"], None

    def finish(self, begun: Begun, residual: Tensor | None) -> list[Tensor]:
        dtype = self.projection.dtype
        pieces: list[Epilogue] = [] if self.scale == 1 else [Scale(self.scale)]
        if residual is not None:
            pieces = [Residual(residual, self.scale)]
            dtype = torch.promote_types(dtype, residual.dtype)
        if self.norm is None:
            return self.projection.multiply(*begun, pieces, dtype)
        return map_rows(begun[0], [RmsNorm(*self.norm), *pieces], dtype)

    def backward(
        self, backward: Backward, x: Tensor | None, grad: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Adds its own tensors' gradients. Returns those of the layer's result and of its `low`."""
        projection, norm, kept = self.projection, self.norm, backward.kept
        grad, *of_norm = backward.once("closing", lambda: self._before_the_norm(kept, grad))
        if norm is not None and of_norm:
            backward.add(norm.weight, of_norm[0])
        low_grad = backward.once("closing's low", lambda: projection.low_gradient(grad))
        if x is not None:  # it is kept only for a weight or an adapter that trains
            projection.add_gradients(backward, x, grad, kept.get("closing's low"), low_grad)
        if projection.bias is not None and backward.wants(projection.bias):
            backward.add(projection.bias, grad.sum(0))
        return grad, low_grad

    def plain(self, x: Tensor) -> Tensor:
        result = self.projection.plain(x)
        if self.norm is not None:
            result = plain_norm(result, *self.norm, result.dtype)
        return self.scale * result

    def _before_the_norm(self, kept: Kept, grad: Tensor) -> list[Tensor]:
        """The gradient of the layer's result, and that of the norm's weight if it has one."""
        pieces: list[Epilogue] = [] if self.scale == 1 else [Scale(self.scale)]
        if self.norm is not None:
            pieces.append(norm_gradient(self.norm, kept["before the norm"]))
        dtype = self.projection.dtype
        return map_rows(grad, pieces, dtype) if pieces else [grad.to(dtype)]
