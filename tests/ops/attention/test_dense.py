import functools
import math
import random

import pytest
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.flop_counter import FlopCounterMode

import hopper_gemm as hg
from hopper_gemm.gemm import memo
from hopper_gemm.ops.attention.operators import attend
from hopper_gemm.ops.attention.request import Inputs, Options
from hopper_gemm.plan.attention import planner
from hopper_gemm.plan.attention.planner import Tiling
from tests.helpers import BF16, FP16, FP32, assert_same, with_gradients
from tests.ops.attention.formula import assert_matches, band, formula, heads_of, results_of

attention = functools.partial(hg.scaled_dot_product_attention, enable_gqa=True, return_lse=True)


def assert_band(tensors, left=None, right=None, **options):
    sees = band(*tensors[:2], left, right)
    ours = functools.partial(attention, window=(left, right), **options)
    assert_matches(ours, functools.partial(formula, sees=sees, **options), tensors)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("heads", [(2, 2), (8, 2)], ids=str)
def test_it_is_pytorchs(device, heads, is_causal):
    tensors, options = heads_of(device, 200, 330, heads), {"is_causal": is_causal}

    def meant(*tensors):
        out = functional.scaled_dot_product_attention(*tensors, enable_gqa=True, **options)
        return out, formula(*tensors, sees=band(*tensors[:2], right=0) if is_causal else None)[1]

    assert_matches(functools.partial(attention, **options), meant, tensors)


def test_any_lengths_heads_and_window(device):
    draw, longest = random.Random(0), 1300 if device == "cuda" else 70
    lengths = [(1, 1), (1, 129), (129, 1), (128, 128), (3, longest), (longest, longest)]
    for _ in range(40 if device == "cuda" else 4):
        lengths.append((draw.randint(1, longest), draw.randint(1, longest)))
    for queries, keys in lengths:
        heads = draw.choice([(1, 1), (3, 3), (6, 2), (8, 1), (16, 4)])
        left, right = (draw.choice([None, 0, draw.randint(1, 300)]) for _ in range(2))
        assert_band(heads_of(device, queries, keys, heads, batch=draw.randint(1, 3)), left, right)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "max_sms"), [(128, None), (128, 16), (64, 16), (256, 16)])
def test_each_cta_takes_many_tiles(size, max_sms):
    with hg.options(max_sms=max_sms):
        for heads, left, right in [((16, 4), None, 0), ((6, 6), None, None), ((7, 7), 100, 0)]:
            assert_band(heads_of("cuda", 1500, 1500, heads, (size, size), batch=3), left, right)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(1, 1), (2, 1)], ids=str)
def test_long_sequences_on_their_own_tile(heads):
    tensors = heads_of("cuda", 4100, 4201, heads, batch=1)
    assert_band(tensors)
    with hg.options(max_sms=16):
        assert_band(tensors)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "tiling"),
    [
        (128, Tiling(2, 128, cluster=4)),
        (128, Tiling(3, 80)),
        (128, Tiling(2, 176, query_stages=1)),
        (128, Tiling(2, 128, query_stages=1, cluster=1, holds_queries=True)),
        (64, Tiling(2, 192, holds_queries=True)),
    ],
    ids=str,
)
def test_other_tilings(monkeypatch, size, tiling):
    monkeypatch.setattr(planner, "tiling_for", lambda problem: tiling)
    memo.forget()
    for right in (None, 0):
        assert_band(heads_of("cuda", 1400, 1450, (16, 4), (size, size)), right=right)
    memo.forget()


@pytest.mark.parametrize(
    "sizes", [(8, 8), (64, 64), (72, 40), (192, 128), (64, 200), (256, 256)], ids=str
)
def test_any_head_size(device, sizes):
    assert_band(heads_of(device, 210, 230, sizes=sizes), right=0)


def test_fp16(device):
    assert_band(heads_of(device, 210, 230, dtype=FP16), right=0)


