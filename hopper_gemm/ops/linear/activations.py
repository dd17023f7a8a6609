"""The activations that `linear` and the MLPs know by name."""

from typing import Any, NamedTuple

import torch

from hopper_gemm import epilogues
from hopper_gemm.epilogues.activation import with_dots
from hopper_gemm.epilogues.base import Epilogue, Gated


class Activation(NamedTuple):
    piece: type[Epilogue]
    derivative: Any  # takes `pre`, or the gate and its partner
    derivative_with_dots: Any  # for a folded norm's backward pass

    @staticmethod
    def of(piece: type[Epilogue], derivative: Any) -> "Activation":
        return Activation(piece, derivative, with_dots(derivative))

    def inputs(self, pre: torch.Tensor) -> list[torch.Tensor]:
        """The derivative's fields."""
        return list(pre.tensor_split(2, -1)) if issubclass(self.piece, Gated) else [pre]


ACTIVATIONS = {
    "relu": Activation.of(epilogues.Relu, epilogues.ReluGrad),
    "relu2": Activation.of(epilogues.Relu2, epilogues.Relu2Grad),
    "gelu": Activation.of(epilogues.Gelu, epilogues.GeluGrad),
    "gelu_tanh": Activation.of(epilogues.GeluTanh, epilogues.GeluTanhGrad),
    "silu": Activation.of(epilogues.Silu, epilogues.SiluGrad),
    "swiglu": Activation.of(epilogues.SwiGLU, epilogues.SwiGLUGrad),
    "geglu": Activation.of(epilogues.GeGLU, epilogues.GeGLUGrad),
    "geglu_tanh": Activation.of(epilogues.GeGLUTanh, epilogues.GeGLUTanhGrad),
}
GATED = tuple(name for name, (piece, *_) in ACTIVATIONS.items() if issubclass(piece, Gated))
