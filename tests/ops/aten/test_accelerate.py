"""`accelerate`. Without a card it takes the CPU's products, for the engine's reference."""

import contextlib
import math
import threading

import pytest
import torch
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm.gemm import engine
from hopper_gemm.ops.aten import interception, overloads, rule
from hopper_gemm.plan.gemm.plan import UnsupportedError
from tests.helpers import BF16, E4M3, E5M2, FP16, FP32, assert_same, exact, operands
from tests.ops.aten.comparing import Tagged, compare

M, N, K = 32, 48, 64
cardless = pytest.mark.cardless


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(hg.accelerate, "_dispatch_key", "CPU")


def pair(new, *batch, **options):
    return new(*batch, M, K, **options), new(*batch, K, N, layout="t", **options)


def in_place(method, *batch):
    def call(new):
        total = new(*batch, M, N)
        assert getattr(total, method)(*pair(new, *batch), beta=2) is total
        return total

    return call


def into_input(new):
    total = new(M, N)
    return torch.addmm(total, *pair(new), alpha=-1, out=total)


def without_grad(new):
    with torch.inference_mode():
        return torch.mm(*pair(new), out=new(M, N))


# On a card each kind of kernel takes seconds to compile, so the rarer ones run on the CPU alone.
TAKEN = {
    "mm": lambda new: torch.mm(*pair(new)),
    "mm.out": lambda new: torch.mm(*pair(new), out=new(M, N)),
    "bmm": lambda new: torch.bmm(*pair(new, 3)),
    "bmm.out": lambda new: torch.bmm(*pair(new, 3), out=new(3, M, N)),
    "linear": lambda new: functional.linear(new(2, M, K), new(N, K), new(N)),
    "addmm": lambda new: torch.addmm(new(M, N), *pair(new), beta=0.5, alpha=2),
    "addmm.out, into its input": into_input,
    "addmm_": in_place("addmm_"),
    "baddbmm": lambda new: torch.baddbmm(new(3, M, N), *pair(new, 3)),
    "baddbmm_": in_place("baddbmm_", 3),
    "beta=0": lambda new: torch.addmm(new(M, N).fill_(math.nan), *pair(new), beta=0),
    "a negative bit": lambda new: torch._neg_view(new(M, K)) @ new(K, N, layout="t"),
    "inference mode": without_grad,
}
RARER = {
    "fp16": lambda new: torch.mm(*pair(new, dtype=FP16)),
    "fp32": lambda new: torch.mm(*pair(new, dtype=FP32)),
    "einsum": lambda new: torch.einsum("bik,bkj->bji", *pair(new, 3)),
    "a transposed out": lambda new: torch.mm(*pair(new), out=new(M, N, layout="t")),
    "a negative out": lambda new: torch.mm(*pair(new), out=torch._neg_view(new(M, N))),
    "a transposed input": lambda new: torch.addmm(new(M, N, layout="t"), *pair(new)),
    "a scalar input": lambda new: torch.addmm(new(), *pair(new)),
    "baddbmm.out": lambda new: torch.baddbmm(new(M, 1), *pair(new, 3), out=new(3, M, N)),
    "beta=0, scaled": lambda new: torch.addmm(new(N) / 0, *pair(new), beta=0, alpha=2),
    "an expanded operand": lambda new: torch.bmm(new(3, M, K), new(K, N).expand(3, K, N)),
}


@pytest.mark.parametrize("name", TAKEN)
def test_a_taken_call_is_as_pytorchs(new, name):
    counts = compare(TAKEN[name], new)
    assert (counts.taken, counts.declined) == (1, {})


@cardless
@pytest.mark.parametrize("name", RARER)
def test_a_rarer_taken_call_is_as_pytorchs(new, name):
    counts = compare(RARER[name], new)
    assert (counts.taken, counts.declined) == (1, {})


UNUSUAL, OUT, EMPTY = overloads.UNUSUAL, overloads.OUT, overloads.EMPTY
DECLINED = {
    "float64": (lambda new: torch.mm(*pair(new, dtype=torch.float64)), "operands in torch.float64"),
    "a conjugate bit": (
        lambda new: (new(M, K, dtype=FP32) * 1j).conj() @ (new(K, N, dtype=FP32) * 1j),
        "operands in torch.complex64",
    ),
    "no K": (lambda new: torch.mm(new(M, 0), new(0, N)), EMPTY),
    "no batch": (lambda new: torch.bmm(*pair(new, 0)), EMPTY),
    "alpha=0": (lambda new: torch.addmm(new(N), *pair(new), alpha=0), EMPTY),
    "a complex alpha": (lambda new: torch.addmm(new(N), *pair(new), alpha=1j), UNUSUAL),
    "a huge beta": (lambda new: torch.addmm(new(M, N), *pair(new), beta=1e300), UNUSUAL),
    "unequal K": (lambda new: torch.mm(new(M, K), new(N, N)), UNUSUAL),
    "a vector": (lambda new: torch.mm(new(M, K), new(K)), UNUSUAL),
    "a batch of one": (lambda new: torch.bmm(new(3, M, K), new(1, K, N)), UNUSUAL),
    "two dtypes": (lambda new: torch.mm(new(M, K), new(K, N, dtype=FP16)), UNUSUAL),
    "an fp32 input": (lambda new: torch.addmm(new(N, dtype=FP32), *pair(new)), UNUSUAL),
    "an unread input": (lambda new: torch.addmm(new(N + 1), *pair(new), beta=0), UNUSUAL),
    "in place, broadcast": (lambda new: new(1, N).addmm_(*pair(new)), OUT),
    "an empty out": (lambda new: torch.mm(*pair(new), out=new(0)), OUT),
    "an out to resize": (lambda new: torch.mm(*pair(new), out=new(N, M)), OUT),
    "an fp32 out": (lambda new: torch.mm(*pair(new), out=new(M, N, dtype=FP32)), OUT),
    "a subclass": (lambda new: new(M, K).as_subclass(Tagged) @ new(K, N), overloads.SUBCLASS),
}


