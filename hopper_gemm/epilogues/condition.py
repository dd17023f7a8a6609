"""A GEMM that the device itself may call off, so that nothing is read back to the host."""

from typing import Any

import torch

from hopper_gemm.epilogues.base import Epilogue


class OnlyIf(Epilogue):
    """Ends a chain. Where `flag`, one fp32 number, is zero, the kernel writes no output."""

    flag: torch.Tensor

    def apply(self, x: Any) -> Any:
        return x