@pytest.mark.parametrize("queries", [1, 4])
def test_a_few_queries_over_a_long_cache(device, queries):
    tensors = heads_of(device, queries, 5000 if device == "cuda" else 90, (8, 2))
    keys, sinks = tensors[1].shape[2], torch.randn(8, device=device)
    sees = band(*tensors[:2], right=0, diagonal=keys - queries)

    def ours(*tensors):
        return attention(*tensors[:3], causal_lower_right(queries, keys), sinks=tensors[3])

    assert_matches(ours, functools.partial(formula, sees=sees), [*tensors, sinks])


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(("queries", "keys"), [(70, 200), (200, 70)])
def test_pytorchs_causal_corners(device, queries, keys):
    tensors = heads_of(device, queries, keys)
    for corner, diagonal in ((causal_upper_left, 0), (causal_lower_right, keys - queries)):
        ours = functools.partial(attention, attn_mask=corner(queries, keys))
        sees = band(*tensors[:2], right=0, diagonal=diagonal)
        assert_matches(ours, functools.partial(formula, sees=sees), tensors)


@pytest.mark.parametrize("dtype", [torch.bool, BF16, FP32], ids=str)
def test_a_mask_that_broadcasts_and_may_hide_whole_rows(device, dtype):
    tensors = heads_of(device, 150, 203)
    for shape in [(150, 203), (2, 1, 1, 203), (2, 4, 150, 203), (4, 150, 1)]:
        sees = torch.rand(shape, device=device) < 0.7
        sees &= torch.rand(*shape[:-1], 1, device=device) < 0.8
        bias = None if dtype is torch.bool else torch.randn(shape, device=device).to(dtype)
        mask = sees if bias is None else bias.masked_fill(~sees, -math.inf)
        ours = functools.partial(attention, attn_mask=mask)
        assert_matches(ours, functools.partial(formula, sees=sees, bias=bias), tensors)


def test_a_mask_of_the_least_finite_number(device):
    tensors = heads_of(device, 150, 403)
    sees = band(*tensors[:2], left=20, diagonal=250)
    mask = torch.zeros_like(sees, dtype=BF16).masked_fill(~sees, torch.finfo(BF16).min)
    ours = functools.partial(attention, attn_mask=mask)
    assert_matches(ours, functools.partial(formula, sees=sees), tensors)


def test_a_row_that_sees_nothing_gives_zeros(device):
    tensors = heads_of(device, 300, 70)
    lse, out, of_query, *_ = results_of(functools.partial(attention, window=(9, 0)), tensors)
    assert lse[..., 79:].isneginf().all() and lse[..., :79].isfinite().all()
    assert not out[:, :, 79:].any() and not of_query[:, :, 79:].any()


@pytest.mark.parametrize("has_gaps", [False, True])
def test_keys_between_bounds_on_the_device(device, has_gaps):
    tensors = heads_of(device, 140, 400, batch=4)
    bounds = [(0, 400, 260), (131, 400, 260), (7, 150, 10), (9, 9, 0)]
    cols = torch.arange(400, device=device)
    sees = [band(*tensors[:2], None, 0, d) & (a <= cols) & (cols < b) for a, b, d in bounds]
    given = torch.tensor(bounds, dtype=torch.int32, device=device)
    mask = torch.rand(4, 1, 1, 400, device=device) < 0.8 if has_gaps else None
    sees = torch.stack(sees)[:, None] & (mask if has_gaps else True)

    def ours(*tensors):
        return attend(Inputs(*tensors, mask=mask, bounds=given), Options(128**-0.5, right=0))

    assert_matches(ours, functools.partial(formula, sees=sees), tensors)


@pytest.mark.parametrize("size", [128, 256])
def test_a_soft_cap(device, size):
    query, key, value = heads_of(device, 210, 230, sizes=(size, size))
    ours, meant = (functools.partial(x, softcap=5.0) for x in (attention, formula))
    assert_matches(ours, meant, [4 * query, key, value], lse_tolerance=5e-3)  # the fast tanh


