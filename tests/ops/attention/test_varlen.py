import functools
import itertools
import math
import random

import pytest
import torch

import hopper_gemm as hg
from tests.helpers import assert_same
from tests.ops.attention.formula import assert_matches, band, formula, heads_of, results_of


def packed(device, queries, keys, **options):
    return [x[0].transpose(0, 1) for x in heads_of(device, queries, keys, batch=1, **options)]


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def ours_for(query_ends, key_ends, device, longest=1000, **options):
    lengths = {"cu_seq_q": int32(query_ends, device), "cu_seq_k": int32(key_ends, device)}
    options |= {"max_q": longest, "max_k": longest, "enable_gqa": True, "return_lse": True}
    return functools.partial(hg.varlen_attention, **lengths, **options)


def meant_for(query_ends, key_ends, window=(None, None), used=None):
    def meant(*tensors):
        query, key, value = (x.transpose(0, 1) for x in tensors)
        sees = band(query, key) & False
        spans = zip(*map(itertools.pairwise, (query_ends, key_ends)), strict=True)
        for number, ((top, bottom), (begin, end)) in enumerate(spans):
            rows, cols = slice(top, bottom), slice(begin, begin + used[number] if used else end)
            diagonal = cols.stop - begin - (bottom - top)
            sees[rows, cols] = band(query[:, rows], key[:, cols], *window, diagonal)
        out, lse = formula(query, key, value, sees=sees)
        return out.transpose(0, 1), lse

    return meant


@pytest.mark.parametrize("window", [(None, None), (None, 0), (40, 3)], ids=str)
def test_any_sequences_with_empty_ones_and_rows_that_belong_to_none(device, window):
    draw, longest = random.Random(0), 400 if device == "cuda" else 40
    for count, most in [(1, longest), (5, longest), (9, longest), (70, 9), (1100, 1)]:
        ends = [
            list(
                itertools.accumulate(
                    draw.choice([0, most, draw.randint(1, most)]) for _ in range(count + 1)
                )
            )
            for _ in range(2)
        ]
        tensors = packed(device, *(x[-1] + draw.randint(1, 150) for x in ends))
        ours = ours_for(*ends, device, most, window=window)
        assert_matches(ours, meant_for(*ends, window), tensors)


@pytest.mark.parametrize("size", [64, 256])
def test_other_head_sizes(device, size):
    ends = [0, 130, 130, 390, 401]
    ours, meant = ours_for(ends, ends, device, is_causal=True), meant_for(ends, ends, (None, 0))
    assert_matches(ours, meant, packed(device, 401, 401, sizes=(size, size)))


def test_the_longest_lengths_are_only_hints(device):
    ends = [0, 300, 310]
    assert_matches(ours_for(ends, ends, device, 1), meant_for(ends, ends), packed(device, 310, 310))


def test_a_cache_that_is_not_full_may_hold_anything(device):
    ends, used = ([0, 1, 2, 5, 6], [0, 700, 1400, 2100, 2800]), [700, 131, 400, 0]
    tensors = packed(device, 6, 2800)
    ours = ours_for(*ends, device, seqused_k=int32(used, device), window_size=(-1, 0))
    assert_matches(ours, meant_for(*ends, (None, 0), used), tensors)
    want = results_of(ours, tensors)
    for tensor in tensors[1:]:
        tensor[831:1400] = math.nan
    assert_same(results_of(ours, tensors), want)


def test_nan_stays_in_its_sequence(device):
    ours, tensors = ours_for(*[[0, 70, 200, 230]] * 2, device), packed(device, 230, 230)
    _, *want = results_of(ours, tensors)
    for tensor in tensors:
        tensor[70:200] = math.nan
    for own, clean in zip(results_of(ours, tensors)[1:], want, strict=True):
        assert own[70:200].isnan().all()
        assert_same((own[:70], own[200:]), (clean[:70], clean[200:]))


@pytest.mark.parametrize("bad", [[0, 200, 100], [-5, 9, 300], [0, 9, 2**31 - 1], [0, 9, 301]])
def test_bad_lengths_give_nan_on_a_gpu_and_an_error_elsewhere(device, bad):
    good, tensors = [0, 9, 300], packed(device, 300, 300)
    for ends, name in (((bad, good), "cu_seq_q"), ((good, bad), "cu_seq_k")):
        if device == "cuda":
            assert all(x.isnan().all() for x in results_of(ours_for(*ends, device), tensors))
        else:
            with pytest.raises(ValueError, match=f"{name} is"):
                ours_for(*ends, device)(*tensors)


def test_bad_arguments_are_named(device):
    tensors, ours = packed(device, 9, 9), ours_for([0, 9], [0, 9], device)
    for options, kind, words in [
        ({"cu_seq_q": torch.tensor([0, 9], device=device)}, RuntimeError, "Pass torch.int32"),
        ({"cu_seq_k": int32([0, 4, 9], device)}, RuntimeError, r"cu_seq_k is \(3,\)"),
        ({"seqused_k": int32([4, 9], device)}, RuntimeError, r"seqused_k is \(2,\)"),
        ({"max_q": int32(9, device)}, TypeError, "max_q is a Tensor"),
        ({"enable_gqa": False}, ValueError, "query has 4 heads and key has 2"),
        ({"return_aux": True}, TypeError, "return_aux is True"),
        ({"window": 3, "window_size": (3, 0)}, ValueError, "Drop one"),
    ]:
        with pytest.raises(kind, match=words):
            ours(*tensors, **options)
    with pytest.raises(RuntimeError, match=r"Pass \(rows, heads, size\)"):
        ours(*(x[None] for x in tensors))
