"""`moe`."""

import torch
from torch import Tensor

from hopper_gemm.epilogues.base import Gated
from hopper_gemm.epilogues.clamped_swiglu import ClampedSwiGLU
from hopper_gemm.gemm.checks import check_flag, check_like, check_tensor, check_type, check_values
from hopper_gemm.gemm.packed import Packed
from hopper_gemm.ops.experts import layer
from hopper_gemm.ops.experts.gates import CLAMPED, GATES, Gate
from hopper_gemm.ops.experts.packed import packed_experts
from hopper_gemm.ops.linear.layer import rows
from hopper_gemm.ops.packed.weight import PackedWeight
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.ops.pytorch.dispatch import needs_grad
from hopper_gemm.plan.gemm.groups import MAX_LINES
from hopper_gemm.torch_private import has_func_transforms, is_any_autocast_enabled


def moe(
    x: Tensor,
    gate_up: Tensor | PackedWeight,
    down: Tensor | PackedWeight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str | Gated = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    float8: bool = False,
) -> Tensor:
    """A layer of gated MLPs: each token's weighted sum over the experts that it has chosen.

    Args:
        x: (..., H), in bf16, fp16 or fp32.
        gate_up, down: (E, 2I, H) with the gates first, and (E, H, I). They may be views, such as
            the `.mT` of weights that are stored as (in, out). Or both are `PackedWeight`s.
        expert_ids: (..., top_k), in int64 or int32. -1 or E drops that choice. On a GPU, any other
            id out of range makes its token NaN.
        expert_weights: (..., top_k), in any of those three dtypes.
        activation: "swiglu", "geglu", "geglu_tanh", or gpt-oss's "clamped_swiglu". For other
            constants than its own, pass `epilogues.ClampedSwiGLU(alpha, limit)`.
        gate_up_bias, down_bias: (E, 2I) and (E, H).
        interleaved: the gates are the even rows of `gate_up`, as in gpt-oss.
        float8: multiplies in FP8, with a scale for each token and each column of a weight, which
            the experts share in some products. The weights' gradients stay in the dtype of `x`.
    """
    gate = _gate_of(activation)
    packed = _packed_experts(gate_up, down, float8)
    if packed:  # blanks of their shapes, for the checks
        check_type("x", x)
        x = autocast(x)
        gate_up, down = (each.blank(x.dtype) for each in packed)
    named = {"x": x, "gate_up": gate_up, "down": down, "expert_ids": expert_ids}
    for name, tensor in (named | {"expert_weights": expert_weights}).items():
        check_type(name, tensor)
    check_flag("interleaved", interleaved)
    check_flag("float8", float8)
    assert isinstance(gate_up, Tensor) and isinstance(down, Tensor)
    biases = [gate_up_bias, down_bias]
    if is_any_autocast_enabled():
        x, gate_up, down, *biases = map(autocast, (x, gate_up, down, *biases))
    _check_experts(x, gate_up, down, biases)
    _check_choices(x, expert_ids, expert_weights)
    tensors = rows(x), gate_up, down, rows(expert_weights), *biases
    keeps = needs_grad(*tensors) or has_func_transforms()  # whose tensors do not say
    if packed:
        others = *tensors[3:], rows(expert_ids), *gate, interleaved, keeps
        result = packed_experts(rows(x), packed[0], packed[1], *others)
    else:
        result = layer.experts(*tensors, rows(expert_ids), *gate, interleaved, float8, keeps)[0]
    return result if x.dim() == 2 else result.view(x.shape)


def _packed_experts(gate_up: object, down: object, float8: bool) -> list[Packed]:
    """Both, or neither."""
    packed = [each._packed for each in (gate_up, down) if isinstance(each, PackedWeight)]
    if len(packed) == 1:
        raise TypeError("only one of gate_up and down is packed. Pack both, or neither.")
    if packed and float8:
        raise ValueError("gate_up and down are packed, and float8 is for tensors. Drop float8.")
    if any(each.order is not None for each in packed):
        raise NotImplementedError(
            "gate_up or down has an activation order, which experts cannot share. Pack its "
            "dequantize() again, with quantize_weight."
        )
    return packed


def _gate_of(activation: object) -> Gate:
    if isinstance(activation, ClampedSwiGLU) and type(activation) is ClampedSwiGLU:
        return Gate(CLAMPED, float(activation.alpha), float(activation.limit))
    for name, (piece, _) in GATES.items():
        if type(activation) is piece or (isinstance(activation, str) and activation == name):
            return Gate(name)
    raise ValueError(f"activation is {activation!r}. Use one of {', '.join(map(repr, GATES))}.")


def _check_experts(x: Tensor, gate_up: Tensor, down: Tensor, biases: list[Tensor | None]) -> None:
    check_values("x", x)
    check_like("gate_up", gate_up, "x", x)
    check_like("down", down, "x", x)
    fits = x.dim() > 0 and gate_up.dim() == 3 and gate_up.shape[2] == x.shape[-1]
    if not fits or gate_up.shape[1] % 2 or gate_up.shape[0] == 0:
        raise RuntimeError(
            f"x is {tuple(x.shape)} and gate_up is {tuple(gate_up.shape)}. Pass x as (..., H), and "
            "gate_up as (E, 2I, H), with at least one expert; for (E, H, 2I), pass gate_up.mT."
        )
    experts, wide, width = gate_up.shape
    if down.shape != (experts, width, wide // 2):
        raise RuntimeError(
            f"down is {tuple(down.shape)}. To suit gate_up, pass {(experts, width, wide // 2)}."
        )
    shapes = {"gate_up_bias": (experts, wide), "down_bias": (experts, width)}
    for (name, shape), bias in zip(shapes.items(), biases, strict=True):
        if bias is not None:
            check_type(name, bias)
            check_like(name, bias, "x", x)
            if bias.shape != shape:
                raise RuntimeError(f"{name} is {tuple(bias.shape)}. Pass {shape}.")


def _check_choices(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    check_tensor("expert_ids", ids)
    check_values("expert_weights", weights, x.device)
    if ids.dtype not in (torch.int64, torch.int32) or ids.device != x.device:
        raise RuntimeError(
            f"expert_ids is {ids.dtype}, on {ids.device}. Pass torch.int64 or torch.int32, on "
            f"{x.device}."
        )
    if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1] or weights.shape != ids.shape:
        raise RuntimeError(
            f"expert_ids is {tuple(ids.shape)}, expert_weights is {tuple(weights.shape)} and x is "
            f"{tuple(x.shape)}. Give the first two the shape of x, with top_k as its last size."
        )
    if ids.numel() > MAX_LINES:
        raise ValueError(f"expert_ids has more than {MAX_LINES:,} choices. Pass x in parts.")
