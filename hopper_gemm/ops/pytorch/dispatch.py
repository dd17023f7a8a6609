"""Operators, and the way round PyTorch's dispatcher, which costs more host time than a launch."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from hopper_gemm.ops.pytorch.checkpointing import Describe, saving_first
from hopper_gemm.ops.pytorch.pipelining import NODE_DROPPER, kept_alive
from hopper_gemm.runtime import rehearsal
from hopper_gemm.torch_private import (
    DUAL_LEVEL,
    KEYS_AFTER_AUTOGRAD,
    CustomOpDef,
    DispatchKey,
    any_requires_grad,
    bare_apply,
    count_dispatch_modes,
    has_func_transforms,
    is_batched,
    is_jit_tracing,
    is_zero_tensor,
    saved_tensor_hooks,
    shorten_inductors_log,
    will_execute_node,
)

Result = TypeVar("Result")

_library = torch.library.Library("hopper_gemm", "IMPL")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


# The ways to an operator's code, cheapest first.
DIRECT = "direct"  # a plain call
RECORDED = "recorded"  # through an autograd `Function`
DISPATCHED = "dispatched"  # through PyTorch's dispatcher


def way_for(*tensors: torch.Tensor | None) -> str:
    """The cheapest way that is right for these tensors, here and now."""
    if is_compiling() or count_dispatch_modes() or has_func_transforms() or is_jit_tracing():
        return DISPATCHED
    requires_grad = False
    for x in tensors:
        if x is None:
            continue
        if type(x) not in _PLAIN_TYPES or x.is_neg():
            return DISPATCHED
        try:
            if not x.data_ptr() and is_zero_tensor(x):
                return DISPATCHED
        except RuntimeError:  # it has no memory of its own. Unless it is batched, a check says so.
            if is_batched(x):
                return DISPATCHED
        requires_grad = requires_grad or x.requires_grad
    if (requires_grad and is_grad_enabled()) or getattr(forward_ad, DUAL_LEVEL) >= 0:
        return RECORDED
    return DIRECT


def is_plain(*tensors: torch.Tensor | None) -> bool:
    """Whether nothing traces or intercepts operators, and the tensors' memory is as it seems."""
    return way_for(*tensors) != DISPATCHED


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    if is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    # Under forward-mode AD, a `Function` raises rather than lose a tangent.
    level: int = getattr(forward_ad, DUAL_LEVEL)
    return level >= 0


def wanted(ctx: Any, has_side_effects: bool = False) -> list[bool]:
    """`ctx.needs_input_grad`, less the gradients that this backward pass does not ask for."""
    # To ask breaks compiled autograd's graph, and the compiler drops unused results itself.
    if torch.compiler.is_dynamo_compiling() and not has_side_effects:
        return list(ctx.needs_input_grad)
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return [needed and _will_run(next(nodes)) for needed in ctx.needs_input_grad]


def _will_run(node: Any) -> bool:
    try:
        return will_execute_node(node)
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
            kernel = _shortcut(forward, getattr(DispatchKey, backend), usual)
            _library.impl(name, kernel, f"Autograd{backend}", with_keyset=True)
        return rehearsable(registered, forward)

    return register


def rehearsable(registered: CustomOpDef, forward: Callable[..., Any]) -> CustomOpDef:
    """Has an operator run `forward` in a rehearsal. Otherwise meta tensors get only its fake."""
    register_fake = registered.register_fake

    def register(fake: Callable[..., Any]) -> Callable[..., Any]:
        def on_meta(*arguments: Any, **keywords: Any) -> Any:
            if rehearsal.is_active():
                return forward(*arguments, **keywords)
            shorten_inductors_log()  # a compiler may be tracing us
            return fake(*arguments, **keywords)

        register_fake(on_meta)
        return fake

    vars(registered)["register_fake"] = register
    return registered


