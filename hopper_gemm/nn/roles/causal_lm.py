"""`fuse_loss`: a causal model's head and loss as one `linear_cross_entropy`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hopper_gemm.nn.layers import base_layer, features, is_layer
from hopper_gemm.nn.lazy.stand_in import Part, StandIn
from hopper_gemm.nn.lazy.value import Lazy, computed
from hopper_gemm.nn.obstacles import head_obstacle, plain_obstacle
from hopper_gemm.nn.probing import code
from hopper_gemm.nn.roles.converted import Converted, UnrecognisedError
from hopper_gemm.ops.classifier.linear_cross_entropy import linear_cross_entropy
from hopper_gemm.torch_private import weight_and_bias

_OTHER_LOSS = "its loss function is not the causal one of transformers"


class Wiring(NamedTuple):
    head: str  # its name
    labels: int  # their place among the arguments
    softcap: float | None  # these two as they were at conversion, for a rehearsal
    temperature: float


class Logits(Lazy):
    """`factor * head(x) / divisor`; or, once capped, `factor * tanh(head(x) / divisor)`."""

    def __init__(
        self, head: Any, x: Tensor, divisor: float = 1, is_capped: bool = False, factor: float = 1
    ) -> None:
        self.head, self.x = head, x
        self.divisor, self.is_capped, self.factor = divisor, is_capped, factor

    def shaping(self) -> tuple[float | None, float]:
        """The `softcap` and `temperature` of `linear_cross_entropy`."""
        return self.divisor if self.is_capped else None, self.divisor / self.factor

    def __mul__(self, other: Any) -> Any:
        if not self._absorbs(other):
            return self.tensor() * computed(other)
        return Logits(self.head, self.x, self.divisor, self.is_capped, self.factor * other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        if not self._absorbs(other):
            return self.tensor() / computed(other)
        if self.is_capped:
            return Logits(self.head, self.x, self.divisor, True, self.factor / other)
        return Logits(self.head, self.x, self.divisor * other, False, self.factor)

    def tanh(self) -> Any:
        if self.known is not None or self.is_capped:
            return self.tensor().tanh()
        return Logits(self.head, self.x, self.divisor / self.factor, True)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        return function(*computed(args), **computed(kwargs or {}))

    def compute(self) -> Any:
        logits = self.head(self.x)
        logits = logits if self.divisor == 1 else logits / self.divisor
        logits = logits.tanh() if self.is_capped else logits
        return logits if self.factor == 1 else logits * self.factor

    def _absorbs(self, number: Any) -> bool:
        return self.known is None and type(number) in (int, float) and number > 0


class CausalLM(Converted):
    """The stock `forward` runs, with lazy logits. If only the loss reads them, there are none."""

    _wiring: Wiring

    @staticmethod
    def _recognise(module: Any) -> Wiring | None:
        if not hasattr(type(module), "loss_function") or not hasattr(module, "config_class"):
            return None
        head, forward = module.get_output_embeddings(), type(module).forward
        names = [name for name, part in module.named_children() if part is head and is_layer(part)]
        if not names or "labels" not in code.parameter_names(forward):
            return None
        if "loss_function" not in code.names_in(forward):
            raise UnrecognisedError("it computes its loss itself")
        if not _is_causal_loss(module.loss_function):
            raise UnrecognisedError(_OTHER_LOSS)
        place = code.parameter_names(forward).index("labels")
        return Wiring(names[0], place, *_shaping(module, names[0]))

    def _converted_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        head, place = self._wiring[:2]
        labels = args[place] if place < len(args) else kwargs.get("labels")
        # Evaluation keeps its logits, which metrics are computed from.
        is_evaluating = not self.training and not torch.is_grad_enabled()
        if labels is None or is_evaluating or self._obstacle():
            return self._own_forward(args, kwargs)
        parts = {head: Part(self, head, self._lazy_logits), "loss_function": self._loss_of}
        return _without_logits(type(self)._stock_forward(StandIn(self, parts), *args, **kwargs))

    def _obstacle(self) -> str:
        if not _is_causal_loss(self.loss_function):
            return _OTHER_LOSS
        return head_obstacle(self, self._wiring.head, None)

    def _lazy_logits(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        head = getattr(self, name)
        if (
            len(args) != 1
            or kwargs
            or plain_obstacle(args[0])
            or head_obstacle(self, name, args[0])
        ):
            return head(*args, **kwargs)
        return Logits(head, args[0])

    def _loss_of(
        self,
        logits: Any,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """The causal loss of `transformers`, with its arguments."""
        is_lazy = isinstance(logits, Logits) and logits.known is None
        if not is_lazy or weight_and_bias(logits.head)[0].shape[0] != vocab_size:
            stock: Any = self.loss_function
            others = num_items_in_batch, ignore_index, shift_labels
            return stock(computed(logits), labels, vocab_size, *others, **kwargs)
        if shift_labels is None:
            shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        x, (weight, bias) = logits.x, weight_and_bias(logits.head)
        softcap, temperature = logits.shaping()
        loss = linear_cross_entropy(
            x,
            weight,
            shift_labels.to(x.device).reshape(x.shape[:-1]),
            linear_bias=bias,
            reduction="mean" if num_items_in_batch is None else "sum",
            ignore_index=ignore_index,
            softcap=softcap,
            temperature=temperature,
        )
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch

    def _rehearse(self, tokens: int) -> Tensor:
        """The head and the loss alone. The blocks have rehearsals of their own."""
        name, _, softcap, temperature = self._wiring
        head = getattr(self, name)
        width, vocab = features(head)
        x = base_layer(head).weight.new_empty(1, tokens, width).requires_grad_()
        logits = self._lazy_logits(name, (x,), {})
        if isinstance(logits, Logits) and (self.training or torch.is_grad_enabled()):
            divisor = softcap or 1.0
            logits = Logits(head, x, divisor, softcap is not None, divisor / temperature)
            logits = self._loss_of(logits, x.new_zeros(1, tokens, dtype=torch.long), vocab)
        result: Tensor = computed(logits)
        return result


def _without_logits(output: Any) -> Any:
    """The model's output, less the logits that nothing has asked for."""

    def is_kept(value: Any) -> bool:
        return not isinstance(value, Lazy) or value.known is not None

    if isinstance(output, dict):
        return type(output)(**{key: computed(x) for key, x in output.items() if is_kept(x)})
    if isinstance(output, tuple):
        return tuple([computed(x) for x in output if is_kept(x)])
    return computed(output)