@pytest.mark.parametrize("name", DECLINED)
def test_pytorch_gets_the_rest_and_raises_its_own_errors(new, name):
    call, reason = DECLINED[name]
    counts = compare(call, new)
    assert (counts.taken, counts.declined) == (0, {reason: 1})


@pytest.fixture
def dtype_overloads(device):
    """PyTorch has these on GPUs alone, so the CPU gets kernels that are never right."""
    library = torch.library.Library("aten", "IMPL")
    for name in ("mm", "bmm", "addmm", "baddbmm") if device == "cpu" else ():
        for suffix in ("dtype", "dtype_out"):
            library.impl(f"{name}.{suffix}", lambda x, *_, out=None, **__: x, "CPU")
    yield
    library._destroy()


@pytest.mark.parametrize("batch", [(), (3,)])
def test_out_dtype(new, dtype_overloads, batch):
    product, total = (torch.bmm, torch.baddbmm) if batch else (torch.mm, torch.addmm)
    (a, b), (input, *outs) = pair(new, *batch), (new(*batch, M, N, dtype=FP32) for _ in range(3))
    want = exact(a, b, FP32)
    with hg.accelerate() as counts:
        products = product(a, b, FP32), product(a, b, FP32, out=outs[0])
        totals = total(input, a, b, FP32, beta=2), total(input, a, b, FP32, beta=2, out=outs[1])
    assert_same([*products, *totals], [want, want, want + 2 * input, want + 2 * input])
    assert counts.taken == 4 and products[1] is outs[0] and totals[1] is outs[1]


def scaled(scales=((), ()), dtypes=(E4M3, E4M3), layout="t", bias=None, out=False, **options):
    def call(new):
        a, b = new(128, 512).to(dtypes[0]), new(512, 256, layout=layout).to(dtypes[1])
        factors = [2 ** new(*shape, dtype=FP32).sign() for shape in scales]
        extras = {"bias": new(256, dtype=bias)} if bias else {}
        extras |= {"out": new(128, 256)} if out else {}
        return torch._scaled_mm(a, b, *factors, **{"out_dtype": BF16, **extras, **options})

    return call


@pytest.mark.parametrize("call", [scaled(), scaled(out=True, use_fast_accum=True)])
def test_scaled_mm(new, call):
    assert compare(call, new).taken == 1


def test_scaled_mm_with_rows_and_a_bias(new):
    a, b, bias = new(128, 512).to(E4M3), new(512, 256, layout="t").to(E4M3), new(256)
    of_a, of_b = (2 ** new(*shape, dtype=FP32).sign() for shape in ((128, 1), (1, 256)))
    with hg.accelerate() as counts:
        got = torch._scaled_mm(a, b, of_a, of_b, bias, out_dtype=BF16)
    assert_same(got, (exact(a, b, FP32) * of_a * of_b + bias).to(BF16))
    assert counts.taken == 1


def test_scaled_mm_with_blocks(new):
    a, b = new(128, 512).to(E4M3), new(512, 256, layout="t").to(E4M3)
    scales = [(2 ** new(*shape, dtype=FP32).sign()).T for shape in ((4, 128), (2, 4))]
    with hg.accelerate() as counts:
        got = torch._scaled_mm(a, b, *scales, out_dtype=BF16)
    of_a, of_b = (x.repeat_interleave(128, 1) for x in scales)
    assert_same(got, exact(a.float() * of_a, b.float() * of_b.repeat_interleave(128, 0), BF16))
    assert counts.taken == 1


@pytest.mark.parametrize(
    "call",
    [
        scaled(layout="n"),
        scaled(dtypes=(E5M2, E5M2)),
        scaled([(128, 1), ()]),
        scaled(bias=FP32),
        scaled(out_dtype=E4M3),
        scaled(out_dtype=FP16, out=True),
    ],
)
def test_scaled_mm_leaves_doubtful_calls_to_pytorch(new, call):
    counts = compare(call, new)
    assert counts.taken == 0 and sum(counts.declined.values()) == 1


