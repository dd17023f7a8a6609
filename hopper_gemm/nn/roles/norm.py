"""RMSNorm modules: PyTorch's, and any class that is seen to compute the same."""

import functools
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn import functional

from hopper_gemm.nn.lazy.branches import Branch, Normed, ResidualStream
from hopper_gemm.nn.lazy.stand_in import methods_of
from hopper_gemm.nn.lazy.value import Lazy
from hopper_gemm.nn.obstacles import (
    PATCHED,
    call_obstacle,
    is_ordinary,
    is_patched,
    norm_obstacle,
)
from hopper_gemm.nn.probing import code, numerics
from hopper_gemm.nn.roles.converted import Converted, UnrecognisedError
from hopper_gemm.ops.block.parts import Norm
from hopper_gemm.ops.rows.rms_norm import normalize
from hopper_gemm.torch_private import SUBMODULES, is_any_autocast_enabled

_EPS_NAMES = ("variance_epsilon", "eps", "epsilon")
_DEFAULT_EPS = torch.finfo(torch.float32).eps  # `nn.RMSNorm`'s, for 16-bit inputs too


class Wiring(NamedTuple):
    eps: str  # the attribute's name
    offset: float = 0.0  # added to the weight
    promotes: bool = False  # an fp32 weight makes the result fp32, as in Llama


class Normalizer(nn.Module):
    """What a block asks of our norms."""

    _wiring: Any

    def _obstacle(self, x: Tensor | None = None) -> str:
        return self._own_obstacle() or norm_obstacle(x, self.weight)

    def _own_obstacle(self) -> str:
        return "its weight has a parametrization" if getattr(self, SUBMODULES) else ""

    def _as_norm(self, weight: Any) -> Norm:
        eps = getattr(self, self._wiring.eps)
        return Norm(weight, _DEFAULT_EPS if eps is None else eps, self._wiring.offset)

    def _result_dtype(self, dtype: torch.dtype) -> torch.dtype:
        weight: Any = self.weight
        return torch.float32 if self._wiring.promotes and weight.dtype != dtype else dtype

    def _fused(self, x: Tensor) -> Tensor:
        return normalize(x, *self._as_norm(self.weight), self._result_dtype(x.dtype))

    def _for_gemm(self, x: Tensor, width: int) -> Norm | None:
        """The norm, if a GEMM on `x` can apply it, to rows of this width."""
        wiring = self._wiring
        if wiring is None or call_obstacle(self, x) or self._own_obstacle():
            return None
        weight: Any = self.weight
        if not is_ordinary(weight) or weight.shape != (width,):
            return None
        if wiring.promotes and weight.dtype is not x.dtype and not is_any_autocast_enabled():
            return None
        return self._as_norm(weight)

    def _defer(
        self, stream: ResidualStream, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Lazy | None:
        """This call's lazy result, or None if the module must be called."""
        if len(args) != 1 or kwargs:
            return None
        [x] = args
        if isinstance(x, Branch):
            return x.normed(self)
        norm = self._for_gemm(x, x.shape[-1]) if is_ordinary(x) and x.dim() else None
        return None if norm is None else Normed(x, self, norm)


class RMSNorm(Normalizer, nn.RMSNorm):
    """`torch.nn.RMSNorm` on our kernel."""

    __jit_ignored_attributes__ = ("_wiring",)
    _wiring = Wiring("eps")

    def forward(self, x: Tensor) -> Tensor:
        # TorchScript skips a branch only under this very condition.
        if not is_scripting():
            # Whether CUDA's autocast widens the result depends on PyTorch's version.
            if self._obstacle(x) or (
                x.is_cuda and x.dtype != torch.float32 and torch.is_autocast_enabled("cuda")
            ):
                return super().forward(x)
            return self._fused(x)
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)

    _our_forward = forward

    def _own_obstacle(self) -> str:
        if is_patched(nn.RMSNorm):
            return PATCHED
        if len(self.normalized_shape) != 1:
            return "it normalises over several axes"
        return super()._own_obstacle() or ("" if self.elementwise_affine else "it has no weight")


class ConvertedNorm(Converted, Normalizer):
    """The role of an RMSNorm."""

    @staticmethod
    def _recognise(module: nn.Module) -> Wiring | None:
        names = [name for name in _EPS_NAMES if isinstance(vars(module).get(name), float)]
        weights = {name: weight.dim() for name, weight in module.named_parameters()}
        is_named = "rmsnorm" in type(module).__name__.lower()
        if not names or weights != {"weight": 1}:
            if is_named and not isinstance(module, nn.RMSNorm):
                raise UnrecognisedError("it holds other things than a weight and an epsilon")
            return None
        kind: Any = type(module)
        wiring = _formula(kind, kind.forward, methods_of(module), names[0])
        if wiring is None and is_named:
            raise UnrecognisedError("it computes no RMSNorm that we know")
        return wiring

    def _converted_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) != 1 or kwargs or self._obstacle(args[0]):
            return self._own_forward(args, kwargs)
        return self._fused(args[0])


@functools.cache
def _formula(kind: type, forward: Any, methods: tuple[str, ...], eps_name: str) -> Wiring | None:
    """Which RMSNorm `forward` computes, if it reads only a weight and an epsilon."""
    if not code.is_straight(forward) or len(code.parameter_names(forward)) != 1:
        return None
    eps = 1e-3

    def stock(x: Tensor, weight: Tensor) -> Any:
        module = SimpleNamespace(weight=weight, **{eps_name: eps})
        for name in methods:
            if code.is_straight(getattr(kind, name)):
                setattr(module, name, MethodType(getattr(kind, name), module))
        return forward(module, x)

    def known(x: Tensor, weight: Tensor, offset: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (offset + weight)

    # The smallest rows show where the epsilon goes. The largest, and the large weight, any clamp.
    x, weight = numerics.samples((2, 5, 48), (48,))
    x = x * torch.logspace(-4, 8, 5, dtype=torch.float32)[:, None]
    try:
        narrow, mixed = stock(x.bfloat16(), weight.bfloat16()), stock(x.bfloat16(), weight)
        if (narrow.dtype, stock(x, weight.bfloat16()).dtype) != (torch.bfloat16, torch.float32):
            return None
        for offset in (0.0, 1.0):
            formula = functools.partial(known, offset=offset)
            if all(numerics.agree(stock, formula, (x, each)) for each in (weight, 1e6 * weight)):
                return Wiring(eps_name, offset, mixed.dtype == torch.float32)
    except Exception:  # it reads something else, or needs a GPU
        return None
    return None
