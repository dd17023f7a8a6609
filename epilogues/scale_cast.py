"""`alpha * (a @ b)`, computed in fp32 and rounded once."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class ScaleCast:
    scales: bool  # without it the kernel only casts, and saves a multiplication for each element

    def apply(self, values: Any, alpha: Any, dtype: Any) -> Any:
        """Traced into the kernel, on the values that one thread holds."""
        return (values * alpha if self.scales else values).to(dtype)

    @staticmethod
    def reference(product: torch.Tensor, alpha: float, dtype: torch.dtype) -> torch.Tensor:
        return (product * alpha).to(dtype)
