import pytest
import torch

import hopper_gemm as hg
from hopper_gemm.plan.card import H100
from hopper_gemm.runtime.rehearsal import rehearsing
from tests.helpers import BF16, assert_same, integers, with_gradients
from tests.ops.packed.random_weights import INT4, MXFP4, random_weight


def new_layer(device, kind, tokens, experts=5, width=264, hidden=96):
    """Its first product is exact, so any order of the sums gives the same hidden values."""
    gate_up = random_weight(kind, experts, 2 * hidden, width, device=device, exact=True)
    down = random_weight(kind, experts, width, hidden, device=device)
    x, ids = (
        integers(tokens, width, device=device) / 16,
        torch.randint(-1, experts, (tokens, 2), device=device),
    )
    return x, gate_up, down, ids, torch.rand(tokens, 2, device=device)


@pytest.mark.parametrize("tokens", [1, 40, 700])
@pytest.mark.parametrize("kind", [INT4, MXFP4], ids=str)
def test_it_is_the_layer_of_the_dequantised_experts(device, kind, tokens):
    x, gate_up, down, *choices = new_layer(device, kind, tokens)
    want = hg.moe(x, gate_up.dequantize(), down.dequantize(), *choices)
    assert want.any() or tokens == 1
    assert_same(hg.moe(x, gate_up, down, *choices), want)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_gradients_of_all_but_the_experts(device, interleaved):
    x, gate_up, down, ids, weights = new_layer(device, MXFP4, 9)
    tensors = x, weights, integers(5, 192, device=device), integers(5, 264, device=device)

    def results(*experts, wrap=lambda function: function):
        def layer(x, weights, first, second):
            options = {"gate_up_bias": first, "down_bias": second, "interleaved": interleaved}
            return hg.moe(x, *experts, ids, weights, activation="clamped_swiglu", **options)

        return with_gradients(wrap(layer), tensors)

    want = results(gate_up.dequantize(), down.dequantize())
    assert_same(results(gate_up, down), want)
    assert_same(
        results(gate_up, down, wrap=torch.compile(fullgraph=True, backend="aot_eager")), want
    )


def test_decoding_takes_four_launches_and_dequantises_nothing():
    layer = new_layer("meta", INT4, 1, experts=128, width=2048, hidden=768)
    with rehearsing(H100) as kernels:
        hg.moe(*layer)
    assert [kernel.name.split("_")[0] for kernel in kernels] == ["sort", "gemm", "gemm", "sum"]


def test_bad_arguments_are_named(device):
    x, gate_up, down, *choices = new_layer(device, INT4, 3)
    with pytest.raises(TypeError, match="Pack both, or neither"):
        hg.moe(x, gate_up, down.dequantize(), *choices)
    with pytest.raises(ValueError, match="Drop float8"):
        hg.moe(x, gate_up, down, *choices, float8=True)
    with pytest.raises(RuntimeError, match=r"down is \(5, 192, 264\)"):
        hg.moe(x, gate_up, gate_up, *choices)
    with pytest.raises(RuntimeError, match="x is on meta and gate_up is on"):
        hg.moe(x.to("meta", BF16), gate_up, down, *choices)
