"""The activations that `linear` and the MLPs know by name."""

from typing import Any, NamedTuple

import torch

from hopper_gemm import epilogues
from hopper_gemm.epilogues.base import Epilogue, Gated


class Activation(NamedTuple):
    piece: type[Epilogue]
    derivative: Any  # takes `pre`, or the gate and its partner

    def inputs(self, pre: torch.Tensor) -> list[torch.Tensor]:
        """The derivative's fields."""
        return list(pre.tensor_split(2, -1)) if issubclass(self.piece, Gated) else [pre]


ACTIVATIONS = {
    "relu": Activation(epilogues.Relu, epilogues.ReluGrad),
    "relu2": Activation(epilogues.Relu2, epilogues.Relu2Grad),
    "gelu": Activation(epilogues.Gelu, epilogues.GeluGrad),
    "gelu_tanh": Activation(epilogues.GeluTanh, epilogues.GeluTanhGrad),
    "silu": Activation(epilogues.Silu, epilogues.SiluGrad),
    "swiglu": Activation(epilogues.SwiGLU, epilogues.SwiGLUGrad),
    "geglu": Activation(epilogues.GeGLU, epilogues.GeGLUGrad),
    "geglu_tanh": Activation(epilogues.GeGLUTanh, epilogues.GeGLUTanhGrad),
}
GATED = tuple(name for name, (piece, _) in ACTIVATIONS.items() if issubclass(piece, Gated))
