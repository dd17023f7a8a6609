"""Autograd, autocast, graphs and the compiler, for every operator."""

import functools
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode, flop_registry

import hopper_gemm as hg
from hopper_gemm import epilogues as ep
from hopper_gemm.epilogues.base import key_of
from hopper_gemm.gemm import engine
from hopper_gemm.ops.block.feed_forward import feed_forward
from hopper_gemm.ops.block.parts import Ending, Layer
from hopper_gemm.ops.pytorch.pipelining import NODE_DROPPER
from tests.helpers import BF16, E4M3, FP32, assert_same, exact, integers, operands, with_gradients
from tests.ops.operands import BATCHES

CONFIG = hg.Config(cluster=2)

# Functions of x (M, K), w (N, K) and a bias (N,).
CALLS = {
    "matmul": lambda x, w, c: hg.transpose(hg.matmul(x, w.T, config=CONFIG)).T + c,
    "epilogue": lambda x, w, c: hg.matmul(x, w.T, epilogue=ep.Bias(c) >> ep.Scale(2) >> ep.Relu()),
    "addmm": lambda x, w, c: hg.addmm(c, x, w.T, beta=2),
    "linear": lambda x, w, c: hg.linear(x, w, c),
    "activation": lambda x, w, c: hg.linear(x, w, c, activation="relu"),
    "mlp": lambda x, w, c: feed_forward(x, None, [Layer(w, c)], "relu", Ending(Layer(w.T))),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def arguments(device, m=24, n=32, k=40, dtype=BF16):
    return [integers(*shape, device=device, dtype=dtype) for shape in [(m, k), (n, k), (n,)]]


def assert_all_same(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize(("a_shape", "b_shape"), BATCHES)
def test_gradients(device, a_shape, b_shape):
    pair = [integers(*shape, device=device) for shape in (a_shape, b_shape)]
    wanted = with_gradients(torch.matmul, pair, torch.float64)
    assert_all_same(with_gradients(hg.matmul, pair), [x.to(BF16) for x in wanted])


@pytest.mark.cardless
@pytest.mark.parametrize("name", ["addmm", "linear", "packed", "grouped_mm"])
def test_a_bias_has_a_gradient_through_a_result_in_fp8(name):
    x, w, c = arguments("cpu")
    offs, packed = torch.tensor([len(x)], dtype=torch.int32), hg.quantize_weight(w, "int4")
    call = {
        "addmm": functools.partial(hg.addmm, c.requires_grad_(), x, w.T),
        "linear": functools.partial(hg.linear, x, w, c),
        "packed": functools.partial(hg.linear, x, packed, c),
        "grouped_mm": functools.partial(hg.grouped_mm, x, w.T[None], offs=offs, bias=c[None]),
    }[name]
    [grad] = torch.autograd.grad(call(out_dtype=E4M3).float().sum(), c)
    assert_same(grad, torch.full_like(c, len(x)))


def test_second_derivatives(device):
    def penalty(multiply, dtype):
        torch.manual_seed(0)
        a, b = (x.to(dtype).requires_grad_() for x in operands(8, 16, 24, device=device))
        [grad] = torch.autograd.grad(multiply(a, b).square().sum(), a, create_graph=True)
        return torch.autograd.grad(grad.sum(), b)[0]

    assert_same(penalty(hg.matmul, FP32), penalty(torch.matmul, torch.float64).float())


@pytest.mark.cardless
@pytest.mark.parametrize("name", ["matmul", "epilogue", "addmm", "linear", "activation", "packed"])
def test_forward_mode_is_an_error_and_never_a_derivative_of_zero(name):
    x, w, c = arguments("cpu")
    call = CALLS.get(name, lambda x, w, c: hg.linear(x, hg.quantize_weight(w, "int4"), c))
    with pytest.raises(NotImplementedError, match=r"forward.mode"):
        torch.func.jvp(lambda x: call(x, w, c), (x,), (x,))
    with forward_ad.dual_level():
        with pytest.raises(NotImplementedError, match=r"forward.mode"):
            call(forward_ad.make_dual(x, x), w, c)
        without_tangents = call(x, w, c)
    assert_same(without_tangents, call(x, w, c))


@every_call
def test_autocast(device, call):
    x, w, c = arguments(device)
    want = call(x, w, c)
    for requires_grad in (False, True):
        wide = w.float().requires_grad_(requires_grad)
        with torch.autocast(device, BF16):
            result = call(x, wide, c)
        assert_same(result, want)
    result.sum().backward()
    assert wide.grad.dtype == FP32


def test_autocast_keeps_a_weights_cast_for_one_region(device, monkeypatch):
    monkeypatch.delitem(sys.modules, NODE_DROPPER, raising=False)  # it would add a node
    x, w, _ = arguments(device, dtype=FP32)
    x.requires_grad_(), w.requires_grad_()

    def cast():
        result = hg.linear(x, w)
        return result.grad_fn.saved_tensors[1]

    with torch.autocast(device, BF16):
        with torch.no_grad():
            hg.linear(x, w)
        first = cast()
        assert first.requires_grad and cast() is first
        w.detach().add_(1)
        assert_same(cast(), w.to(BF16))
    w.data.neg_()  # which leaves no trace in its version
    with torch.autocast(device, BF16):
        assert_same(cast(), w.to(BF16))
    with torch.autocast(device, BF16, cache_enabled=False):
        assert cast() is not cast()


def test_the_public_operators_are_those_that_multiply_in_forward():
    ours = {x.default for x in flop_registry if str(x).startswith("hopper_gemm.")}
    assert {x for x in ours if "gradient" not in x.name()} == hg.MATMUL_OPS


@pytest.mark.parametrize("compiled", [False, True])
def test_an_mlps_epilogue_sums_its_first_bias_gradient(compiled):
    call = torch.compile(CALLS["mlp"], backend="aot_eager") if compiled else CALLS["mlp"]
    x, w, c = (x.requires_grad_() for x in arguments("cpu", dtype=FP32))
    result, upstream = call(x, w, c), integers(24, 40, device="cpu", dtype=FP32)
    with torch.profiler.profile() as profile:
        result.backward(upstream)
    assert_same(c.grad, (upstream @ w.T * (x @ w.T + c > 0)).sum(0))
    assert sum(x.name == "aten::sum" for x in profile.events()) == 1  # the epilogue's reference


@every_call
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, call, reentrant):
    tensors = arguments(device)
    plain, checkpointed = ([x.clone().requires_grad_() for x in tensors] for _ in range(2))
    call(*plain).sum().backward()
    checkpoint(call, *checkpointed, use_reentrant=reentrant).sum().backward()
    assert_all_same([x.grad for x in checkpointed], [x.grad for x in plain])


@every_call
def test_backward_twice(device, call):
    leaves = [x.requires_grad_() for x in arguments(device)]
    loss = call(*leaves).sum()
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    assert_all_same(torch.autograd.grad(loss, leaves), first)


@every_call
def test_a_gradient_of_zeros_without_memory(device, monkeypatch, call):
    """Autograd makes those for `sgn`, and a kernel must not be handed their null address."""
    leaves = [x.requires_grad_() for x in arguments(device)]
    loss, run = call(*leaves).sgn().sum(), engine.run

    def checked(request):
        assert request.a.data.data_ptr() and request.b.data.data_ptr()
        return run(request)

    monkeypatch.setattr(engine, "run", checked)
    assert not any(grad.any() for grad in torch.autograd.grad(loss, leaves))


@every_call
def test_what_a_saved_tensor_hook_keeps_is_not_overwritten(call):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: kept.append((x, x.clone())) or x, lambda x: x
    ):
        loss = call(*(x.requires_grad_() for x in arguments("cpu"))).sum()
    loss.backward()
    assert kept and all(torch.equal(*pair) for pair in kept)


