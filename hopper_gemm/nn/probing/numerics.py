"""Small tensors on which a stock function is run at conversion, to see what it computes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Sets aside the caller's default device, grad mode and autocast."""
    with torch.device("cpu"), torch.inference_mode(False), torch.enable_grad():  # noqa: SIM117
        with torch.autocast("cpu", enabled=False):
            yield


def samples(*shapes: tuple[int, ...]) -> list[Tensor]:
    """Normal values, which leave the caller's random state alone."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float32) for shape in shapes]


def agree(first: Callable[..., Tensor], second: Callable[..., Tensor], x: Sequence[Tensor]) -> bool:
    """Whether two functions have the same values and gradients at `x`."""

    def results(function: Callable[..., Tensor]) -> list[Tensor]:
        leaves = [each.clone().requires_grad_() for each in x]
        result = function(*leaves)
        [upstream] = samples(result.shape)
        return [result, *torch.autograd.grad(result, leaves, upstream.flip(-1))]

    return all(
        ours.shape == theirs.shape and ((ours - theirs).abs() <= _tolerance(theirs)).all()
        for ours, theirs in zip(results(first), results(second), strict=True)
    )


def _tolerance(rows: Tensor) -> Tensor:
    return 1e-5 * rows.abs().amax(-1, keepdim=True)
