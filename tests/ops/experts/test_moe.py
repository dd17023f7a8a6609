import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import hopper_gemm as hg
from hopper_gemm import epilogues as ep
from hopper_gemm.ops.experts.routing import Routing
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.experts.routing import MOST_SORT_READS
from hopper_gemm.runtime.rehearsal import rehearsing
from tests.helpers import BF16, FORMULAS, FP16, FP32, assert_same, clamped_swiglu


def new_layer(
    device, tokens=150, experts=6, top_k=2, width=72, hidden=40, dtype=BF16, biases=False
):
    """The tensors that have gradients, by name; and the ids. The last expert is never chosen."""

    def new(*shape, scale=1.0, dtype=dtype):
        return (scale * torch.randn(shape, device=device)).to(dtype).requires_grad_()

    tensors = {
        "x": new(tokens, width),
        "gate_up": new(experts, 2 * hidden, width, scale=width**-0.5),
        "down": new(experts, width, hidden, scale=hidden**-0.5),
        "expert_weights": new(tokens, top_k, dtype=FP32),
    }
    if biases:
        tensors |= {"gate_up_bias": new(experts, 2 * hidden), "down_bias": new(experts, width)}
    return tensors, torch.randint(experts - 1, (tokens, top_k), device=device)


def expected(ids, x, gate_up, down, expert_weights, gate_up_bias=None, down_bias=None, gate=None):
    """Expert by expert, in float64."""
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(gate_up)):
        token, choice = torch.where(ids == expert)
        pre = x.double()[token] @ gate_up[expert].double().T
        pre = pre if gate_up_bias is None else pre + gate_up_bias[expert]
        rows = (gate or FORMULAS["swiglu"])(pre) @ down[expert].double().T
        rows = rows if down_bias is None else rows + down_bias[expert]
        total = total.index_add(0, token, rows * expert_weights[token, choice, None])
    return total


def with_gradients(result, tensors, grad):
    leaves = [x for x in tensors.values() if x.requires_grad]
    return [result, *torch.autograd.grad(result, leaves, grad.to(result.dtype))]


def assert_right(tensors, ids, gate=None, error=0.012, **options):
    """Each token and each expert by itself, so that one wrong row shows."""
    grad = torch.randn_like(tensors["x"])
    got = with_gradients(hg.moe(**tensors, expert_ids=ids, **options), tensors, grad)
    want = with_gradients(expected(ids, **tensors, gate=gate), tensors, grad)
    for own, exact in zip(got, want, strict=True):
        errors, norms = (x.double().flatten(1).norm(dim=1) for x in (own - exact, exact))
        assert (errors <= error * (norms + norms.mean())).all()
        assert not own[norms == 0].any()
    return got


@pytest.mark.parametrize("activation", ["swiglu", "geglu", "geglu_tanh"])
def test_the_layer_and_its_gradients(device, activation):
    assert_right(*new_layer(device), FORMULAS[activation], activation=activation)


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 1, "experts": 128, "top_k": 8, "width": 256, "hidden": 96},
        {"tokens": 1100, "experts": 3, "top_k": 2, "width": 328, "hidden": 264},
        {"tokens": 33, "top_k": 1},
        {"tokens": 33, "top_k": 5, "width": 37, "hidden": 11},
    ],
    ids=str,
)
def test_any_size(device, sizes):
    assert_right(*new_layer(device, **sizes, biases=True))


@pytest.mark.parametrize(("dtype", "error"), [(FP16, 2e-3), (FP32, 1e-5)], ids=str)
def test_the_other_dtypes(device, dtype, error):
    assert_right(*new_layer(device, dtype=dtype), error=error)


def test_gpt_oss_with_its_biases_its_clamp_and_its_layout(device):
    tensors, ids = new_layer(device, dtype=FP32, biases=True)
    for name in ("gate_up", "down"):
        tensors[name] = tensors[name].detach().mT.contiguous().mT.requires_grad_()

    def gate(pre):
        return clamped_swiglu(torch.cat([pre[:, ::2], pre[:, 1::2]], 1), 1.5, 0.75)

    activation = ep.ClampedSwiGLU(1.5, 0.75)
    got = assert_right(tensors, ids, gate, 1e-5, activation=activation, interleaved=True)
    assert [x.stride() for x in got[1:]] == [x.stride() for x in tensors.values()]
    tensors, ids = new_layer(device, biases=True)
    assert_right(tensors, ids, lambda x: clamped_swiglu(x, 1.702, 7), activation="clamped_swiglu")