@torch.compiler.assume_constant_result
def _is_causal_loss(function: Any) -> bool:
    """By the function's globals, which a wrapper does not copy. Liger patches the one it calls."""
    scope = getattr(function, "__globals__", {})
    inner = getattr(scope.get("fixed_cross_entropy"), "__globals__", None)
    home = scope.get("__name__"), getattr(function, "__name__", None)
    return home == ("transformers.loss.loss_utils", "ForCausalLMLoss") and inner is scope


class _Outputs:
    """What the probe's backbone returns: hidden states, and None for all else."""

    def __init__(self, x: Tensor) -> None:
        self.last_hidden_state = x

    def __call__(self, *args: Any, **kwargs: Any) -> "_Outputs":
        return self

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


def _shaping(module: nn.Module, head: str) -> tuple[float | None, float]:
    """Runs `forward` with no backbone, to see what happens between the head and the loss."""
    seen: list[Any] = []

    def refuse(x: Tensor) -> Tensor:
        raise UnrecognisedError("it does more to its logits than cap or scale them")

    def loss_function(logits: Any, *args: Any, **kwargs: Any) -> Tensor:
        seen.append(logits)
        return torch.zeros(())

    x = torch.zeros(1, 2, features(getattr(module, head))[0])
    parts: dict[str, Any] = {name: _Outputs(x) for name, _ in module.named_children()}
    parts |= {head: lambda x: Logits(refuse, x), "loss_function": loss_function}
    tokens = torch.zeros(1, 2, dtype=torch.long)
    try:
        type(module).forward(StandIn(module, parts), tokens, labels=tokens)
    except (AttributeError, TypeError):  # as when a router's loss, which comes later, finds None
        if not seen:
            raise
    if len(seen) != 1 or not isinstance(seen[0], Logits):
        raise UnrecognisedError("its loss is not that of its head's logits")
    return seen[0].shaping()
