"""Questions about a product that need no GPU and run nothing."""

import math
from dataclasses import dataclass, field

import torch

from hopper_gemm.ops import planning
from hopper_gemm.ops.checks import check_product
from hopper_gemm.plan import explanation
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.plan import Plan, UnsupportedError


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
    b: torch.Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    config: Config | None = None,
    picture: bool = False,
) -> Explanation:
    """The plan for `matmul(a, b)`: on the tensors' card, or for CPU and meta tensors on an H100.

    With `picture`, it also draws which SM takes which tile.
    """
    plan = _plan(a, b, out_dtype, config)
    if plan is None:
        return Explanation(None, None, 0, "The product is empty, or all zeros: no GEMM runs.")
    text = explanation.describe(plan) + (f"\n\n{explanation.picture(plan)}" if picture else "")
    return Explanation(plan.config, plan.spec.name, plan.workspace_bytes, text)


def supports(
    a: torch.Tensor, b: torch.Tensor, *, config: Config, out_dtype: torch.dtype | None = None
) -> Support:
    """Whether `config` can run `matmul(a, b)`. Arguments that no config could take raise."""
    try:
        _plan(a, b, out_dtype, config)
    except UnsupportedError as error:
        return Support(str(error))
    return Support(None)


def _plan(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None, config: Config | None
) -> Plan | None:
    shape, dtype = check_product(a, b, out_dtype, config)
    if math.prod(shape) * a.shape[-1] == 0:
        return None
    return planning.plan_for(planning.problem_of(a, b, dtype), config, planning.card_of(a))
