"""Awkward views of a matrix, and the shapes of batched and broadcast operands."""

import math

import torch


def off_alignment(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def within_nans(x):
    wide = x.new_full((x.shape[0] + 8, x.shape[1] + 12), math.nan)
    return wide[: x.shape[0], : x.shape[1]].copy_(x)


VIEWS = {
    "two bytes past alignment": off_alignment,
    "within NaNs": within_nans,
    "transposed within NaNs": lambda x: within_nans(x.T).T,
    "transposed": lambda x: x.T.contiguous().T,
    "stepped rows": lambda x: x.repeat_interleave(2, 0)[::2],
    "stepped columns": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "expanded rows": lambda x: x[:1].expand(x.shape),
    "expanded columns": lambda x: x[:, :1].expand(x.shape),
    "overlapping rows": lambda x: x.contiguous().as_strided(x.shape, (8, 1)),
    "negated lazily": torch._neg_view,
}

BATCHES = [
    ((40,), (40,)),
    ((40,), (40, 24)),
    ((24, 40), (40,)),
    ((40,), (3, 40, 24)),
    ((2, 3, 24, 40), (40,)),
    ((3, 130, 40), (3, 40, 264)),
    ((3, 1, 40), (40, 24)),
    ((3, 17, 40), (40, 24)),
    ((17, 40), (3, 40, 24)),
    ((17, 40), (3, 40, 1)),
    ((2, 1, 17, 40), (3, 40, 24)),
    ((2, 1, 4, 17, 40), (3, 1, 40, 24)),
    ((2, 1, 2, 1, 5, 9), (1, 3, 1, 2, 9, 7)),
    ((5, 17, 9), (5, 9, 13)),
    ((0, 17, 8), (1, 8, 16)),
    ((2, 3, 0), (0, 4)),
]
