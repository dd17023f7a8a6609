import itertools
import math
import random

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import hopper_gemm as hg
from hopper_gemm import Config
from hopper_gemm import epilogues as ep
from hopper_gemm.gemm import planning
from hopper_gemm.ops.grouped.product import request_of
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.gemm import planner
from tests.helpers import BF16, E4M3, FP16, FP32, assert_same, integers
from tests.ops.grouped.groups import FORMS, SIZES, offsets, operands, product, spans

UNEVEN = SIZES["uneven"]


def assert_exact(a, b, offs, **options):
    assert_same(
        hg.grouped_mm(a, b, offs=offs, out_dtype=FP32, **options), product(a, b, offs).float()
    )


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("form", FORMS)
def test_groups_of_any_size_and_their_gradients_are_exact(device, form, sizes):
    a, b = operands(form, sizes, 72, 136, spare=5, device=device)
    offs = offsets(sizes, device)
    grad = integers(*product(a, b, offs).shape, device=device)
    results = []
    for function in (lambda *x: hg.grouped_mm(*x, offs=offs), lambda *x: product(*x, offs)):
        leaves = [x.detach().requires_grad_() for x in (a, b)]
        result = function(*leaves).to(BF16)
        results.append([result, *torch.autograd.grad(result, leaves, grad)])
    assert_same(*results)
    assert results[0][0].is_contiguous()


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("widths", [(64, 128), (33, 7)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_any_layout_and_alignment(device, form, widths, layout):
    assert_exact(
        *operands(form, UNEVEN, *widths, 3, layout, device=device), offsets(UNEVEN, device)
    )


@pytest.mark.parametrize("dtype", [FP16, FP32, E4M3], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_every_dtype(device, form, dtype):
    a, b = (x.to(dtype) for x in operands(form, UNEVEN, 144, 80, device=device))
    assert_exact(a, b, offsets(UNEVEN, device))


@pytest.mark.parametrize("form", ["rows", "k"])
def test_tf32(device, form, allow_tf32):
    assert_exact(
        *operands(form, UNEVEN, 64, 80, device=device, dtype=FP32), offsets(UNEVEN, device)
    )


@pytest.mark.parametrize("form", FORMS)
def test_it_is_pytorchs_function(device, form):
    sizes = [32, 0, 16, 80]
    a, b = operands(form, sizes, 32, 64, device=device)
    offs = offsets(sizes, device)
    assert_same(hg.grouped_mm(a, b, offs=offs), functional.grouped_mm(a, b, offs=offs))


def test_a_matrix_for_each_group_on_both_sides_is_a_batch(device):
    a, b, bias = (integers(*shape, device=device) for shape in [(3, 9, 16), (3, 16, 8), (3, 8)])
    assert_same(hg.grouped_mm(a, b, bias=bias), torch.baddbmm(bias[:, None], a, b))


@pytest.mark.parametrize("form", ["rows", "k"])
def test_nan_stays_in_its_group_and_none_comes_from_past_the_last(device, form):
    sizes, spare = [70, 1, 130], 9
    a, b = operands(form, sizes, 64, 128, spare, "nt" if form == "rows" else "tn", device=device)
    offs = offsets(sizes, device)
    for lines in [a] if form == "rows" else [a.T, b]:
        lines[70] = lines[-spare:] = math.nan
    got = hg.grouped_mm(a, b, offs=offs, out_dtype=FP32)
    assert_same(got, product(a, b, offs).float())
    assert got.isnan().sum() == got[0].numel()


@pytest.mark.parametrize("shape", ["each column", "each group", "each element"])
@pytest.mark.parametrize("form", FORMS)
def test_a_bias_and_its_gradient(device, form, shape):
    sizes = SIZES["empty first, between and last"]
    (a, b), offs = operands(form, sizes, 24, 40, 3, device=device), offsets(sizes, device)
    want = product(a, b, offs)
    *_, rows, cols = want.shape
    shapes = {"each column": (cols,), "each group": (6, cols), "each element": (6, rows, cols)}
    bias = integers(*shapes[shape], device=device).requires_grad_()
    whole = (bias[:, None] if bias.dim() == 2 else bias).double().expand(6, rows, cols)
    added = whole if form == "k" else torch.zeros_like(want)
    for group, span in enumerate(spans(offs) if form != "k" else ()):
        place = (span,) if form == "rows" else (slice(None), span)
        added[place] = whole[group][place]
    got, grad = hg.grouped_mm(a, b, offs=offs, bias=bias), integers(*want.shape, device=device)
    assert_same(got, (want + added).to(BF16))
    assert_same(*(torch.autograd.grad(x, bias, grad.to(x.dtype)) for x in (got, added)))


def test_an_epilogue_reads_each_groups_own_inputs_and_leaves_zeros_past_the_last(device):
    (a, b), offs = operands("rows", UNEVEN, 32, 96, 11, device=device), offsets(UNEVEN, device)
    scale, residual = integers(6, 1, 96, device=device) / 16, integers(len(a), 48, device=device)
    leaves = [x.float().requires_grad_() for x in (a, b, scale, residual)]
    a, b, scale, residual = leaves
    chain = (
        ep.ColumnScale(scale) >> ep.Keep() >> ep.SwiGLU() >> ep.Residual(residual) >> ep.RowSum()
    )
    got = hg.grouped_mm(a, b, offs=offs, epilogue=chain)
    pre = product(a, b * scale, offs)
    covered = (torch.arange(len(a), device=device) < offs[-1])[:, None]
    result = functional.silu(pre[:, :48]) * pre[:, 48:] + residual * covered
    want = result.float(), pre.float(), result.sum(1).float()
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)
    grads = [torch.randn_like(x) for x in want]
    torch.testing.assert_close(
        *(torch.autograd.grad(x, leaves, grads) for x in (got, want)), rtol=1e-3, atol=1e-2
    )


def test_the_gradient_of_each_groups_input_takes_no_matrix_for_each_group():
    (a, b), offs = operands("rows", [4] * 64, 8, 32, device="cpu"), offsets([4] * 64, "cpu")
    bias = integers(64, 32, device="cpu").requires_grad_()
    result = hg.grouped_mm(a, b, offs=offs, bias=bias, epilogue=ep.Relu())
    with torch.profiler.profile(profile_memory=True) as profile:
        result.sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 8 * result.nbytes


class Logarithm(ep.Epilogue):
    weight: torch.Tensor
    differentiable = True

    def apply(self, x):
        return (x * x).log() * self.weight


@pytest.mark.parametrize("shape", [(), (8,), (1, 8), (2, 1, 8)])
def test_rows_past_the_last_group_reach_no_gradient(shape):
    weight = torch.ones(shape, requires_grad=True)
    a, b, offs = torch.ones(6, 4), torch.ones(2, 4, 8), offsets([2, 2], "cpu")
    hg.grouped_mm(a, b, offs=offs, epilogue=Logarithm(weight)).sum().backward()
    assert weight.grad.sum() == pytest.approx(4 * 8 * math.log(16))


def test_a_quantised_result(device):
    (a, b), offs = operands("rows", UNEVEN, 32, 256, 11, device=device), offsets(UNEVEN, device)
    got = hg.grouped_mm(a, b, offs=offs, epilogue=ep.Quantize())
    assert_same(
        [x.float() for x in got], [x.float() for x in hg.quantize(product(a, b, offs).float())]
    )


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [((0, 8), (2, 8, 4), (0, 4)), ((5, 0), (2, 0, 4), (5, 4)), ((3, 0), (0, 4), (2, 3, 4))],
)
def test_an_empty_product(device, a, b, result):
    a, b = (integers(*shape, device=device) for shape in (a, b))
    got = hg.grouped_mm(a, b, offs=offsets([0, 0], device))
    assert got.shape == result and not got.any()


def test_no_groups_at_all(device):
    a, b = integers(5, 8, device=device), integers(0, 8, 4, device=device)
    got = hg.grouped_mm(a, b, offs=offsets([], device), bias=integers(0, 4, device=device))
    assert got.shape == (5, 4) and not got.any()


def test_a_weights_gradient_lies_as_the_weight_does_and_has_a_gradient_itself(device):
    (x, w), offs = operands("rows", [5, 0, 9], 8, 16, device=device), offsets([5, 0, 9], device)
    second = []
    for function in (lambda *x: hg.grouped_mm(*x, offs=offs), lambda *x: product(*x, offs)):
        leaves = [each.float().requires_grad_() for each in (x, w)]
        grads = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
        second.append(torch.autograd.grad(sum(each.sum() for each in grads), leaves))
    assert_same(*second)
    result = hg.grouped_mm(x, w.requires_grad_(), offs=offs)
    assert torch.autograd.grad(result, w, torch.ones_like(result))[0].stride() == w.stride()


def test_it_compiles_whole_for_any_number_of_rows(device):
    def step(x, w, bias, offs):
        hidden = hg.grouped_mm(x, w, offs=offs, bias=bias)
        return hg.grouped_mm(hidden, w.mT, offs=offs, epilogue=ep.Relu())

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, sizes in enumerate([[5, 0, 9], [20, 3, 1]]):
        x, w = operands("rows", sizes, 8, 16, device=device)
        leaves = [each.requires_grad_() for each in (x, w, integers(3, 16, device=device))]
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = [function(*leaves, offsets(sizes, device)) for function in (compiled, step)]
        assert_same(*([y, *torch.autograd.grad(y.sum(), leaves)] for y in results))


def test_autocast_and_the_flop_counter(device):
    (x, w), offs = operands("rows", [5, 9], 8, 16, device=device), offsets([5, 9], device)
    with torch.autocast(device, BF16), FlopCounterMode(display=False) as counter:
        result = hg.grouped_mm(x.float(), w.float().requires_grad_(), offs=offs)
        result.sum().backward()
    assert result.dtype == BF16 and counter.get_total_flops() == 2 * 2 * 14 * 8 * 16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offs": None}, "offs is None"),
        ({"offs": torch.tensor([2, 6])}, r"offs is torch.int64.*cumsum"),
        ({"offs": torch.tensor([2, 4, 6], dtype=torch.int32)}, "offs has 3 groups, and b has 2"),
        ({"offs": [2, 6]}, "offs is a list"),
        ({"a": torch.ones(8)}, r"a is \(8,\)"),
        ({"a": torch.ones(2, 6, 8)}, "pass no offs"),
        ({"b": torch.ones(2, 4, 8)}, "pass `w.mT`"),
        ({"b": torch.ones(2, 8, 4, dtype=BF16)}, "Convert one"),
        ({"b": [torch.ones(2, 8, 4)] * 2}, "b is a pair"),
        ({"b": torch.ones(8, 4), "epilogue": ep.Quantize()}, "Call quantize on each"),
        ({"a": torch.ones(2, 3, 8), "b": torch.ones(8, 6).half()}, "a is torch.float32 and b"),
        ({"a": torch.ones(2, 3, 8), "b": torch.ones(8, 6), "bias": torch.ones(5)}, r"\(2, 3, 6\)"),
        ({"bias": torch.ones(6, 4)}, "a row for each of the 2 groups"),
        ({"bias": torch.ones(5)}, r"bias is \(5,\)"),
        ({"epilogue": ep.ColumnSum()}, "would mix groups"),
        ({"config": Config(stream_k=True)}, "takes no width, stream_k"),
        ({"offs": torch.tensor([4, 2], dtype=torch.int32)}, "never fall"),
        ({"offs": torch.tensor([4, 7], dtype=torch.int32)}, "from 0 to 6"),
    ],
)
def test_a_mistake_is_named(change, message):
    arguments = {"a": torch.ones(6, 8), "b": torch.ones(2, 8, 4), "offs": offsets([2, 4], "cpu")}
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        hg.grouped_mm(**arguments | change)