@pytest.mark.parametrize(
    ("name", "products"), (dict.fromkeys(CALLS, 3) | {"epilogue": 4, "mlp": 6}).items()
)
def test_flops_are_counted(name, products):
    with FlopCounterMode(display=False) as counter:
        with_gradients(CALLS[name], arguments("cpu"))
    assert counter.get_total_flops() == products * 2 * 24 * 32 * 40


@every_call
def test_inference_mode(device, call):
    tensors = arguments(device)
    want = call(*tensors)
    with torch.inference_mode():
        assert_same(call(*(x.clone() for x in tensors)), want)


def test_an_operator_takes_its_shortcut_only_where_nothing_else_has_work(device):
    def matmul(a, b):
        return torch.ops.hopper_gemm.matmul.default(a, b, None, "", "")

    a, b = operands(24, 32, 40, device=device)
    assert_same(matmul(a, b), exact(a, b))
    assert_same(matmul(a._neg_view(), b), exact(-a, b))
    with FlopCounterMode(display=False) as counter:
        matmul(a, b)
    assert counter.get_total_flops() == 2 * 24 * 32 * 40
    matmul(a.requires_grad_(), b).sum().backward()
    assert_same(a.grad, b.sum(1).expand(24, 40))


def test_out_in_inference_mode(device):
    with torch.inference_mode():
        a, b = operands(24, 32, 40, device=device)
        assert_same(hg.matmul(a, b, out=hg.matmul(a, -b)), exact(a, b))


