"""Groups to test with, and what their products are, in float64."""

import itertools

import torch

from tests.helpers import integers

SIZES = {
    "uneven": [130, 7, 255, 64, 1, 300],
    "empty first, between and last": [0, 129, 0, 0, 17, 0],
    "all empty": [0, 0, 0],
    "single rows": [1] * 9,
    "one group": [77],
    "whole tiles": [128, 256, 512],
}
FORMS = ("rows", "k", "columns")


def offsets(sizes, device):
    return torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)


def spans(offs):
    return list(itertools.starmap(slice, itertools.pairwise([0, *offs.tolist()])))


def operands(form, sizes, first, second, spare=0, layout="nt", **options):
    """`spare` lines follow the last group. `first` and `second` are the sizes that are not cut."""
    groups, lines = len(sizes), sum(sizes) + spare
    a, b = {
        "rows": ((lines, first), (groups, first, second)),
        "k": ((first, lines), (lines, second)),
        "columns": ((groups, first, second), (second, lines)),
    }[form]
    return integers(*a, layout=layout[0], **options), integers(*b, layout=layout[1], **options)


def product(a, b, offs):
    """Autograd can differentiate it."""
    a, b = a.double(), b.double()
    if a.dim() == 3:
        return product(b.T, a.mT, offs).T
    if b.dim() == 2:
        return torch.stack([a[:, span] @ b[span] for span in spans(offs)])
    parts = [a[span] @ weight for span, weight in zip(spans(offs), b, strict=True)]
    return torch.cat([*parts, a.new_zeros(len(a) - int(offs[-1]), b.shape[2])])