def test_groups_of_columns_take_no_epilogue_that_tells_rows_from_columns():
    with pytest.raises(NotImplementedError, match=r"pass b.T and a.mT"):
        a, b = operands("columns", [2, 4], 8, 8, device="cpu")
        hg.grouped_mm(a, b, offs=offsets([2, 4], "cpu"), epilogue=ep.SwiGLU())


@pytest.mark.parametrize("form", FORMS)
def test_explain_reads_no_offset(form):
    a, b = operands(
        form, [1024] * 8, 512, 512, layout="nt" if form == "rows" else "tn", device="meta"
    )
    plan = hg.explain(a, b, offs=torch.empty(8, dtype=torch.int32, device="meta"))
    assert "grouped" in plan.kernel_name and "in 8 groups along" in str(plan)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["rows", "k"])
def test_every_tiling_in_random_clusters_on_random_groups(form):
    draw, layout = random.Random(0), "nt" if form == "rows" else "tn"
    like = request_of(*operands(form, [64] * 4, 256, 256, 0, layout), offsets([64] * 4, "cuda"))
    tilings = [*planner.tilings(planning.problem_of(like), H100), Config(tile_m=256, tile_n=192)]
    tilings += [Config(tile_n=64, swap_ab=True)] if form == "rows" else []
    for tiling, cluster in itertools.product(tilings, [(1, 1), (2, 1), (1, 4), (2, 4), (4, 4)]):
        sizes = [draw.choice([0, 1, draw.randrange(700)]) for _ in range(draw.randint(1, 40))]
        a, b = operands(form, sizes, 8 * draw.randint(1, 90), 8 * draw.randint(1, 90), 7, layout)
        config = Config.parse(f"{tiling},cluster={cluster[0]}x{cluster[1]},supertile_m=512")
        assert_exact(a, b, offsets(sizes, "cuda"), config=config)
        got = hg.grouped_mm(a, b, offs=offsets(sizes, "cuda"), config=config)
        assert_same(got, product(a, b, offsets(sizes, "cuda")).to(BF16))


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_a_graph_follows_new_offsets(form):
    (a, b), offs = operands(form, UNEVEN, 64, 128), offsets(UNEVEN, "cuda")
    hg.grouped_mm(a, b, offs=offs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = hg.grouped_mm(a, b, offs=offs)
    for sizes in (UNEVEN[::-1], [0] * 6, [0, 0, 0, 0, 700, 0], UNEVEN):
        offs.copy_(offsets(sizes, "cuda"))
        graph.replay()
        assert_same(got, product(a, b, offs).to(BF16))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "ends", [[90, 40, 100], [40, 90, 101], [-1, 40, 100], [40, 2**31 - 1, 100]]
)
@pytest.mark.parametrize("form", FORMS)
def test_bad_offsets_make_everything_nan(form, ends):
    a, b = operands(form, [30, 30, 40], 24, 35)
    offs = torch.tensor(ends, dtype=torch.int32, device="cuda")
    assert hg.grouped_mm(a, b, offs=offs).isnan().all()


@pytest.mark.gpu
def test_a_thousand_groups_with_offsets_that_are_a_view():
    sizes = random.Random(0).choices([0, 0, 1, 3, 150], k=1300)
    offs = offsets(sizes, "cuda").repeat_interleave(2)[1::2]
    for form, layout in (("rows", "nt"), ("k", "tn")):
        assert_exact(*operands(form, sizes, 40, 72, 0, layout), offs)


@pytest.mark.gpu
def test_the_last_of_weights_past_2_to_the_31_elements():
    w = torch.zeros(130, 4096, 4096, dtype=BF16, device="cuda")
    w[-1], x = integers(4096, 4096), integers(50, 4096)
    offs = offsets([0] * 129 + [50], "cuda")
    assert_same(
        hg.grouped_mm(x, w.mT, offs=offs, out_dtype=FP32), (x.double() @ w[-1].double().T).float()
    )
    del w
    grad = hg.grouped_mm(x.T, x, offs=offs)
    assert_same(grad[-1], (x.double().T @ x.double()).to(BF16))
    assert grad[:-1].amax() == grad[:-1].amin() == 0
