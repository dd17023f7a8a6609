"""Every private name of PyTorch's that the package uses. No other module may spell one.

Functions are bound as they are, never wrapped: a wrapper would cost host time in every call, and
Dynamo knows them by identity. An attribute that must be read afresh is given as its name, for
`getattr`.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad

KNOWN_VERSIONS = "2.11, 2.13 and 2.16"


def _checked(owner: object, name: str) -> str:
    """`name`, if `owner` has such an attribute. Otherwise an AttributeError."""
    getattr(owner, name)
    return name


try:
    from torch._library import custom_ops
    from torch._subclasses import fake_tensor, functional_tensor
    from torch.nn import _reduction

    _C: Any = torch._C

    # What is active round a call.
    is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
    is_deterministic: Callable[[], bool] = _C._get_deterministic_algorithms
    is_jit_tracing: Callable[[], bool] = _C._is_tracing
    has_func_transforms: Callable[[], bool] = _C._are_functorch_transforms_active
    count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
    count_function_modes: Callable[[], int] = _C._len_torch_function_stack
    function_modes = torch.overrides._get_current_function_mode_stack
    DUAL_LEVEL = _checked(forward_ad, "_current_level")  # negative outside forward-mode AD

    # Tensors.
    FakeTensor = fake_tensor.FakeTensor
    FunctionalTensor = functional_tensor.FunctionalTensor
    is_view = torch.Tensor._is_view
    is_zero_tensor = torch.Tensor._is_zerotensor  # all zeros, with no memory
    is_batched: Callable[[torch.Tensor], bool] = _C._functorch.is_legacy_batchedtensor
    version_of = operator.attrgetter(_checked(torch.Tensor, "_version"))
    keeping_version = torch.autograd.grad_mode._unsafe_preserve_version_counter
    # The subclasses that pass our operators on, each with the attribute for the tensor it holds.
    WRAPPERS: dict[str, str] = {}
    if torch.distributed.is_available():
        from torch.distributed._functional_collectives import AsyncCollectiveTensor
        from torch.distributed.tensor import DTensor

        WRAPPERS["DTensor"] = _checked(DTensor, "_local_tensor")
        WRAPPERS["AsyncCollectiveTensor"] = _checked(AsyncCollectiveTensor, "elem")

    # Autograd.
    any_requires_grad: Callable[..., bool] = _C._any_requires_grad
    will_execute_node: Callable[[Any], bool] = _C._will_engine_execute_node
    backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
    backward_pass_id: Callable[[], int] = _C._current_graph_task_id
    release_saved_tensors = _C._FunctionBase.maybe_clear_saved_tensors  # unless the graph is kept
    # The innermost pair, or None. Its argument is `ignore_is_tracing`.
    saved_tensor_hooks: Callable[[bool], Any] = _C._autograd._top_saved_tensors_default_hooks
    _checked(_C._FunctionBase, "apply")

    # The dispatcher.
    CustomOpDef = custom_ops.CustomOpDef
    DispatchKey = _C.DispatchKey
    KEYS_AFTER_AUTOGRAD = _C._after_autograd_keyset
    SetKeyExcluded = _C._SetExcludeDispatchKeyGuard
    DisableTorchDispatch = _C._DisableTorchDispatch
    DisableTorchFunction = _C.DisableTorchFunction
    DispatchKeySet = _C.DispatchKeySet
    destroy_library = torch.library.Library._destroy  # gives back the kernels that it replaced
    _frames = _C._dynamo.eval_frame
    _SKIP_ALL = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)
    _checked(_frames, "set_code_exec_strategy")
    SCALED_MM = _checked(torch.ops.aten, "_scaled_mm")
    GROUPED_MM = _checked(torch.ops.aten, "_grouped_mm")

    # Modules.
    has_global_module_hooks = nn.modules.module._has_any_global_hook
    SUBMODULES = _checked(nn.Module(), "_modules")
    _checked(nn.Module(), "_parameters")
    _checked(nn.Module(), "_forward_pre_hooks")
    _checked(nn.Module(), "_forward_hooks")
    _checked(nn.Module(), "_backward_pre_hooks")
    _checked(nn.Module(), "_backward_hooks")
    _checked(nn.Module, "_apply")
    _checked(nn.Module, "_save_to_state_dict")
    _checked(nn.Module, "_load_from_state_dict")
    CONV_FORWARD = _checked(nn.Conv2d, "_conv_forward")  # all that a convolution's `forward` calls

    # Functions.
    autocast_widens_rms_norm = tuple(  # on these types of device, to fp32
        device
        for device in ("cpu", "cuda")
        if _C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", f"Autocast{device.upper()}")
    )
    builtin_linear = _C._nn.linear  # `functional.linear`, until something replaces that
    copy_each = torch._foreach_copy_
    legacy_reduction = _reduction.legacy_get_string
    torch_scaled_mm = torch._scaled_mm

    # CUDA. In a build without it, the first two raise when called, and the third does not exist.
    exchange_device: Callable[[int], int] = torch.cuda._exchange_device
    restore_device: Callable[[int], int] = torch.cuda._maybe_exchange_device  # makes no context
    current_raw_stream: Any = _C._cuda_getCurrentRawStream if torch.version.cuda else None
    # `torch.empty_strided` on the current GPU, at a third of its host time. Inductor calls it.
    empty_strided_cuda: Callable[..., torch.Tensor] = _C._dynamo.guards._empty_strided_cuda
except (AttributeError, ImportError) as error:
    raise ImportError(
        f"hopper-gemm needs a private name that PyTorch {torch.__version__} lacks: {error}. "
        f"PyTorch {KNOWN_VERSIONS} are known to work: install one of those."
    ) from error


def bare_apply(function: Any) -> Any:
    """An autograd `Function`'s `apply`, without the 4 us that it spends on `torch.func`."""
    return super(torch.autograd.Function, function).apply


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """`torch.compiler.disable` in place, without the microsecond that its wrapper costs a call."""
    _frames.set_code_exec_strategy(function.__code__, _SKIP_ALL)


