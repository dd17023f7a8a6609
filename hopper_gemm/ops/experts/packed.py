"""A layer of packed experts as an operator. Backward dequantises them, so no copy is kept."""

from typing import Any

from torch import Tensor

from hopper_gemm.gemm.packed import Packed
from hopper_gemm.ops.experts import layer
from hopper_gemm.ops.experts.gates import Gate
from hopper_gemm.ops.experts.routing import Routing
from hopper_gemm.ops.packed.product import dequantized, tensors_of, weight_of
from hopper_gemm.ops.pytorch.dispatch import DIRECT, custom_op, way_for
from hopper_gemm.plan.packed.packing import Packing


def packed_experts(x: Tensor, gate_up: Packed, down: Packed, *others: Any) -> Tensor:
    """`others` are the operator's arguments from `weights` to `keeps`."""
    tensors = tensors_of(gate_up), tensors_of(down)
    is_direct = way_for(x, *tensors[0], *tensors[1], *others[:4]) == DIRECT
    run: Any = _forward if is_direct else _operator
    result: Tensor = run(x, *tensors, *others, *gate_up.packing, *down.packing)[0]
    return result


def _forward(
    x: Tensor,
    gate_up: list[Tensor],
    down: list[Tensor],
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    ids: Tensor,
    activation: str,
    alpha: float,
    limit: float,
    interleaved: bool,
    keeps: bool,
    gate_up_format: str,
    gate_up_group_size: int,
    width: int,
    down_format: str,
    down_group_size: int,
    hidden_size: int,
) -> layer.Outputs:
    first = weight_of(gate_up, Packing(gate_up_format, gate_up_group_size, width))
    second = weight_of(down, Packing(down_format, down_group_size, hidden_size))
    biases, gate = (gate_up_bias, down_bias), Gate(activation, alpha, limit)
    return layer.forward(x, first, second, weights, biases, ids, gate, interleaved, False, keeps)


_operator = custom_op("packed_moe")(_forward)


@_operator.register_fake
def _fake(x: Tensor, gate_up: list[Tensor], *others: Any) -> layer.Outputs:
    _down, _weights, _gate_up_bias, _down_bias, ids, _, _, _, _, keeps, *_ = others
    experts, wide, _ = gate_up[0].shape
    pre = x.new_empty((ids.numel(), wide) if keeps else 0)
    return x.new_empty(x.shape), pre, *Routing.empty(ids, experts)


def _save(ctx: Any, inputs: tuple[Any, ...], output: layer.Outputs) -> None:
    _, gate_up, down, weights, _, down_bias, _, *options = inputs
    ctx.options, ctx.packings = options[:4], (Packing(*options[5:8]), Packing(*options[8:]))
    ctx.counts = len(gate_up), len(down)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*gate_up, *down, weights, down_bias, *output[1:])


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Any, ...]:
    saved, experts = list(ctx.saved_tensors), []
    dtype = saved[-4].dtype  # of the values before the gate
    for count, packing in zip(ctx.counts, ctx.packings, strict=True):
        experts.append(dequantized(weight_of(saved[:count], packing), dtype))
        del saved[:count]
    of_x, _, _, *of_others = ctx.needs_input_grad
    needed = layer.Needed(of_x, False, False, *of_others[:3])
    options = [*ctx.options, False]  # not in FP8
    grads: list[Any] = layer.gradients(grad, [None, *experts, *saved], options, needed)
    grads[1:3] = ([None] * count for count in ctx.counts)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


_operator.register_autograd(_backward, setup_context=_save)
