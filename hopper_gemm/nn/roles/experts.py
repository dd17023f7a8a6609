"""The experts of `transformers`, as one `moe`.

Their stock `forward` asks its config which of the registry's functions to run. That config is the
whole model's, and perhaps another model's too, so it stays as it is: only a stand-in's names ours.
"""

from typing import Any

import torch
from torch import Tensor

from hopper_gemm.nn.layers import stored
from hopper_gemm.nn.lazy.stand_in import StandIn, part_of
from hopper_gemm.nn.obstacles import (
    activation_name,
    call_obstacle,
    fusion_obstacle,
    is_ordinary,
    tensor_obstacle,
)
from hopper_gemm.nn.probing import experts_probe
from hopper_gemm.nn.probing.experts_probe import BIASES, WEIGHTS, Choice, Wiring
from hopper_gemm.nn.roles.converted import Converted
from hopper_gemm.ops.experts.moe import moe
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.torch_private import is_any_autocast_enabled

_OURS = "hopper_gemm"  # in the registry
_CHOICE = Choice(_OURS)
_BUILT_IN = (None, "auto", "eager", "batched_mm", "grouped_mm")  # `generate` moves among these
_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")
_TOP_K_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k")


class Experts(Converted):
    """The role of a layer's experts. The router is no part of it."""

    _wiring: Wiring
    _float8 = ""  # the recipe; experts have one way for all
    _stock_gate: Any

    _recognise = staticmethod(experts_probe.recognise)

    @classmethod
    def _prepare(cls) -> None:
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register(_OURS, _registered_forward)
        cls._stock_gate = cls._replaces._apply_gate

    @classmethod
    def _is_stale(cls) -> bool:
        stock = cls._replaces
        return stock.forward is not cls._stock_forward or stock._apply_gate is not cls._stock_gate

    def _converted_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = usual_inputs(args, kwargs)
        if inputs is None or fusion_obstacle(inputs[0]) or self._code_obstacle(inputs[0]):
            return self._own_forward(args, kwargs)
        # Once: a parametrization, such as an adapter of PEFT's, runs at each read.
        tensors = {name: getattr(self, name) for name in self._tensor_names()}
        if not _moe_takes(list(tensors.values()), self.num_experts, *inputs):
            return self._own_forward(args, kwargs)
        return type(self)._stock_forward(StandIn(self, {"config": _CHOICE, **tensors}), *inputs)

    def _tensor_names(self) -> tuple[str, ...]:
        return (*WEIGHTS, *BIASES) if self.has_bias else WEIGHTS

    def _obstacle(self) -> str:
        """Why a call would now run the module's own code."""
        if why := fusion_obstacle(None) or self._code_obstacle(None):
            return why
        tensors = [stored(self, name) for name in self._tensor_names()]
        for tensor in tensors:
            if why := tensor_obstacle(None, tensor, None):
                return why
        return "its weights differ in dtype" if len({x.dtype for x in tensors}) > 1 else ""

    def _code_obstacle(self, x: Tensor | None) -> str:
        """What the stock code would now do that it did not when it was probed."""
        config: Any = self.config
        if config._experts_implementation not in _BUILT_IN:
            return f"its config chooses the implementation {config._experts_implementation}"
        for name, value in self._wiring.settings:
            if getattr(self, name) != value:
                return f"its {name} has changed since convert"
        for name, activation in self._wiring.activations:
            part = part_of(self, name)
            if activation_name(part) != activation:
                return f"its {name} has changed since convert"
            if why := call_obstacle(part, x):
                return f"its {name} {why}"
        return experts_probe.form_obstacle(self)

    def _rehearse(self, tokens: int) -> Tensor:
        """With routing weights of each dtype that a router may give."""
        counts = (getattr(self.config, name, None) for name in _TOP_K_NAMES)
        shape = tokens, next((count for count in counts if isinstance(count, int)), 2)
        x = self._blank_input(tokens).requires_grad_()
        ids, result = x.new_empty(shape, dtype=torch.long), x
        for dtype in dict.fromkeys([torch.float32, autocast(x).dtype]):
            weights = x.new_empty(shape, dtype=dtype).requires_grad_()
            result = self._converted_forward((result, ids, weights), {})
        return result

    def _blank_input(self, tokens: int) -> Tensor:
        down: Tensor = stored(self, WEIGHTS[1])
        return down.new_empty(tokens, down.shape[2 if self.is_transposed else 1])


def usual_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """The tokens, their experts' ids and those experts' weights, if a call has just these."""
    named = [kwargs[name] for name in _ARGUMENTS[len(args) :] if name in kwargs]
    inputs = *args, *named
    return inputs if len(inputs) == len(_ARGUMENTS) and len(named) == len(kwargs) else None


def fits_moe(x: Tensor, ids: Any, weights: Any) -> bool:
    """Whether `moe` takes these inputs as the stock code does."""
    if not is_ordinary(weights) or type(ids) not in (Tensor, type(weights)):
        return False
    if ids.dtype not in (torch.int64, torch.int32) or not x.device == ids.device == weights.device:
        return False
    return bool(x.dim() == 2 and ids.dim() == 2 and ids.shape == weights.shape)


def _moe_takes(tensors: list[Any], count: Any, x: Tensor, ids: Any, weights: Any) -> bool:
    """Whether it takes the experts' tensors too. The id `count` must be one to drop."""
    if not fits_moe(x, ids, weights):
        return False
    casts = is_any_autocast_enabled() and (x.is_meta or torch.is_autocast_enabled(x.device.type))
    for tensor in tensors:
        if not is_ordinary(tensor) or tensor.device != x.device or tensor.shape[0] != count:
            return False
        if tensor.dtype is not x.dtype and not casts:
            return False
    return True


def _registered_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if not isinstance(experts, StandIn):
        raise ValueError(
            f"experts_implementation is {_OURS!r}, which is not for a config to choose. Set it to "
            "'grouped_mm' or 'eager', and call hopper_gemm.nn.convert(model)."
        )
    gate, interleaved = experts._wiring[:2]
    gate_up, down = experts.gate_up_proj, experts.down_proj
    if experts.is_transposed:
        if is_any_autocast_enabled():  # first, since it remembers no cast of a view
            gate_up, down = autocast(gate_up), autocast(down)
        gate_up, down = gate_up.mT, down.mT
    result = moe(
        hidden_states,
        gate_up,
        down,
        top_k_index,
        top_k_weights,
        activation=gate.piece(),
        gate_up_bias=experts.gate_up_proj_bias if experts.has_bias else None,
        down_bias=experts.down_proj_bias if experts.has_bias else None,
        interleaved=interleaved,
        float8=bool(experts._float8),
    )
    return result.to(hidden_states.dtype)  # as the stock one, under autocast too
