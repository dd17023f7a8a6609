"""Questions about a product that need no GPU and run nothing."""

from dataclasses import dataclass, field
from typing import Any

import torch

from hopper_gemm.epilogues.base import Chain, Epilogue, flatten
from hopper_gemm.gemm import planning
from hopper_gemm.gemm.checks import check_types, split_pair
from hopper_gemm.gemm.request import Operand, Request
from hopper_gemm.gemm.results import check
from hopper_gemm.ops.convolution import explaining as convolution
from hopper_gemm.ops.convolution.conv import Sizes
from hopper_gemm.ops.grouped.grouped_mm import as_rows, check_form
from hopper_gemm.ops.grouped.product import request_of
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.gemm import explanation
from hopper_gemm.plan.gemm.plan import Plan, UnsupportedError


@dataclass(frozen=True)
class Explanation:
    """How a product would run. Printing it gives the whole plan."""

    config: Config | None  # None, like `kernel_name`, for an empty product: no GEMM runs
    kernel_name: str | None
    workspace_bytes: int
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__


@dataclass(frozen=True)
class Support:
    """True where a config can run a product. Otherwise `reason` says why not, and what would."""

    reason: str | None

    def __bool__(self) -> bool:
        return self.reason is None


def explain(
    a: torch.Tensor,
    b: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    *,
    offs: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    epilogue: Epilogue | Chain | None = None,
    config: Config | None = None,
    picture: bool = False,
    stride: Sizes | None = None,
    padding: Sizes | str | None = None,
    dilation: Sizes | None = None,
    groups: int | None = None,
) -> Explanation:
    """The plan for `matmul(a, b)`: on the tensors' card, or for CPU and meta tensors on an H100.

    With `offs`, whose values are not read, it is that of `grouped_mm`. With any of `stride`,
    `padding`, `dilation` and `groups`, it is that of `conv2d(a, b)` or `conv3d(a, b)`. With
    `picture`, it also draws which SM takes which tile.
    """
    if picture and offs is not None:
        raise ValueError("picture needs the groups' sizes, which only the device sees. Drop it.")
    numbers = stride, padding, dilation, groups
    if any(x is not None for x in numbers):
        _refuse_for_convolutions(offs=offs, out_dtype=out_dtype, epilogue=epilogue, config=config)
        plan, text = convolution.plan_of(a, b, numbers)
    else:
        plan = _plan(a, b, offs, out_dtype, epilogue, config)
        text = "" if plan is None else explanation.describe(plan)
    if plan is None:
        return Explanation(None, None, 0, "The product is empty, or all zeros: no GEMM runs.")
    text += f"\n\n{explanation.picture(plan)}" if picture else ""
    return Explanation(plan.config, plan.spec.name, plan.workspace_bytes, text)


def supports(
    a: torch.Tensor,
    b: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    *,
    config: Config,
    offs: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    epilogue: Epilogue | Chain | None = None,
) -> Support:
    """Whether `config` can run that product. Arguments that no config could take raise."""
    try:
        _plan(a, b, offs, out_dtype, epilogue, config)
    except UnsupportedError as error:
        return Support(str(error))
    return Support(None)


def _refuse_for_convolutions(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"a convolution takes no {name}. Drop it.")


def _plan(
    a: torch.Tensor,
    b: Any,
    offs: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    epilogue: Any,
    config: Config | None,
) -> Plan | None:
    up = None
    if epilogue is not None and offs is None:
        b, up = split_pair("b", b)
    check_types(a, b, None, out_dtype, config)
    weight = Operand(b, partner=None if up is None else Operand(up))
    epilogue = Chain(()) if epilogue is None else epilogue
    request = Request.with_epilogue(Operand(a), weight, epilogue, out_dtype=out_dtype)
    if offs is not None:
        check_form(a, b, offs)
        key, inputs, scalars = flatten(epilogue)
        a, b, inputs = as_rows(a, b, key, inputs) if a.dim() == 3 else (a, b, inputs)
        request = request_of(a, b, offs, inputs, (), out_dtype, key, scalars)
    check(request)
    if request.is_empty():
        return None
    card = planning.card_of(a)
    plan = planning.fused_plan(planning.problem_of(request), config, card)
    if plan is None:
        return planning.plan_for(
            planning.problem_of(planning.before_quantizing(request)), config, card
        )
    return plan
