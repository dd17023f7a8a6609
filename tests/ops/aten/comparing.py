"""Holds a call under `accelerate` against the same call without it."""

import warnings

import torch

import hopper_gemm as hg
from tests.helpers import assert_same


class Tagged(torch.Tensor):
    pass


def outcome(call, new):
    """All that a caller sees of a call on seeded tensors."""
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call(new)
        except (RuntimeError, IndexError, ValueError) as error:
            return None, (type(error), str(error))
    return result, (type(result), result.stride(), len(caught))


def compare(call, new):
    """Holds a call under `accelerate` against PyTorch's own. Returns the counts."""
    want, their_traits = outcome(call, new)
    with hg.accelerate() as counts:
        got, our_traits = outcome(call, new)
    assert our_traits == their_traits
    assert_same(got, want)
    return counts