def test_gradients(new):
    def gradients(new):
        leaves = [x.requires_grad_() for x in (new(M, K), new(N, K), new(N))]
        y = functional.linear(*leaves)
        return torch.cat([x.flatten() for x in torch.autograd.grad(y, leaves, new(M, N))])

    gradients(new)  # PyTorch warns once if cuBLAS is the first to run on autograd's thread
    assert compare(gradients, new).taken == 3


def test_a_write_is_seen_by_autograd(new):
    x = new(M, N).requires_grad_()
    saved = x.exp()
    with hg.accelerate(), torch.no_grad():
        saved.addmm_(*pair(new))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_compiled_code_is_taken_and_our_kernel_is_never_traced(new):
    graphs = []
    untraced = torch.compiler.disable(lambda a, b: a @ b, recursive=False)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda a, b: (untraced(a, b), a @ b), backend=backend)
    a, b = pair(new)
    with hg.accelerate() as counts:
        results = compiled(a, b)
    assert_same(results, (exact(a, b),) * 2)
    assert (counts.taken, len(graphs)) == (2, 1)


@pytest.mark.gpu
def test_inductor_and_graph_capture_at_a_size_that_the_rule_takes():
    a, b = operands(4096, 4096, 1024)
    want, graph = exact(a, b), torch.cuda.CUDAGraph()
    with hg.accelerate() as counts:
        with torch.cuda.graph(graph):
            captured = a @ b
        compiled = torch.compile(lambda a, b: a @ b)(a, b)
    graph.replay()
    assert_same((captured, compiled), (want, want))
    assert counts.taken >= 2  # Inductor may time it, too


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ((1, 4096, 4096, 4096), None),
        ((1, 65536, 768, 768), None),
        ((1, 8192, 50257, 768), None),
        ((64, 1024, 1024, 1024), None),
        ((1, 2048, 2048, 2048), rule.SMALL),
        ((1, 272, 8192, 28672), rule.SMALL),
        ((1, 65536, 8192, 64), rule.SMALL),
        ((1, 520, 8192, 28672), rule.RAGGED),
    ],
)
def test_the_rule(sizes, reason):
    batch, m, n, k = sizes
    assert rule.why_slower(*sizes) == reason
    assert reason == rule.SMALL or batch * m * k * batch * k * n >= rule.small_bound()


@cardless
def test_small_products_go_back_unless_bits_must_not_depend_on_the_batch(on_cpu):
    a, b = torch.randn(M, K), torch.randn(K, N)
    want = a @ b
    with hg.accelerate() as counts:
        assert_same((a @ b, torch.mm(a, b, out=torch.empty(M, N))), (want, want))
        with hg.options(batch_invariant=True):
            assert_same(a[:1] @ b, (a @ b)[:1])
    assert str(counts).splitlines() == [
        "2 of 4 GPU products ran on our kernels",
        "  2 left to PyTorch: small or thin",
    ]


@cardless
def test_it_nests_lasts_and_leaves_nothing_behind(new):
    a, b = pair(new)
    before = torch._C._dispatch_dump("aten::mm")
    with contextlib.suppress(KeyError), hg.accelerate() as outer:
        with hg.accelerate() as inner:
            a @ b
        with hg.accelerate(False):
            a @ b
        a @ b
        raise KeyError
    a @ b
    lasting = hg.accelerate()
    a @ b
    hg.accelerate(False)
    a @ b
    assert (inner.taken, outer.taken, lasting.taken) == (1, 2, 1)
    assert torch._C._dispatch_dump("aten::mm") == before


def test_every_thread_is_taken_and_counted(new):
    (a, b), results = pair(new), []
    work = lambda: results.extend([a @ b for _ in range(25)])  # noqa: E731
    threads = [threading.Thread(target=work) for _ in range(4)]
    with hg.accelerate() as counts:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert_same(results, [exact(a, b)] * 100)
    assert counts.taken == 100


@cardless
def test_a_call_without_a_plan_goes_back(new, monkeypatch):
    def refuse(request):
        raise UnsupportedError("too large")

    monkeypatch.setattr(engine, "run", refuse)
    assert compare(TAKEN["mm"], new).declined == {"no kernel of ours fits": 1}


@cardless
def test_another_gpu_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    assert "cuda:3 is A100" in interception._device_obstacle.__wrapped__(torch.device("cuda:3"))


def test_cpu_products_are_left_alone(any_size):
    with hg.accelerate() as counts:
        torch.ones(M, K) @ torch.ones(K, N)
    assert (counts.taken, counts.declined) == (0, {})


def test_a_wrong_argument_changes_nothing():
    with pytest.raises(ValueError, match="Use a bool"):
        hg.accelerate("no")
    assert not interception.BACKENDS["CUDA"].is_accelerated
