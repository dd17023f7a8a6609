"""Tells when an op may skip PyTorch's dispatcher, which costs more host time than the launch."""

import torch

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_plain_call() -> bool:
    """Whether nothing is tracing, transforming or intercepting operators."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary tensor, whose memory holds its values, and autograd can ignore."""
    return (
        type(tensor) in _PLAIN_TYPES
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
    )