@pytest.mark.parametrize("transposed", [False, True])
def test_float8(device, transposed):
    tensors, ids = new_layer(device, width=96, hidden=64, biases=True)
    if transposed:
        tensors["down"] = tensors["down"].detach().mT.contiguous().mT.requires_grad_()
    got = assert_right(tensors, ids, error=0.12, float8=True)[0]
    assert not torch.equal(got, hg.moe(**tensors, expert_ids=ids))


@pytest.mark.parametrize("share", [0.3, 1])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_dropped_choice_adds_nothing_whatever_its_weight(device, dtype, share):
    tensors, ids = new_layer(device, biases=True)
    drops = torch.rand(ids.shape, device=device) < share
    ids = ids.where(~drops, torch.randint_like(ids, 2) * 7 - 1).to(dtype)
    tensors["expert_weights"].detach()[drops] = math.nan
    assert not assert_right(tensors, ids)[4][drops].any()


@pytest.mark.parametrize("frozen", [["gate_up", "down"], ["x", "expert_weights"], ["x", "gate_up"]])
def test_some_tensors_may_be_frozen(device, frozen):
    tensors, ids = new_layer(device)
    assert_right(tensors | {name: tensors[name].detach() for name in frozen}, ids)


def test_leading_axes_and_strides(device):
    tensors, ids = new_layer(device, tokens=12)
    want = hg.moe(**tensors, expert_ids=ids)
    x, weights, ids = (
        each.T.contiguous().T.unflatten(0, (3, 4))
        for each in (tensors["x"], tensors["expert_weights"], ids)
    )
    got = hg.moe(x, tensors["gate_up"], tensors["down"], ids, weights)
    torch.testing.assert_close(got, want.view(3, 4, -1), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"top_k": 0}], ids=str)
def test_nothing_to_route(device, sizes):
    tensors, ids = new_layer(device, **sizes, biases=True)
    got = with_gradients(hg.moe(**tensors, expert_ids=ids), tensors, torch.ones_like(tensors["x"]))
    assert got[0].shape == tensors["x"].shape and not any(x.any() for x in got)


def test_backward_keeps_only_x_the_values_before_the_gate_and_the_routing(device):
    (tensors, ids), saved = new_layer(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        hg.moe(**tensors, expert_ids=ids)
    given = {x.data_ptr() for x in tensors.values()}
    shapes = [tuple(x.shape) for x in saved if x.data_ptr() not in given]
    assert shapes == [(300, 80), (7,), (300,), (150, 2)]


def test_it_compiles_whole_for_any_number_of_tokens(device):
    compiled = torch.compile(hg.moe, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, tokens in enumerate([9, 30]):
        tensors, ids = new_layer(device, tokens, biases=True)
        grad = torch.randn_like(tensors["x"])
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = [function(**tensors, expert_ids=ids) for function in (compiled, hg.moe)]
        assert_same(*(with_gradients(x, tensors, grad) for x in results))


@pytest.mark.parametrize("interleaved", [False, True])
def test_its_operators_tell_the_truth_about_their_results(device, interleaved):
    tensors, ids = new_layer(device, biases=True)
    arguments = [*tensors.values(), ids, "swiglu", 1.0, 1.0, interleaved, False, True]
    torch.library.opcheck(torch.ops.hopper_gemm.moe, arguments)


def test_autocast_checkpointing_and_the_flop_counter(device):
    tensors, ids = new_layer(device, dtype=FP32)
    with torch.autocast(device, BF16), FlopCounterMode(display=False) as counter:
        result = hg.moe(**tensors, expert_ids=ids)
        want = with_gradients(result, tensors, torch.ones_like(result))
    assert result.dtype == BF16 and counter.get_total_flops() == 18 * 300 * 72 * 40
    with torch.autocast(device, BF16):
        again = torch.utils.checkpoint.checkpoint(
            hg.moe, **tensors, expert_ids=ids, use_reentrant=False
        )
    assert_same(with_gradients(again, tensors, torch.ones_like(again)), want)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gate_up": torch.ones(6, 72, 80, dtype=BF16)}, "pass gate_up.mT"),
        ({"down": torch.ones(6, 40, 72, dtype=BF16)}, r"pass \(6, 72, 40\)"),
        ({"down": torch.ones(6, 72, 40)}, r"down.to\(x.dtype\)"),
        ({"down_bias": torch.ones(72, dtype=BF16)}, r"down_bias is \(72,\). Pass \(6, 72\)"),
        ({"expert_ids": torch.zeros(150, 2)}, "Pass torch.int64"),
        ({"expert_ids": torch.zeros(150, 3, dtype=torch.long)}, "top_k as its last size"),
        ({"expert_ids": torch.full((150, 2), 7)}, "holds 7, and there are 6 experts"),
        ({"expert_weights": None}, "expert_weights is a NoneType"),
        ({"activation": "relu"}, "Use one of 'swiglu'"),
        ({"float8": "block"}, "float8 is 'block'"),
    ],
)
def test_a_mistake_is_named(change, message):
    tensors, ids = new_layer("cpu")
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError), match=message):
        hg.moe(**tensors | {"expert_ids": ids} | change)


