"""`linear`, with or without an activation."""

from typing import Any

import torch

from hopper_gemm.epilogues.add import Bias
from hopper_gemm.epilogues.base import Chain, Epilogue, Gated, pieces_of
from hopper_gemm.gemm.checks import check_type, check_types, split_pair
from hopper_gemm.ops.linear.activations import ACTIVATIONS
from hopper_gemm.ops.linear.layer import activated_linear, check_layer_shapes, plain_linear, rows
from hopper_gemm.ops.matmul.matmul import matmul
from hopper_gemm.ops.packed.linear import packed_linear
from hopper_gemm.ops.packed.weight import PackedWeight
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.ops.pytorch.dispatch import needs_grad
from hopper_gemm.torch_private import is_any_autocast_enabled

Tensor = torch.Tensor


def linear(
    x: Tensor,
    weight: Tensor | tuple[Tensor, Tensor] | PackedWeight | tuple[PackedWeight, PackedWeight],
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    weight_grad: Tensor | None = None,
    epilogue: Epilogue | Chain | None = None,
) -> Any:
    """`F.linear`, and then an activation, in one kernel.

    Args:
        x: (..., in_features).
        weight: (out_features, in_features), as a tensor or a `PackedWeight`. For a gated
            activation it has the gate's rows and then the up projection's, or is such a pair; the
            result has half as many features.
        bias: added before the activation; for a gated one, the gate's and then the up projection's.
        activation: "relu", "relu2", "gelu", "gelu_tanh", "silu", "swiglu", "geglu" or
            "geglu_tanh".
        out_dtype: the result's dtype, by default that of `x`.
        weight_grad: an fp32 tensor of the weight's shape. Backward adds the weight's gradient to
            it, unrounded, and leaves `weight.grad` alone.
        epilogue: what follows the bias and the activation. Its further outputs are returned too,
            and its backward pass is `matmul`'s.
    """
    given: Any = weight
    if not isinstance(weight, Tensor) and _is_packed(weight):
        return _on_packed(x, given, bias, activation, out_dtype, weight_grad, epilogue)
    if epilogue is not None:
        return _with_epilogue(x, given, bias, activation, out_dtype, weight_grad, epilogue)
    return linear_in("", x, given, bias, activation, out_dtype, weight_grad)


def linear_in(
    float8: str,
    x: Tensor,
    weight: Tensor | tuple[Tensor, Tensor],
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    weight_grad: Tensor | None = None,
) -> Tensor:
    """`linear`, by an FP8 recipe; or, where that is "", in the tensors' own dtype."""
    up = None
    if activation is not None:
        _check_activation(activation)
        weight, up = split_pair("weight", weight)
    weight = check_types(x, weight, None, out_dtype, None, ("x", "weight"))
    if bias is not None:
        check_type("bias", bias)
    if weight_grad is not None:
        _check_weight_grad(weight_grad, weight, up)
    if is_any_autocast_enabled():
        x, weight, up, bias = autocast(x), autocast(weight), autocast(up), autocast(bias)
    if float8 and x.dim() > 2:  # blocks are of a matrix
        pair = weight if up is None else (weight, up)
        result = linear_in(float8, rows(x), pair, bias, activation, out_dtype, weight_grad)
        return torch.unflatten(result, 0, x.shape[:-1])
    if x.dim() == 1 or weight.dim() == 1:
        return _of_vectors(float8, x, weight, up, bias, activation, out_dtype, weight_grad)
    if activation is None:
        return plain_linear(x, weight, bias, weight_grad, out_dtype, float8)
    keeps = needs_grad(x, weight, up, bias)
    return activated_linear(x, weight, up, bias, weight_grad, out_dtype, activation, keeps, float8)[
        0
    ]


def _with_epilogue(
    x: Tensor,
    weight: Tensor | tuple[Tensor, Tensor],
    bias: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    weight_grad: Tensor | None,
    epilogue: Epilogue | Chain,
) -> Any:
    if weight_grad is not None:
        raise ValueError("weight_grad cannot be filled through an epilogue. Drop one of the two.")
    weight, up = split_pair("weight", weight)
    weight = check_types(x, weight, None, out_dtype, None, ("x", "weight"))
    check_layer_shapes(x, weight)
    pieces = pieces_of(epilogue)
    if activation is not None:
        _check_activation(activation)
        pieces = ACTIVATIONS[activation].piece(), *pieces
    if bias is not None:
        check_type("bias", bias)
        pieces = Bias(bias), *pieces
    b = weight.T if up is None else (weight.T, up.mT)
    return matmul(x, b, out_dtype=out_dtype, epilogue=Chain(pieces))


def _is_packed(weight: object) -> bool:
    parts = weight if isinstance(weight, tuple | list) else [weight]
    return any(isinstance(part, PackedWeight) for part in parts)


def _on_packed(
    x: Tensor,
    weight: PackedWeight | tuple[PackedWeight, PackedWeight],
    bias: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    weight_grad: Tensor | None,
    epilogue: Epilogue | Chain | None,
) -> Any:
    if weight_grad is not None:
        raise ValueError("weight is packed, so it has no gradient. Drop weight_grad.")
    pieces = () if epilogue is None else pieces_of(epilogue)
    if activation is not None:
        _check_activation(activation)
        pieces = ACTIVATIONS[activation].piece(), *pieces
    if isinstance(weight, PackedWeight):
        return packed_linear(x, [weight._packed], bias, pieces, out_dtype)
    is_gated = any(isinstance(piece, Gated) for piece in pieces)
    if len(weight) != 2 or not is_gated or not all(isinstance(x, PackedWeight) for x in weight):
        raise TypeError(
            f"weight is a {type(weight).__name__}. Pass one PackedWeight; or, for a gated "
            "activation, a pair of them."
        )
    return packed_linear(x, [part._packed for part in weight], bias, pieces, out_dtype)


def _check_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}. Use one of {', '.join(ACTIVATIONS)}.")


def _of_vectors(
    float8: str,
    x: Tensor,
    weight: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    weight_grad: Tensor | None,
) -> Tensor:
    lift = torch.atleast_2d
    result = linear_in(
        float8,
        lift(x),
        lift(weight) if up is None else (lift(weight), lift(up)),
        bias if bias is None or weight.dim() > 1 else bias.unsqueeze(-1),
        activation=activation,
        out_dtype=out_dtype,
        weight_grad=weight_grad if weight_grad is None else lift(weight_grad),
    )
    result = result.squeeze(0) if x.dim() == 1 else result
    return result.squeeze(-1) if weight.dim() == 1 else result


def _check_weight_grad(buffer: Tensor, weight: Tensor, up: Tensor | None) -> None:
    check_type("weight_grad", buffer)
    shape = tuple(weight.shape) if up is None else (2 * weight.shape[0], *weight.shape[1:])
    fits = (tuple(buffer.shape), buffer.dtype, buffer.device) == (
        shape,
        torch.float32,
        weight.device,
    )
    if not fits or buffer.requires_grad:
        raise RuntimeError(
            f"weight_grad is {tuple(buffer.shape)}, {buffer.dtype}, on {buffer.device}. Pass a "
            f"float32 tensor of shape {shape} on {weight.device}, that does not require grad."
        )
