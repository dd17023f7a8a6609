"""What stands for the attention function of a module, while the warm-up rehearses."""

import torch
from torch import Tensor, nn

from hopper_gemm.nn.attention import rules
from hopper_gemm.nn.attention.mask import Mask, Pattern
from hopper_gemm.nn.attention.view import view_of
from hopper_gemm.ops.attention import checks
from hopper_gemm.ops.attention.request import Inputs

_PACKED_SEQUENCES = 4
USUAL_TOKENS = (4096, 8192, 2048)  # in a training step. The warm-up begins with these.


class Rehearsed(nn.Module):
    """It holds only what the kernels depend on, so that a model's like layers count as one."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        view = view_of(module)
        assert view is not None
        layer = view._layer
        self.heads, self.key_heads = layer.heads, layer.key_heads
        self.key_size, self.value_size = layer.key_size, layer.value_size
        self.is_causal = bool(getattr(module, "is_causal", True))
        self.cap = float(getattr(module, "attn_logit_softcapping", None) or 0)
        self.has_sinks = hasattr(module, "sinks")
        self.window = int(getattr(module, "sliding_window", None) or 0)
        self.like = nn.Parameter(torch.empty(0, dtype=dtype, device="meta"))

    def _rehearse(self, tokens: int) -> Tensor:
        """Each form of mask. The rarer ones must not hold up the first kernels."""
        if rules.operand_obstacle(self.like):
            return self.like.detach()
        side = self.window - 1 if self.window else Pattern().left
        whole = Pattern(side, 0 if self.is_causal else side)
        padded = whole._replace(bounds=self.like.new_empty(1, 3, dtype=torch.int32))
        calls = [(whole, tokens), (padded, tokens)]
        if not torch.is_grad_enabled():
            calls += [(whole, 1), (padded, 1)] if self.is_causal else []
        elif tokens not in USUAL_TOKENS:
            ends = self.like.new_empty(_PACKED_SEQUENCES + 1, dtype=torch.int32)
            kept = self.like.new_empty(1, 1, 1, tokens, dtype=torch.bool)
            packed = whole._replace(ends=ends, longest=tokens)
            rarer = Pattern(kept=kept), padded._replace(kept=kept), packed
            calls += [(pattern, tokens) for pattern in rarer]
        return torch.cat([self._attend(pattern, queries, tokens) for pattern, queries in calls], 1)

    def _attend(self, pattern: Pattern, queries: int, keys: int) -> Tensor:
        from hopper_gemm.nn.attention.function import attend_under

        query, key, value = (
            self.like.new_empty(1, *shape).requires_grad_().transpose(1, 2)
            for shape in (
                (queries, self.heads, self.key_size),
                (keys, self.key_heads, self.key_size),
                (keys, self.key_heads, self.value_size),
            )
        )
        sinks = self.like.new_empty(self.heads, dtype=torch.float32) if self.has_sinks else None
        mask = Mask(pattern, (1, 1, queries, keys), torch.bool, query.device)
        options = checks.options_of(self.key_size, None, self.cap, None, False)
        return attend_under(mask, Inputs(*checks.operands(query, key, value), sinks), options)


def stand_ins(model: nn.Module) -> list[nn.Module]:
    """One for each attention module that has our function."""
    found = ((x, rules.activations_of(x)) for x in model.modules() if view_of(x) is not None)
    return [Rehearsed(module, like.dtype) for module, like in found if like is not None]
