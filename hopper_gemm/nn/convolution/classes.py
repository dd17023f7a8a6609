"""Which class `convert` gives a convolution, or why it gives none."""

import functools
import inspect
from typing import Any, SupportsIndex

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from hopper_gemm.nn.convolution.layers import Conv2d, Conv3d, Convolution
from hopper_gemm.nn.convolution.speed import speed_obstacle

_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
_OUR_NAMES = frozenset(dir(Conv2d)) - frozenset(dir(nn.Conv2d))


def conversion_obstacle(module: nn.Module) -> str:
    """Why `convert` leaves this convolution of PyTorch's, or of a subclass, as it is."""
    kind = type(module)
    if not isinstance(module, nn.Conv2d | nn.Conv3d):
        return f"it is a {kind.__name__}, and only Conv2d and Conv3d are converted"
    if isinstance(module, LazyModuleMixin):
        return "it is lazy: run the model once before convert"
    if why := subclass_obstacle(kind):
        return why
    if kind not in (nn.Conv2d, nn.Conv3d) and kind.__module__.startswith("torch."):
        return "FSDP2 or a parametrization changed its class before convert"
    if shared := _OUR_NAMES.intersection(dir(module)):
        return f"it has its own {min(shared)}"
    return speed_obstacle(module) or ""


def subclass_obstacle(kind: type[nn.Module]) -> str:
    """A subclass reaches our `forward` only through `super().forward`, as a causal one does."""
    for base in kind.__mro__:
        if base in (Convolution, nn.Conv2d, nn.Conv3d):
            break
        if "forward" in vars(base) and not _calls_super(vars(base)["forward"]):
            return f"it is a {kind.__name__}, whose forward does not call super().forward"
    return ""


def _calls_super(forward: Any) -> bool:
    """A wrong guess changes no result: the subclass's own code runs either way."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code is not None and {"super", "forward"} <= set(code.co_names)


@functools.cache
def convolution_class(stock: type) -> type[nn.Module]:
    """Our class, or for a subclass a namesake that has ours between it and PyTorch's."""
    ours = Conv2d if issubclass(stock, nn.Conv2d) else Conv3d
    if stock is ours._replaces:
        return ours
    names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {"_replaces": stock, "__reduce_ex__": _reduce}
    return type(stock.__name__, (stock, ours), names | members)


def _reduce(layer: Any, protocol: SupportsIndex) -> Any:
    """Pickle finds a class by its name, which leads to the stock one."""
    if "_replaces" not in vars(type(layer)):
        return object.__reduce_ex__(layer, protocol)
    return new_convolution, (layer._replaces,), layer.__getstate__()


def new_convolution(stock: type) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(convolution_class(stock))