@pytest.mark.parametrize("has_sinks", [False, True])
def test_second_derivatives_with_rows_that_see_nothing(device, has_sinks):
    tensors = heads_of(device, 40, 20, sizes=(64, 32)) + [torch.randn(4, device=device)] * has_sinks

    def ours(query, key, value, sinks=None):
        return attention(query, key, value, sinks=sinks, window=(9, 0), softcap=5.0)

    def second(function, dtype=None):
        leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors]
        loss = function(*leaves)[0].square().sum()
        slopes = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in slopes), leaves)

    meant = functools.partial(formula, sees=band(*tensors[:2], 9, 0), softcap=5.0)
    for got, want in zip(second(ours), second(meant, torch.float64), strict=True):
        assert (got - want).norm() < 0.03 * want.norm()


def test_sinks_and_the_log_sum_exp_have_gradients(device):
    tensors = [*heads_of(device, 210, 130), torch.tensor([0.0, 3, -2, 30], device=device)]

    def ours(*tensors):
        return attention(*tensors[:3], sinks=tensors[3], window=(50, 0))

    meant = functools.partial(formula, sees=band(*tensors[:2], 50, 0))
    assert_matches(ours, meant, tensors, uses_lse=True)


@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_a_scale_of_zero_or_less(device, scale):
    assert_band(heads_of(device, 210, 230), right=0, scale=scale)


def test_huge_scores_and_scores_that_keep_growing(device):
    query, key, value = heads_of(device, 200, 700)
    ramp = torch.linspace(0.1, 30, 700, device=device)[:, None].to(BF16)
    assert_matches(attention, formula, [query, key * ramp, value], lse_tolerance=1e-3)
    assert_matches(attention, formula, [64 * query, 64 * key, value], lse_tolerance=0.1)


def test_any_strides_with_nan_beside_them(device):
    tensors = heads_of(device, 150, 150, (2, 2))
    want = results_of(attention, tensors)
    for layout in (
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: functional.pad(x, (8, 8, 1, 1), value=math.nan)[:, :, 1:-1, 8:-8],
        lambda x: functional.pad(x, (1, 0), value=math.nan)[..., 1:],
        lambda x: x.mT.contiguous().mT,
    ):
        assert_same(results_of(attention, list(map(layout, tensors))), want)


@pytest.mark.parametrize(
    ("of_query", "of_key"), [((), ()), ((3,), (3,)), ((2, 3), (1, 3)), ((2, 1, 2), (3, 1))], ids=str
)
def test_any_axes_that_broadcast(device, of_query, of_key):
    shapes = (*of_query, 70, 128), (*of_key, 90, 128), (*of_key, 90, 128)
    tensors = [torch.randn(shape, device=device).to(BF16) for shape in shapes]
    got = with_gradients(hg.scaled_dot_product_attention, tensors)
    want = with_gradients(functional.scaled_dot_product_attention, tensors, torch.float64)
    torch.testing.assert_close([x.double() for x in got], want, rtol=0.02, atol=0.05)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_nothing_to_attend_to(device, batch, queries, keys):
    tensors = heads_of(device, queries, keys, batch=batch)
    lse, *others = results_of(attention, tensors)
    assert [x.shape for x in others] == [x.shape for x in (tensors[0], *tensors)]
    assert lse.isneginf().all() and not any(x.any() for x in others)


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_bits_repeat(is_causal):
    tensors, ours = (
        heads_of("cuda", 3000, 3000, (8, 2)),
        functools.partial(attention, is_causal=is_causal),
    )
    first = results_of(ours, tensors)
    for _ in range(20):
        assert all(map(torch.equal, results_of(ours, tensors), first))