@functools.cache
def shorten_inductors_log() -> None:
    """Has Inductor describe an operator that it cannot lower by its name alone.

    PyTorch 2.11 spells out each argument's whole ancestry, even with the log off. In a model that
    is a chain of our operators, the time for that grows exponentially with the depth.
    """
    if torch.__version__ < "2.13":
        from torch._inductor.exc import OperatorIssue

        OperatorIssue.operator_str = staticmethod(lambda target, *_: f"  target: {target}")  # type: ignore[assignment]


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has a forward or backward hook of its own."""
    if module._forward_pre_hooks or module._forward_hooks:
        return True
    if module._backward_pre_hooks or module._backward_hooks:  # noqa: SIM103 (Dynamo traces this)
        return True
    return False


def forward_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_hooks.values())


def only_forward_hooks(module: nn.Module) -> list[Any]:
    """The module's forward hooks, or nothing if it has a hook of any other kind."""
    if module._forward_pre_hooks or module._backward_pre_hooks or module._backward_hooks:
        return []
    return list(module._forward_hooks.values())


def weight_and_bias(layer: Any) -> tuple[Any, Any]:
    """`layer.weight` and `layer.bias`, without the half microsecond of each `__getattr__`."""
    parameters = layer._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return layer.weight, layer.bias


class Moving(nn.Module):
    """A module that takes part in `to`, `cuda`, `half` and the like, for which there is no hook."""

    def _before_move(self, move: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Given what is to be done to each tensor, returns what to do instead."""
        return move

    def _after_move(self) -> None:
        """Its parts have moved too, by now."""

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        super()._apply(self._before_move(fn), recurse)
        self._after_move()
        return self


class Convolving(nn.Module):
    """A base for a subclass of `Conv2d` or `Conv3d`, with two steps of their `forward`."""

    def convolve_in_pytorch(
        self: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        result: torch.Tensor = self._conv_forward(input, weight, bias)
        return result

    def padded_by_mode(self: Any, input: torch.Tensor) -> torch.Tensor:
        """For a `padding_mode` other than "zeros"."""
        return nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)


class Serializing(nn.Module):
    """A module whose state dict has more than its parameters and buffers. `path` starts a key."""

    def _save_extras(self, state: dict[str, Any], path: str) -> None:
        raise NotImplementedError

    def _load_extras(self, state: dict[str, Any], path: str, assigns: bool) -> list[str]:
        """Takes its keys out of `state`, and returns those that are missing."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._save_extras(destination, prefix)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *others: Any) -> None:
        _, missing, *_ = others
        missing += self._load_extras(state, prefix, metadata.get("assign_to_params_buffers", False))
        super()._load_from_state_dict(state, prefix, metadata, *others)
