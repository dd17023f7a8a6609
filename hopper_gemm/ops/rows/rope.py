"""`rope`."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from hopper_gemm.epilogues.rope import Rope, RopeGrad
from hopper_gemm.gemm.checks import check_broadcast, check_values
from hopper_gemm.ops.pytorch.dispatch import gradients_of, needs_pytorchs_backward, operator, wanted
from hopper_gemm.ops.rows.map_rows import map_rows


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotary position embeddings, `x * cos + rotate_half(x) * sin`, in one pass, rounded once.

    Args:
        x: (..., head size), in bf16, fp16 or fp32, with any strides. The result has its dtype.
        cos, sin: they broadcast to `x`, but may be narrower: the rest of each head then stays.
        interleaved: the two elements of a pair are neighbours, and not half of `cos` apart.
    """
    check_values("x", x)
    for name, table in (("cos", cos), ("sin", sin)):
        check_values(name, table, x.device)
    turning = cos.shape[-1] if cos.dim() else 0
    if not x.dim() or turning % 2 or not 0 < turning <= x.shape[-1] or sin.shape != cos.shape:
        raise RuntimeError(
            f"x is {tuple(x.shape)}, cos is {tuple(cos.shape)} and sin is {tuple(sin.shape)}. Give "
            "cos and sin one shape, whose last size is even and at most that of x."
        )
    check_broadcast("cos", cos, (*x.shape[:-1], turning))
    return _operator(x, *whole_heads(cos, sin, x.shape[-1]), 1 if interleaved else turning // 2)


def whole_heads(cos: Tensor, sin: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The tables, with an angle of zero for the part of a head that does not turn."""
    if cos.shape[-1] == size:
        return cos, sin
    rest = 0, size - cos.shape[-1]
    return functional.pad(cos, rest, value=1), functional.pad(sin, rest)


def plain_rope(x: Tensor, cos: Tensor, sin: Tensor, distance: int) -> Tensor:
    """The rotation in PyTorch, with tables of a head's width."""
    rotated: Tensor = Rope(cos.float(), sin.float(), distance=distance).reference(x.float())
    return rotated.to(x.dtype)


def _forward(x: Tensor, cos: Tensor, sin: Tensor, distance: int) -> Tensor:
    return map_rows(x, [Rope(cos, sin, distance=distance)], x.dtype)[0]


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, cos, sin, ctx.distance = inputs
    ctx.save_for_backward(x if cos.requires_grad or sin.requires_grad else None, cos, sin)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, cos, sin), distance, needed = ctx.saved_tensors, ctx.distance, wanted(ctx)[:3]
    if x is not None:
        tensors = [x, cos, sin]
        return *gradients_of(
            lambda x, cos, sin: [plain_rope(x, cos, sin, distance)], tensors, needed, [grad]
        ), None
    piece = RopeGrad(cos, sin, distance=distance)
    if needs_pytorchs_backward(grad):
        return piece.reference(grad.float()), None, None, None
    return map_rows(grad, [piece], grad.dtype)[0], None, None, None


_operator = operator("rope", _forward, _fake, _save, _backward, tensors=3)
