"""The activations that layers know by name, and the epilogue of a layer."""

import functools
from typing import Any, NamedTuple

import torch

from hopper_gemm import epilogues
from hopper_gemm.epilogues.base import Epilogue, Gated, key_of
from hopper_gemm.epilogues.recipe import Recipe, recipe_of
from hopper_gemm.epilogues.taps import Keep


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


@functools.cache
def layer_recipe(addends: int, activation: str | None, keeps: bool) -> Recipe:
    """Adds so many tensors, and applies the activation. With `keeps`, its input is stored too."""
    pieces: list[type[Epilogue]] = [*[epilogues.Bias] * addends, *[Keep] * keeps]
    if activation:
        pieces.append(ACTIVATIONS[activation].piece)
    return recipe_of(key_of(*pieces))