@pytest.mark.parametrize("float8", [False, True])
def test_every_product_that_reads_tokens_gathers_them_itself(float8):
    tensors, ids = new_layer("meta", 4096, 16, 4, 1024, 512)
    with rehearsing(H100) as kernels:
        result = hg.moe(**tensors, expert_ids=ids, float8=float8)
        result.backward(torch.empty_like(result))
    names = [kernel.name for kernel in kernels]
    assert sum("gathering" in name for name in names) == 4
    assert sum(name.startswith("gemm") for name in names) == 6
    assert not any(name.startswith(("copy", "transpose")) for name in names)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 77, 256, 257, 2049, 30001, MOST_SORT_READS // 128])
def test_the_card_routes_as_the_cpu_does(tokens):
    ids = torch.randint(-1, 41, (tokens, 4))
    assert_same([x.cpu() for x in Routing.of(ids.cuda(), 40)], list(Routing.of(ids, 40)))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [20, MOST_SORT_READS // 128])
@pytest.mark.parametrize("bad", [-2, 7, 2**16, 2**40])
def test_a_bad_id_makes_its_own_token_nan(tokens, bad):
    tensors, ids = new_layer("cuda", tokens)
    want = hg.moe(**tensors, expert_ids=ids).detach()
    ids[3, 1], want[3] = bad, math.nan
    got = hg.moe(**tensors, expert_ids=ids)
    torch.testing.assert_close(got, want, rtol=0.02, atol=0.02, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 3000])
def test_a_graph_follows_new_ids_and_the_bits_repeat(tokens):
    tensors, ids = new_layer("cuda", tokens, 16, 4, 512, 256)
    grad = torch.randn_like(tensors["x"])

    def step():
        return [
            x.detach() for x in with_gradients(hg.moe(**tensors, expert_ids=ids), tensors, grad)
        ]

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            got = step()
        for _ in range(10):
            ids.random_(-1, 17)
            graph.replay()
            assert_same(got, step())


@pytest.mark.parametrize("interleaved", [False, True])
def test_experts_without_hidden_values_give_their_bias(interleaved):
    tensors, ids = new_layer("cpu", hidden=1, biases=True)
    shapes = {"gate_up": (6, 0, 72), "down": (6, 72, 0), "gate_up_bias": (6, 0)}
    tensors |= {name: torch.ones(x, dtype=BF16, requires_grad=True) for name, x in shapes.items()}
    assert_right(tensors, ids, interleaved=interleaved)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients_and_vmap(device):
    tensors, ids = new_layer(device, 5, dtype=FP32)
    x, result = tensors["x"], hg.moe(**tensors, expert_ids=ids)
    grads = torch.randn(3, *x.shape, device=device)
    want = [torch.autograd.grad(result, x, grad, retain_graph=True)[0] for grad in grads]
    assert_same(torch.autograd.grad(result, x, grads, is_grads_batched=True)[0], torch.stack(want))
    others = {name: each.detach() for name, each in tensors.items() if name != "x"}
    mapped = torch.vmap(lambda x: hg.moe(x, **others, expert_ids=ids))(x[None])
    assert_same(torch.autograd.grad(mapped, x, grads[:1])[0], want[0])


def test_what_backward_cannot_do_is_named():
    tensors, ids = new_layer("cpu", 5)
    with pytest.raises(NotImplementedError, match='skip="experts"'):
        hg.moe(**tensors, expert_ids=ids).sum().backward(create_graph=True, inputs=[tensors["x"]])
    arguments = [*tensors.values(), None, None, ids, "swiglu", 1.0, 1.0, False, False, False]
    with pytest.raises(RuntimeError, match="traced without gradients"):
        torch.ops.hopper_gemm.moe(*arguments)[0].sum().backward()
