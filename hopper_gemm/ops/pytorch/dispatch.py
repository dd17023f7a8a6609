"""Operators, and the way round PyTorch's dispatcher, which costs more host time than a launch."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._library.custom_ops import CustomOpDef
from torch.autograd import forward_ad

from hopper_gemm.ops.pytorch.autocast import cached_cast

Result = TypeVar("Result")

_library = torch.library.Library("hopper_gemm", "IMPL")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_is_compiling, _is_tracing = torch.compiler.is_compiling, torch._C._is_tracing
_is_grad_enabled = torch.is_grad_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_batched = torch._C._functorch.is_legacy_batchedtensor
_has_transforms = torch._C._are_functorch_transforms_active


# The ways to an operator's code, cheapest first.
DIRECT = "direct"  # a plain call
RECORDED = "recorded"  # through an autograd `Function`
DISPATCHED = "dispatched"  # through PyTorch's dispatcher


def way_for(*tensors: torch.Tensor | None) -> str:
    """The cheapest way that is right for these tensors, here and now."""
    if _is_compiling() or _dispatch_modes() or _has_transforms() or _is_tracing():
        return DISPATCHED
    requires_grad = False
    for x in tensors:
        if x is None:
            continue
        if type(x) not in _PLAIN_TYPES or x.is_neg():
            return DISPATCHED
        try:
            if not x.data_ptr() and x._is_zerotensor():
                return DISPATCHED
        except RuntimeError:  # it has no memory of its own. Unless it is batched, a check says so.
            if _is_batched(x):
                return DISPATCHED
        requires_grad = requires_grad or x.requires_grad
    if (requires_grad and _is_grad_enabled()) or forward_ad._current_level >= 0:
        return RECORDED
    return DIRECT


def is_plain(*tensors: torch.Tensor | None) -> bool:
    """Whether nothing traces or intercepts operators, and the tensors' memory is as it seems."""
    return way_for(*tensors) != DISPATCHED


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    # Under forward-mode AD, a `Function` raises rather than lose a tangent.
    return forward_ad._current_level >= 0


def wanted(ctx: Any, has_side_effects: bool = False) -> list[bool]:
    """`ctx.needs_input_grad`, less the gradients that this backward pass does not ask for."""
    # To ask breaks compiled autograd's graph, and the compiler drops unused results itself.
    if torch.compiler.is_dynamo_compiling() and not has_side_effects:
        return list(ctx.needs_input_grad)
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return [needed and _will_run(next(nodes)) for needed in ctx.needs_input_grad]


def _will_run(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it is a leaf whose gradient `torch.autograd.grad` will return
        return True


def custom_op(name: str) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """PyTorch's, with a short way through for compiled code, which calls it without autograd.

    The usual way enters Python twice and checks for aliases, in several times a launch's time.
    """

    def register(forward: Callable[..., Any]) -> CustomOpDef:
        registered = torch.library.custom_op(f"hopper_gemm::{name}", forward, mutates_args=())
        for backend in ("CPU", "CUDA"):
            usual = torch.library.get_kernel(f"hopper_gemm::{name}", f"Autograd{backend}")
            kernel = _shortcut(forward, getattr(torch._C.DispatchKey, backend), usual)
            _library.impl(name, kernel, f"Autograd{backend}", with_keyset=True)
        return registered

    return register


def _shortcut(forward: Callable[..., Any], backend: Any, usual: Any) -> Callable[..., Any]:
    def kernel(keys: Any, *arguments: Any) -> Any:
        is_last = (keys & torch._C._after_autograd_keyset).highestPriorityTypeId() == backend
        records = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        if is_last and not records and forward_ad._current_level < 0:
            return forward(*arguments)
        return usual.call_boxed(keys, *arguments)

    untraced: Callable[..., Any] = torch.compiler.disable(kernel)
    return untraced


def operator(
    name: str,
    forward: Callable[..., Result],
    fake: Callable[..., Any],
    save: Callable[..., None],
    backward: Callable[..., Any],
    tensors: int,
) -> Callable[..., Result]:
    """Registers `hopper_gemm::name`, and returns a function that takes the cheapest way to it.

    The first `tensors` arguments are tensors or None, and no others are.
    """
    registered = custom_op(name)(forward)
    registered.register_fake(fake)
    registered.register_autograd(backward, setup_context=save)

    def forward_and_save(ctx: Any, *arguments: Any) -> Any:
        output = forward(*arguments)
        save(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward_and_save), "backward": staticmethod(backward)}
    function: Any = type(f"hopper_gemm_{name}", (torch.autograd.Function,), methods)
    # `Function.apply` spends 4 us on functorch, which `way_for` has ruled out.
    apply = super(torch.autograd.Function, function).apply

    def call(*arguments: Any) -> Any:
        way = way_for(*arguments[:tensors])
        if way == DIRECT:
            return forward(*arguments)
        return apply(*arguments) if way == RECORDED else registered(*arguments)

    return call


def autocast(tensor: Any) -> Any:
    """What autocast would make of an argument of `torch.matmul`."""
    if not isinstance(tensor, torch.Tensor) or tensor.device.type not in ("cpu", "cuda"):
        return tensor
    eligible = tensor.is_floating_point() and tensor.element_size() in (2, 4)
    if eligible and torch.is_autocast_enabled(tensor.device.type):
        return cached_cast(tensor, torch.get_autocast_dtype(tensor.device.type))
    return tensor


def refuse_second_derivatives(what: str) -> None:
    """Called at the start of a backward pass that cannot itself be differentiated."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"{what} has no second derivative, so create_graph=True cannot pass through it. Use "
            "matmul, addmm or a plain linear, and apply the rest in PyTorch."
        )
