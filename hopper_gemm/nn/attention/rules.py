"""When an attention module keeps its own function. Each rule gives the reason, or ""."""

import sys
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hopper_gemm.nn.attention.view import Layer
from hopper_gemm.nn.obstacles import is_served
from hopper_gemm.nn.packed.holder import Holder
from hopper_gemm.ops.pytorch.autocast import dtype_under_autocast
from hopper_gemm.plan.attention.spec import MAX_HEAD_SIZE
from hopper_gemm.torch_private import forward_hooks

HALVES = (torch.bfloat16, torch.float16)
REPLACED = "its eager attention has been replaced"


def speed_obstacle(layer: Layer) -> str:
    """Why ours would be the slower for this layer. `convert` asks once."""
    return "it needs a dense mask in every call" if layer.needs_dense_mask else ""


def size_obstacle(key_size: int, value_size: int) -> str:
    for size in (key_size, value_size):
        if size % 8 or not 0 < size <= MAX_HEAD_SIZE:
            return f"its head size is not a multiple of 8, up to {MAX_HEAD_SIZE}"
    return ""


def activations_of(module: nn.Module) -> Tensor | None:
    """A tensor with the dtype and the device of the module's queries, going by its weights."""
    for part in module.modules():
        if isinstance(part, Holder):
            return next(part.buffers()).new_empty(0, dtype=part._dtype)
        for weight in part.parameters(recurse=False):
            if weight.is_floating_point() and weight.dim() > 1:
                return weight
    return None


def operand_obstacle(x: Tensor) -> str:
    if not is_served(x):
        return "it is not on a Hopper GPU"
    if dtype_under_autocast(x) not in HALVES:
        return "it is in neither bf16 nor fp16, and autocast is off"
    return ""


def eager_obstacle(module: nn.Module, layer: Layer) -> str:
    """An eager function is plain code that users patch, and it returns the attention weights."""
    if _is_replaced(layer.eager):
        return REPLACED
    for hook in forward_hooks(module):
        if _is_users(hook):
            return "it has a hook, which may read the attention weights"
    return ""


def current(eager: Any) -> Any:
    """The function that now has this one's name."""
    return getattr(sys.modules.get(eager.__module__), eager.__name__, eager)


@torch.compiler.assume_constant_result
def _is_replaced(eager: Any) -> bool:
    return current(eager) is not eager


def _is_users(hook: Any) -> bool:
    """`transformers` records results by hooks, and says by a keyword when it wants the weights."""
    return not (getattr(hook, "__module__", None) or "").startswith(("transformers.", "torch."))


@torch.compiler.assume_constant_result
def sdpa_obstacle() -> str:
    """What the user has asked of PyTorch's attention, as context parallelism does."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if ALL_ATTENTION_FUNCTIONS["sdpa"] is not sdpa_attention_forward:
        return "the function sdpa of transformers has been replaced"
    if not isinstance(functional.scaled_dot_product_attention, BuiltinFunctionType):
        return "PyTorch's scaled_dot_product_attention has been replaced"
    cuda = torch.backends.cuda
    backends = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.math_sdp_enabled
    return "" if all(is_on() for is_on in backends) else "PyTorch's backends have been chosen"
