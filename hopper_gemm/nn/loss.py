"""`LinearCrossEntropyLoss`."""

import math
from typing import Any

import torch
from torch import nn

from hopper_gemm.nn.modules import Linear
from hopper_gemm.nn.obstacles import head_obstacle
from hopper_gemm.ops.classifier.arguments import check_shaping, checked_settings
from hopper_gemm.ops.classifier.linear_cross_entropy import linear_cross_entropy
from hopper_gemm.ops.classifier.logits import layer_cross_entropy

_SETTINGS = (
    "reduction",
    "ignore_index",
    "label_smoothing",
    "softcap",
    "temperature",
    "z_loss",
    "workspace_bytes",
)


class LinearCrossEntropyLoss(nn.Module):
    """A linear layer and its loss in one, with the state dict of PyTorch's module of this name.

    The arguments mean what those of `linear_cross_entropy` do. `self.linear` gives the logits, and
    its weight may be tied to an embedding. While that layer has an adapter, a hook or the like, it
    is called, and its logits take memory.
    """

    weight: torch.Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: torch.Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
        softcap: float | None = None,
        temperature: float = 1.0,
        z_loss: float = 0.0,
        workspace_bytes: int | None = None,
    ) -> None:
        checked_settings(reduction, ignore_index or 0, label_smoothing, z_loss)
        check_shaping(softcap, temperature, workspace_bytes)
        if weight is not None and weight.shape != (num_classes,):
            raise RuntimeError(
                f"weight is {tuple(weight.shape)}. Give it the shape ({num_classes},)."
            )
        super().__init__()
        self.register_buffer("weight", weight)
        self.linear = Linear(
            in_features, num_classes * math.prod(out_features), bias, device, dtype
        )
        self.num_classes, self.out_features, self.options = num_classes, out_features, options
        self.reduction, self.ignore_index = reduction, ignore_index
        self.label_smoothing, self.z_loss = label_smoothing, z_loss
        self.softcap, self.temperature, self.workspace_bytes = softcap, temperature, workspace_bytes

    def forward(self, input: torch.Tensor, target: torch.Tensor, **arguments: Any) -> Any:
        """`arguments` go to `linear_cross_entropy`: `token_weight`, say, or a `return_` flag."""
        arguments = {name: getattr(self, name) for name in _SETTINGS} | arguments
        if self._obstacle(input):
            classes = self.num_classes, *self.out_features
            return layer_cross_entropy(
                self.linear, input, target, classes, self.weight, **arguments
            )
        weight: torch.Tensor = self.linear.weight
        bias: torch.Tensor | None = self.linear.bias
        if self.out_features:
            shape = (self.num_classes, *self.out_features)
            weight, bias = weight.unflatten(0, shape), bias if bias is None else bias.view(shape)
        return linear_cross_entropy(
            input, weight, target, linear_bias=bias, weight=self.weight, **arguments
        )

    def _obstacle(self, input: torch.Tensor | None = None) -> str:
        return head_obstacle(self, "linear", input)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in _SETTINGS)