@pytest.mark.gpu
def test_a_graph_replays_on_new_data():
    tensors, ours = heads_of("cuda", 700, 700), functools.partial(attention, is_causal=True)

    def both_passes():
        leaves = [x.detach().requires_grad_() for x in tensors]
        return torch.autograd.grad(ours(*leaves)[0], leaves, tensors[0])

    both_passes()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = both_passes()
    for _ in range(3):
        tensors[1].normal_()
        graph.replay()
        assert_same(got, both_passes())


@pytest.mark.gpu
def test_a_cache_past_two_to_the_31_elements():
    query, key, _ = heads_of("cuda", 1, 1 << 16, (1, 1), batch=1)
    cache = key.new_zeros(260, *key.shape[1:])
    cache[-1] = key[0]
    out, lse = attention(query.expand(260, -1, -1, -1), cache, cache)
    want = formula(query.double(), key.double(), key.double())
    torch.testing.assert_close((out[-1:].double(), lse[-1:].double()), want, rtol=0.01, atol=1e-3)
    assert not out[:-1].any()


def test_autocast_and_the_flop_count(device):
    tensors = heads_of(device, 70, 90, dtype=FP32)
    with torch.autocast(device, BF16), FlopCounterMode(display=False) as counter:
        got = attention(*tensors)
    assert_same(got, attention(*(x.to(BF16) for x in tensors)))
    assert counter.get_total_flops() == 2 * 4 * 70 * 90 * 128 * 4


def test_it_compiles_once_for_any_lengths(device):
    ours = functools.partial(attention, is_causal=True)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, stance in (((70, 90), "default"), ((33, 150), "fail_on_recompile")):
        tensors = heads_of(device, *lengths, (6, 3))
        with torch.compiler.set_stance(stance):
            assert_same(results_of(compiled, tensors), results_of(ours, tensors))


def test_the_operator_passes_opcheck(device):
    inputs = Inputs(*(x.requires_grad_() for x in heads_of(device, 70, 90)))
    torch.library.opcheck(torch.ops.hopper_gemm.attention, (*inputs, *Options(0.1, right=0)))


def test_bad_arguments_are_named(device):
    query, key, value = tensors = heads_of(device, 5, 7)
    mask = torch.zeros(5, 7, device=device)
    for arguments, options, kind, words in [
        (tensors, {"dropout_p": 0.1}, NotImplementedError, "dropout_p is 0.1"),
        ((*tensors, mask.clone().requires_grad_()), {}, NotImplementedError, "attn_mask requires"),
        ((*tensors, mask.long()), {}, RuntimeError, "attn_mask is torch.int64"),
        ((*tensors, mask.T), {}, RuntimeError, "attn_mask"),
        ((*tensors, causal_lower_right(5, 8)), {}, RuntimeError, "Make it for 5 and 7"),
        ([x.float() for x in tensors], {}, NotImplementedError, "query is torch.float32"),
        ((query, key.half(), value), {}, RuntimeError, r"key.to\(query\)"),
        ((query, key, value.tolist()), {}, TypeError, "value is a list"),
        ((query, key[..., :64], value), {}, RuntimeError, "one head size"),
        ((query, key, value[:, :, 1:]), {}, RuntimeError, "one length"),
        ((query, key, value[..., :12]), {}, NotImplementedError, "value has heads of 12"),
        (tensors, {"enable_gqa": False}, RuntimeError, "enable_gqa=True"),
        (tensors, {"window": 0}, ValueError, "window is 0"),
        (tensors, {"softcap": -1}, ValueError, "softcap is -1"),
        (tensors, {"softcap": math.inf}, ValueError, "softcap is inf"),
        (tensors, {"scale": "1"}, TypeError, "scale is a str"),
        (tensors, {"is_causal": 1}, TypeError, "is_causal is 1"),
        (tensors, {"sinks": mask[0]}, RuntimeError, "one for each query head"),
    ]:
        with pytest.raises(kind, match=words):
            attention(*arguments, **options)
