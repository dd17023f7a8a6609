"""`accelerate` and PyTorch's grouped product."""

import pytest
import torch
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm.gemm import engine
from hopper_gemm.ops.aten import grouped, overloads, rule
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.repack import RepackSpec
from hopper_gemm.runtime.rehearsal import rehearsing
from tests.helpers import BF16, FP16, FP32
from tests.ops.aten.comparing import Tagged, compare

G, M, N, K = 3, 32, 48, 64


def ends(new, last):
    """The second group is empty."""
    return torch.tensor([8, 8, last], dtype=torch.int32, device=new(1).device)


def of_rows(new, a=None, b=None, **options):
    a, b = new(M, K) if a is None else a, new(G, K, N, layout="t") if b is None else b
    return torch._grouped_mm(a, b, **{"offs": ends(new, M)} | options)


def along_k(new, a=None, b=None):
    a, b = new(M, K, layout="t") if a is None else a, new(K, N) if b is None else b
    return torch._grouped_mm(a, b, ends(new, K))


TAKEN = {
    "rows": of_rows,
    "rows, and weights that are (in, out)": lambda new: of_rows(new, b=new(G, K, N)),
    "rows, padded": lambda new: of_rows(new, b=new(G, K, 43, layout="t")),
    "along K": along_k,
    "along K, padded": lambda new: along_k(new, b=new(K, N)[:, :43]),
    "fp16": lambda new: of_rows(new, new(M, K, dtype=FP16), new(G, K, N, dtype=FP16)),
    "the public name": lambda new: functional.grouped_mm(
        new(M, K), new(G, K, N), offs=ends(new, M), out_dtype=BF16
    ),
}


@pytest.mark.parametrize("name", TAKEN)
def test_a_taken_call_is_as_pytorchs(new, name):
    counts = compare(TAKEN[name], new)
    assert (counts.taken, counts.declined) == (1, {})


@pytest.mark.cardless
@pytest.mark.parametrize("name", TAKEN)
def test_a_taken_call_copies_no_operand(new, monkeypatch, name):
    requests, run = [], engine.run
    monkeypatch.setattr(engine, "run", lambda request: requests.append(request) or run(request))
    with hg.accelerate():
        TAKEN[name](new)
    meta = requests[0].map(
        lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    )
    with rehearsing(H100) as kernels:
        run(meta)
    assert kernels and not any(isinstance(kernel, RepackSpec) for kernel in kernels)


UNUSUAL, FORM, LAYOUT = overloads.UNUSUAL, grouped.FORM, grouped.LAYOUT
DECLINED = {
    "columns": (lambda new: torch._grouped_mm(new(G, M, K), new(K, N), ends(new, N)), FORM),
    "no offsets": (lambda new: torch._grouped_mm(new(G, M, K), new(G, K, N)), FORM),
    "a transposed a": (lambda new: of_rows(new, new(M, K, layout="t")), LAYOUT),
    "K-major, along K": (lambda new: along_k(new, new(M, K)), LAYOUT),
    "an odd pitch": (lambda new: of_rows(new, new(M, K + 1)[:, :K]), LAYOUT),
    "an odd address": (lambda new: of_rows(new, new(M, K + 8)[:, 1 : K + 1]), LAYOUT),
    "an expanded a": (lambda new: of_rows(new, new(K).expand(M, K)), LAYOUT),
    "fp32": (
        lambda new: of_rows(new, new(M, K, dtype=FP32), new(G, K, N, dtype=FP32)),
        "operands in torch.float32",
    ),
    "a subclass": (lambda new: of_rows(new, new(M, K).as_subclass(Tagged)), overloads.SUBCLASS),
    "missing offsets": (lambda new: of_rows(new, offs=None), UNUSUAL),
    "int64 offsets": (lambda new: of_rows(new, offs=ends(new, M).long()), UNUSUAL),
    "too few offsets": (lambda new: of_rows(new, offs=ends(new, M)[1:]), UNUSUAL),
    "a bias": (lambda new: of_rows(new, bias=new(G, N)), UNUSUAL),
    "an fp32 result": (lambda new: of_rows(new, out_dtype=FP32), UNUSUAL),
    "unequal K": (lambda new: of_rows(new, new(M, N)), UNUSUAL),
    "a vector": (lambda new: of_rows(new, new(K)), UNUSUAL),
}


@pytest.mark.parametrize("name", DECLINED)
def test_pytorch_gets_the_rest_and_raises_its_own_errors(new, name):
    call, reason = DECLINED[name]
    assert compare(call, new).declined[reason] >= 1  # PyTorch may go on to an `mm` for each group


def test_gradients(new):
    def gradients(new):
        x, weights = new(M, K).requires_grad_(), new(G, N, K).requires_grad_()
        grads = torch.autograd.grad(of_rows(new, x, weights.mT), (x, weights), new(M, N))
        return torch.cat([grad.flatten() for grad in grads])

    counts = compare(gradients, new)
    assert (counts.taken, counts.declined) == (3, {})


@pytest.mark.parametrize(
    ("rows", "width", "is_taken"), [(4099, 2880, True), (64, 2880, False), (1 << 20, 256, False)]
)
def test_the_rule_reads_the_sizes_of_all_groups_together(rows, width, is_taken):
    a, b = (torch.empty(x, dtype=BF16, device="meta") for x in ((rows, 2880), (32, 2880, width)))
    offs = torch.empty(32, dtype=torch.int32, device="meta")
    assert (grouped.request_of(a, b, offs) != rule.SMALL) == is_taken
    with hg.options(batch_invariant=True):
        assert not isinstance(grouped.request_of(a, b, offs), str)


@pytest.mark.cardless
def test_record_lists_only_the_products_that_pytorch_makes_of_it(new):
    with hg.record() as stock:
        of_rows(new)
    with hg.record() as ours, hg.accelerate():
        of_rows(new)
    assert sorted(product.m for product in stock.products) == [8, 24] and not ours.products