def _shortcut(forward: Callable[..., Any], backend: Any, usual: Any) -> Callable[..., Any]:
    def kernel(keys: Any, *arguments: Any) -> Any:
        is_last = (keys & KEYS_AFTER_AUTOGRAD).highestPriorityTypeId() == backend
        records = is_grad_enabled() and any_requires_grad(*arguments)
        if getattr(forward_ad, DUAL_LEVEL) >= 0:
            _refuse_tangents(arguments)
        elif is_last and not records:
            return forward(*arguments)
        return usual.call_boxed(keys, *arguments)

    untraced: Callable[..., Any] = torch.compiler.disable(kernel)
    return untraced


def _refuse_tangents(arguments: Sequence[Any]) -> None:
    """PyTorch's way through an operator would drop them, and so give a derivative of zero."""
    for x in arguments:
        if isinstance(x, list | tuple):
            _refuse_tangents(x)
        elif isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(
                "hopper_gemm's functions have no forward-mode derivative. Use backward mode, or "
                "PyTorch's function; the modules of hopper_gemm.nn do that themselves."
            )


def operator(
    name: str,
    forward: Callable[..., Result],
    fake: Callable[..., Any],
    save: Callable[..., None],
    backward: Callable[..., Any],
    tensors: int,
    describe: Describe | None = None,
) -> Callable[..., Result]:
    """Registers `hopper_gemm::name`, and returns a function that takes the cheapest way to it.

    The first `tensors` arguments are tensors or None, and no others are. With `describe`, which
    gives its one result's shape and dtype, it saves before it computes: see `checkpointing.py`.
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
    apply = bare_apply(function)  # `way_for` has ruled out `torch.func`
    save_first = describe and saving_first(describe, save, backward)

    def call(*arguments: Any) -> Any:
        way = way_for(*arguments[:tensors])
        if way == DIRECT:
            return forward(*arguments)
        # The usual case: no hook on saved tensors, and no pipeline schedule that drops our nodes.
        if way == RECORDED and not saved_tensor_hooks(True) and NODE_DROPPER not in sys.modules:
            return apply(*arguments)
        # A compiler drops an unused GEMM itself.
        may_stop = save_first and not is_compiling() and saved_tensor_hooks(True)
        if save_first and may_stop and needs_grad(*arguments[:tensors]):
            return save_first(arguments, lambda: call(*arguments))
        return kept_alive(apply(*arguments) if way == RECORDED else registered(*arguments))

    return call


def needs_pytorchs_backward(*grads: torch.Tensor | None) -> bool:
    """Whether this backward pass will itself be differentiated, or is batched by `vmap`."""
    if is_grad_enabled() or torch.compiler.is_dynamo_compiling():
        return is_grad_enabled()
    return any(grad is not None and is_batched(grad) for grad in grads)


def gradients_of(
    function: Callable[..., Sequence[torch.Tensor]],
    tensors: Sequence[torch.Tensor],
    needed: Sequence[bool],
    grads: Sequence[torch.Tensor | None],
) -> list[torch.Tensor | None]:
    """A backward pass by autograd, through `function(*tensors)` computed again."""
    creates_graph = is_grad_enabled()
    with torch.enable_grad():
        # Autograd must stop at these, though one tensor may have been computed from another.
        aliases = [x.view_as(x) for x in tensors]
        pairs = zip(function(*aliases), grads, strict=True)
        used = [(x, grad) for x, grad in pairs if grad is not None and x.requires_grad]
    leaves = [x for x, is_needed in zip(aliases, needed, strict=True) if is_needed]
    outputs, of_outputs = zip(*used, strict=True)
    found = iter(
        torch.autograd.grad(
            outputs, leaves, of_outputs, create_graph=creates_graph, allow_unused=True
        )
    )
    return [next(found) if is_needed else None for is_needed in needed]


def refuse_second_derivatives(
    what: str, cure: str = "Use matmul, addmm or a plain linear, and apply the rest in PyTorch."
) -> None:
    """Called at the start of a backward pass that cannot itself be differentiated."""
    if is_grad_enabled():
        raise NotImplementedError(
            f"{what} has no second derivative, so create_graph=True cannot pass through it. {cure}"
        )