@pytest.mark.gpu
@every_call
def test_forward_and_backward_in_a_graph(call):
    leaves = [x.requires_grad_() for x in arguments("cuda")]

    def step():
        result = call(*leaves)
        return result.detach(), *torch.autograd.grad(result.sum(), leaves)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    leaves[0].data.neg_()
    graph.replay()
    assert_all_same(captured, step())


@pytest.mark.gpu
@every_call
def test_no_cublas_kernel_runs(call):
    tensors = arguments("cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with_gradients(call, tensors)
    operators = {event.name.removeprefix("aten::") for event in profile.events()}
    assert "to" in operators and not operators & {"mm", "addmm", "bmm", "mv", "dot", "matmul"}


@every_call
def test_compiles_whole_and_once_for_all_sizes(device, call):
    torch._dynamo.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=backend)
    for index, sizes in enumerate([(24, 32, 40), (56, 48, 16)]):
        tensors = arguments(device, *sizes)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = with_gradients(compiled, tensors)
        torch.testing.assert_close(got, with_gradients(call, tensors), rtol=2**-7, atol=0)


def test_out_compiles_too(device):
    a, b = operands(24, 32, 40, device=device)
    out = a.new_empty(24, 32)
    torch.compile(hg.matmul, fullgraph=True, backend="aot_eager")(a, b, out=out)
    assert_same(out, exact(a, b))


OPERATORS = {
    "matmul": lambda new: (new(24, 40), new(9, 40).mT, FP32, "", ""),
    "matmul batched": lambda new: (new(2, 1, 16, 8).mT, new(3, 16, 8), None, "", ""),
    "transpose": lambda new: (new(2, 24, 40),),
    "addmm": lambda new: (new(32), new(24, 40), new(32, 40).T, None, 2.0, 0.5, ""),
    "linear": lambda new: (new(2, 24, 40), new(32, 40), new(32), None, None, ""),
    "activated_linear": lambda new: (
        *(new(24, 40), new(32, 40), new(32, 40), new(64)),
        *(None, None, "swiglu", True, ""),
    ),
    "fused": lambda new: (
        *(new(24, 40), new(32, 40).T, None, [new(32)], []),
        *(None, key_of(ep.Bias, ep.RowSum), [], "", False),
    ),
    "quantize": lambda new: (new(200, 136).detach(), 1, 128, "float8_e4m3fn", True),
    "projection": lambda new: (
        [new(24, 40).detach(), new(24, 8).detach()],
        [new(*shape).detach() for shape in [(40, 32), (8, 32)]],
        [new(24, 32).detach() for _ in range(2)],
        *(key_of(ep.SwiGLUGrad), [], None, "", True),
    ),
    "map_rows": lambda new: (new(3, 24, 40).detach(), [], key_of(ep.ColumnSum), [], FP32),
    "rms_norm": lambda new: (new(3, 24, 40), new(40), 1e-5, 0.0, BF16),
    "rope": lambda new: (new(3, 24, 32), new(24, 32).detach(), new(24, 32).detach(), 16),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(device, name):
    def new(*shape):
        return integers(*shape, device=device).requires_grad_()

    operator = getattr(torch.ops.hopper_gemm, name.split()[0])
    assert set(torch.library.opcheck(operator, OPERATORS[name](new)).values()) == {"SUCCESS"}
