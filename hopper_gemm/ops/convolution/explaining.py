"""A convolution's plan, for `explain`."""

from collections.abc import Sequence
from typing import Any

import torch

from hopper_gemm.gemm import planning
from hopper_gemm.gemm.checks import check_type
from hopper_gemm.gemm.convolution.folding import Folding
from hopper_gemm.gemm.convolution.lowering import Lowering
from hopper_gemm.gemm.settings import Settings
from hopper_gemm.ops.convolution.conv import layer_of
from hopper_gemm.ops.convolution.operators import forward_request
from hopper_gemm.plan.gemm import explanation
from hopper_gemm.plan.gemm.plan import Plan
from hopper_gemm.runtime.call import CallBuilder

_DEFAULTS = 1, 0, 1, 1
_AXES = ("depth", "height", "width")


def plan_of(input: torch.Tensor, weight: Any, numbers: Sequence[Any]) -> tuple[Plan | None, str]:
    """The forward pass's plan, unless its batch is empty, and its table.

    `numbers` has the stride, padding, dilation and groups, or None for each one's default.
    """
    check_type("a", input)
    check_type("b", weight)
    numbers = [own if x is None else x for x, own in zip(numbers, _DEFAULTS, strict=True)]
    rank = 3 if weight.dim() == 5 else 2
    layer = layer_of(rank, input, weight, numbers)
    if input.numel() == 0:
        return None, ""
    x, w = map(CallBuilder().given, (input if input.dim() > rank + 1 else input[None], weight))
    request = forward_request(x, w, None, None, layer.geometry, layer.channels_last)
    lines = [
        f"{tuple(input.shape)} with {tuple(weight.shape)} -> {layer.shape}, "
        + ("channels-last" if layer.channels_last else "contiguous")
    ]
    folding, copied = Folding(request.geometry, *request.shapes()), 0
    if folding.folded:
        copied, request = folding.copied_bytes(request), folding.forward(request)
        names = " and ".join(_AXES[index - rank] for index in folding.folded)
        lines.append(f"the taps along the {names} are folded into the channels")
    lowering = Lowering(planning.card_of(input), Settings.current())
    lowering.forward(request)
    [plan] = lowering.plans
    copied += lowering.staging.copied_bytes + sum(
        copy.bytes for copy in plan.operands.copies if copy
    )
    sections = {"convolution": lines, **explanation.sections_of(plan)}
    sections["copies"] = [f"{copied:,} bytes" if copied else "none"]
    return plan, explanation.table(sections)
