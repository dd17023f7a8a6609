"""`PackedExperts`: the experts of `transformers`, once their weights are packed."""

from typing import Any

import torch
from torch import Tensor, nn

from hopper_gemm.gemm.packed import Packed
from hopper_gemm.nn.lazy.stand_in import StandIn
from hopper_gemm.nn.obstacles import fusion_obstacle, packed_obstacle
from hopper_gemm.nn.packed.holder import Holder
from hopper_gemm.nn.packed.layers import plain_dense_of
from hopper_gemm.nn.probing.experts_probe import BIASES, WEIGHTS
from hopper_gemm.nn.roles.experts import Experts, fits_moe, usual_inputs
from hopper_gemm.ops.experts.gates import Gate
from hopper_gemm.ops.experts.moe import moe
from hopper_gemm.ops.packed.weight import PackedWeight

# No key may start with a stock name, or `save_pretrained` would split its tensor among the experts.
PREFIXES, PACKED_BIASES = ("gate_up_", "down_"), ("gate_up_bias", "down_bias")


class PackedExperts(Experts, Holder):
    """They are (experts, out, in), with the gates first, whatever the stock layout."""

    _dense_names = (*WEIGHTS, *BIASES)
    gate_up_bias: Any
    down_bias: Any

    def _converted_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = usual_inputs(args, kwargs)
        if inputs is None or self._call_obstacle(inputs[0]):
            return self._own_forward(args, kwargs)
        x, ids, weights = inputs
        gate_up, down = self._held(PREFIXES[0]), self._held(PREFIXES[1])
        if not fits_moe(x, ids, weights) or x.device != down.codes.device:
            return self._own_forward(args, kwargs)
        biases = [self.gate_up_bias, self.down_bias] if self.has_bias else [None, None]
        return _moe(x, gate_up, down, ids, weights, self._wiring.gate, biases)

    def _own_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The stock code, on dequantised copies."""
        tensors = [plain_dense_of(self._held(prefix)) for prefix in PREFIXES]
        tensors += [getattr(self, name) for name in PACKED_BIASES if self.has_bias]
        parts = dict(zip(self._tensor_names(), as_stock(self, tensors), strict=True))
        return type(self)._replaces.forward(StandIn(self, parts), *args, **kwargs)

    def _call_obstacle(self, x: Tensor | None) -> str:
        why = fusion_obstacle(x) or self._code_obstacle(x)
        return why or packed_obstacle(None, self._held(PREFIXES[1]), None)

    def _obstacle(self) -> str:
        return self._call_obstacle(None)

    def _blank_input(self, tokens: int) -> Tensor:
        down = self._held(PREFIXES[1])
        return down.codes.new_empty(tokens, down.shape[1], dtype=down.dtype)


@torch.compiler.allow_in_graph  # so that Dynamo need not look inside a `Packed`
def _moe(
    x: Tensor,
    gate_up: Packed,
    down: Packed,
    ids: Tensor,
    weights: Tensor,
    gate: Gate,
    biases: list[Any],
) -> Tensor:
    packed = PackedWeight(gate_up), PackedWeight(down)
    result = moe(
        x,
        *packed,
        ids,
        weights,
        activation=gate.piece(),
        gate_up_bias=biases[0],
        down_bias=biases[1],
    )
    return result.to(x.dtype)  # as the stock one, under autocast too


def as_stock(experts: Any, tensors: list[Tensor]) -> list[Tensor]:
    """Both weights, and then any biases, in the layout of the stock module."""
    tensors = list(tensors)
    if experts._wiring.interleaved:
        tensors[::2] = [torch.stack(x.chunk(2, 1), 2).flatten(1, 2) for x in tensors[::2]]
    if experts.is_transposed:
        tensors[:2] = [x.mT for x in tensors[:2]]
    return tensors


def gates_first(tensor: Tensor, axis: int) -> Tensor:
    """A copy of a tensor whose gates are the even entries along an axis."""
    return torch.cat(tensor.unflatten(axis, (-1, 2)).unbind(axis + 1), axis)


def with_gates_first(weight: Packed) -> Packed:
    """The same for the rows of new experts, whose scales and zero points it changes in place."""
    count = weight.shape[1]
    for by_group in (weight.scales, weight.zeros):
        if by_group is not None:
            by_group[..., :count] = gates_first(by_group[..., :count], 2)
    return weight._replace(codes=gates_first(weight.codes, 1))


def set_data(parameter: Tensor, values: Tensor) -> None:
    """One that was made in inference mode breaks if its data is not made there too."""
    with torch.inference_mode(parameter.is_inference()), torch.no_grad():
        parameter.data = values.clone()


def rename_biases(experts: Any) -> None:
    """From the stock names and layout to ours. They stay the same parameters."""
    for stock, ours in zip(BIASES, PACKED_BIASES, strict=True):
        bias: nn.Parameter = getattr(experts, stock)
        if stock == BIASES[0] and experts._wiring.interleaved:
            set_data(bias, gates_first(bias.data, 1))
        delattr(experts, stock)
        setattr(experts, ours, bias)
