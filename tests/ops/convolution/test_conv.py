import contextlib
import itertools
import math

import numpy
import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import hopper_gemm as hg
from hopper_gemm.ops.convolution import conv
from hopper_gemm.ops.convolution.memory_format import is_channels_last
from hopper_gemm.plan.card import H100
from hopper_gemm.runtime.rehearsal import rehearsing
from tests.helpers import (
    BF16,
    FP16,
    assert_as_accurate,
    assert_rounded_once,
    assert_same,
    integers,
    with_gradients,
)
from tests.ops.convolution.layers import LAYERS, VIEWS, Layer, random_layer

PLAIN = LAYERS["3x3"]


@pytest.mark.parametrize("name", LAYERS)
def test_small_integers_are_exact(device, name):
    LAYERS[name].assert_exact(LAYERS[name].tensors(device))


@pytest.mark.parametrize("seed", range(40))
def test_random_geometries_are_exact(device, seed):
    layer = random_layer(seed)
    layer.assert_exact(layer.tensors(device))


def test_fp16_is_exact(device):
    PLAIN.assert_exact(PLAIN.tensors(device, FP16))


@pytest.mark.parametrize("name", ["3x3", "strided", "3 channels", "groups"])
def test_it_is_as_accurate_as_pytorch(device, name):
    layer = LAYERS[name]
    tensors = [torch.randn_like(x) for x in layer.tensors(device)]
    ours, theirs = (with_gradients(x, tensors) for x in (layer.ours, layer.theirs))
    assert_as_accurate(ours, theirs, with_gradients(layer.theirs, tensors, torch.float64))


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides_are_exact(device, view):
    x, weight, bias = PLAIN.tensors(device)
    PLAIN.assert_exact([VIEWS[view](x), VIEWS[view](weight), bias.repeat_interleave(2)[::2]])


@pytest.mark.parametrize("name", ["3x3", "strided", "pointwise", "narrow groups"])
def test_the_gradient_of_a_sum_is_exact(device, name):
    layer = LAYERS[name]
    tensors, grads = layer.tensors(device), []
    for function, dtype in ((layer.ours, BF16), (layer.theirs, torch.float64)):
        leaves = [x.detach().to(dtype).requires_grad_() for x in tensors]
        grads.append([x.to(BF16) for x in torch.autograd.grad(function(*leaves).sum(), leaves)])
    assert_same(*grads)


@pytest.mark.parametrize("trained", [0, 1, 2])
def test_each_gradient_alone_is_the_same(device, trained):
    layer = LAYERS["strided"]
    tensors = layer.tensors(device)

    def of_one(x):
        return layer.ours(*tensors[:trained], x, *tensors[trained + 1 :])

    alone = with_gradients(of_one, [tensors[trained]])[1]
    assert_same(alone, with_gradients(layer.ours, tensors)[1 + trained])


@pytest.mark.parametrize("activation", ["relu", "relu2", "gelu", "gelu_tanh", "silu"])
def test_the_activation_follows_the_bias_and_the_residual(device, activation):
    x, weight, bias = PLAIN.tensors(device)
    tensors = [x, weight / 64, bias, PLAIN.ours(x, weight.flip(0)).sign()]

    def ours(*given):
        return PLAIN.ours(*given, activation=activation)

    def theirs(*given):
        return PLAIN.theirs(*given, activation=activation)

    exact = with_gradients(theirs, tensors, torch.float64)
    assert_rounded_once(ours(*tensors), exact[0])
    assert_as_accurate(with_gradients(ours, tensors), with_gradients(theirs, tensors), exact)


@pytest.mark.parametrize("name", ["3x3", "3x3, contiguous", "odd sizes, contiguous", "3 channels"])
@pytest.mark.parametrize("kept", ["nchw", "nc..", ".c..", "..h.", "n..w", "...."])
def test_a_residual_broadcasts(device, name, kept):
    layer = LAYERS[name]
    tensors = layer.tensors(device)
    shape = [1 if x == "." else n for x, n in zip(kept, layer.ours(*tensors).shape, strict=True)]
    layer.assert_exact([*tensors, integers(*shape, device=device)])


@pytest.mark.parametrize("name", ["groups", "narrow groups", "depthwise", "3 channels", "dilated"])
def test_a_nan_reaches_only_what_it_reaches_in_the_formula(device, name):
    layer = LAYERS[name]
    x, weight, _ = layer.tensors(device)
    x[0, -1, 1, 1] = x[1, -1, 5, 4] = math.nan
    want = with_gradients(layer.theirs, [x.cpu(), weight.cpu()], torch.float64)
    assert want[0].isnan().any() and not want[0].isnan().all()
    got = with_gradients(layer.ours, [x, weight])
    assert_same([each.cpu() for each in got], [each.to(BF16) for each in want])


@pytest.mark.parametrize("name", ["3x3", "3 channels", "pointwise", "patches", "3x3x3", "tubes"])
def test_the_memory_format_is_pytorchs(device, name):
    first, last = (LAYERS[name]._replace(channels_last=x) for x in (False, True))
    for layers in itertools.product((first, last), repeat=2):
        tensors = [layer.tensors(device)[index] for index, layer in enumerate(layers)]
        result = first.ours(*tensors)
        # A pointwise weight lies alike in both formats, and its strides say which is meant.
        is_last = any(is_channels_last(x.shape, x.stride()) for x in tensors)
        assert (result.movedim(1, -1) if is_last else result).is_contiguous()
        if device == "cuda" or result.dim() == 4:  # on a CPU, it depends on the backend in 3D
            assert result.stride() == first.theirs(*tensors).stride()


def test_ambiguous_strides_are_read_as_pytorch_reads_them():
    for shape in itertools.product((1, 2), repeat=4):
        for order in itertools.permutations(range(4)):
            x = torch.empty_permuted(shape, order)
            is_last = torch._prims_common.suggest_memory_format(x) == torch.channels_last
            assert is_channels_last(shape, x.stride()) == is_last, (shape, order)


def test_an_empty_batch_gives_zero_gradients(device):
    result, *grads = with_gradients(PLAIN.ours, PLAIN._replace(input=(0, 64, 5, 5)).tensors(device))
    assert result.shape == (0, 128, 5, 5) and grads[0].shape == (0, 64, 5, 5)
    assert not grads[1].any() and not grads[2].any()
    no_rows = PLAIN._replace(input=(0, 64, 0, 5), padding=2)
    assert no_rows.ours(*no_rows.tensors(device)).shape == (0, 128, 2, 7)


@pytest.mark.parametrize("name", ["strided", "3 channels", "3D without a batch axis"])
def test_too_many_pixels_are_taken_in_parts(monkeypatch, name):
    layer = LAYERS[name]
    tensors = layer.tensors("cpu")
    residual = integers(*layer.ours(*tensors).shape, device="cpu")
    whole, calls, operator = layer.ours(*tensors, residual), [], conv.convolution
    monkeypatch.setattr(conv, "_MAX_PIXELS", 100)
    monkeypatch.setattr(conv, "_layers", {})
    monkeypatch.setattr(conv, "convolution", lambda x, *rest: calls.append(x) or operator(x, *rest))
    in_parts = layer.ours(*tensors, residual)
    assert_same(in_parts, whole)
    assert in_parts.stride() == whole.stride()
    assert len(calls) > 1 and all(x[:, 0].numel() <= 100 for x in calls)


@pytest.mark.parametrize(
    "layer",
    [
        Layer((1, 1, 50_000, 50_000), 8, (3, 3), padding=1),
        Layer((1, 1, 50_000, 50_000), 8, (1, 1), stride=50_000),
        Layer((70_000, 1, 12, 1, 201), 3, (7, 1, 3), (1, 2, 1), (1, 20, 20), (1, 12, 1)),
    ],
)
def test_layers_past_tmas_count_of_pixels_can_be_planned(layer):
    with rehearsing(H100) as kernels:
        result = layer.ours(*(x.requires_grad_() for x in layer.tensors("meta")))
        result.backward(result.detach())
    assert sum(kernel.name.startswith("gemm") for kernel in kernels) >= 3


@pytest.mark.gpu
def test_a_batch_of_70000():
    for channels_last in (True, False):
        layer = Layer((70_000, 8, 3, 3), 8, (2, 2), channels_last=channels_last)
        x, weight, _ = layer.tensors("cuda")
        got = with_gradients(layer.ours, [x, weight])
        want = with_gradients(layer.theirs, [x.cpu(), weight.cpu()], torch.float64)
        assert_same([each.cpu() for each in got], [each.to(BF16) for each in want])


@pytest.mark.gpu
def test_an_image_past_2_to_the_31_elements():
    layer, side = Layer((1, 64, 8, 5800), 64, (3, 3), padding=1), 5800
    strip, weight, _ = layer.tensors("cuda")
    x = torch.zeros(1, side, side, 64, dtype=BF16, device="cuda").movedim(-1, 1)
    assert x.numel() > 2**31
    strip[:, :, :2] = 0  # so that the rows above it stay zero
    x[:, :, -8:] = strip
    result = layer.ours(x.requires_grad_(), weight.requires_grad_())
    got = [result, *torch.autograd.grad(result, [x, weight], x)]
    leaves = [each.detach().double().requires_grad_() for each in (strip, weight)]
    exact = layer.theirs(*leaves)
    want = [x.round().to(BF16) for x in (exact, *torch.autograd.grad(exact, leaves, leaves[0]))]
    assert_same([got[0][:, :, -8:], got[1][:, :, -8:], got[2]], want)
    assert not got[0][:, :, :-8].any() and not got[1][:, :, :-8].any()


@pytest.mark.gpu
def test_the_fast_path_allocates_only_its_results_and_a_workspace():
    layer = Layer((16, 128, 128, 128), 128, (3, 3), 2, 1)
    x, weight, bias = layer.tensors("cuda")
    leaves = [x.requires_grad_(), weight.requires_grad_()]
    grad = torch.ones_like(layer.ours(*leaves, bias))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = layer.ours(*leaves, bias)
    held = [result, *torch.autograd.grad(result, leaves, grad)]
    extra = torch.cuda.max_memory_allocated() - before - sum(each.nbytes for each in held)
    assert extra < x.nbytes / 2


@pytest.mark.gpu
def test_the_bits_repeat_also_in_a_graph():
    layer = Layer((32, 64, 28, 28), 64, (3, 3), 2, 1)
    x, weight = (torch.randn_like(each).requires_grad_() for each in layer.tensors("cuda")[:2])

    def step():
        result = layer.ours(x, weight)
        return [result.detach(), *torch.autograd.grad(result, [x, weight], result)]

    want, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step()
    for _ in range(3):
        graph.replay()
        assert_same(got, want)


@pytest.mark.parametrize("name", ["strided", "3 channels"])
def test_second_derivatives_are_pytorchs(device, name):
    layer = LAYERS[name]
    tensors = [torch.randn_like(x) / 8 for x in layer.tensors(device)[:2]]

    def penalty(function):
        def of(*leaves):
            grads = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
            return torch.cat([x.flatten() for x in grads])

        return of

    ours, theirs = (with_gradients(penalty(x), tensors) for x in (layer.ours, layer.theirs))
    assert_as_accurate(ours, theirs, with_gradients(penalty(layer.theirs), tensors, torch.float64))


def test_autocast_narrows_every_tensor(device):
    tensors = PLAIN.tensors(device)
    tensors.append(PLAIN.ours(*tensors))
    with torch.autocast(device, BF16):
        got = with_gradients(PLAIN.ours, tensors, torch.float32)
    assert [x.dtype for x in got] == [BF16] + [torch.float32] * 4
    assert_same([x.to(BF16) for x in got], with_gradients(PLAIN.ours, tensors))


@pytest.mark.parametrize("name", ["strided", "3 channels", "patches", "3x3x3, contiguous"])
def test_it_compiles_once_for_every_size(device, name):
    layer = LAYERS[name]
    torch.compiler.reset()

    def eager(*tensors):
        return layer.ours(*tensors, activation="relu")

    compiled = torch.compile(eager, fullgraph=True, dynamic=True, backend="aot_eager")
    for images in (5, 11):
        tensors = layer._replace(input=(images, *layer.input[1:])).tensors(device)
        with torch.compiler.set_stance("fail_on_recompile" if images > 5 else "default"):
            got, want = with_gradients(compiled, tensors), with_gradients(eager, tensors)
        assert_same(got, want)
        assert got[0].stride() == want[0].stride()


def test_a_batch_may_depend_on_data():
    tensors = PLAIN.tensors("cpu")
    torch._dynamo.decorators.mark_unbacked(tensors[0], 0)
    compiled = torch.compile(PLAIN.ours, fullgraph=True, backend="aot_eager")
    assert_same(compiled(*tensors), PLAIN.ours(*tensors))


def test_an_activation_trains_where_its_need_of_gradients_was_hidden():
    def plain(x, weight):
        return PLAIN.ours(x, weight, activation="relu")

    def mapped(x, weight):
        return torch.vmap(plain, (0, None))(x[None], weight.detach())[0] + 0 * weight.sum()

    tensors = PLAIN.tensors("cpu")[:2]
    assert_same(with_gradients(mapped, tensors)[:2], with_gradients(plain, tensors)[:2])


def test_any_integer_is_a_size():
    x, weight, _ = PLAIN.tensors("cpu")
    want = hg.conv2d(x, weight, None, 2, 1)
    assert_same(hg.conv2d(x, weight, None, [numpy.int64(2)], (torch.tensor(1), 1)), want)


def test_the_operators_pass_opcheck(device):
    x, weight, bias = (each.requires_grad_() for each in PLAIN.tensors(device))
    layer, operators = ([2, 1], [1, 1], [1, 0], [1, 1], 1, True), torch.ops.hopper_gemm
    arguments = x, weight, bias, None, *layer, "relu", True
    torch.library.opcheck(operators.convolution, arguments)
    grad = operators.convolution(*arguments)[0].detach().sign()
    torch.library.opcheck(
        operators.convolution_gradients, (grad, x, weight, x.shape, weight.shape, *layer)
    )


@pytest.mark.parametrize("name", ["strided", "3x3x3", "3 channels"])
def test_flops_are_counted_as_pytorch_counts_them(name):
    layer, counts = LAYERS[name], []
    for function in (layer.ours, layer.theirs):
        with FlopCounterMode(display=False) as counter:
            with_gradients(function, layer.tensors("cpu"))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def new(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


# Each changes a sound call, and has the word that the message must hold.
MISTAKES = [
    ({"input": [1.0]}, "input"),
    ({"input": new(8, 5)}, "input"),
    ({"input": new(2, 2, 8, 5, 5)}, "input"),
    ({"input": new(2, 7, 5, 5)}, "8 channels"),
    ({"input": new(2, 8, 2, 5)}, "padding"),
    ({"input": new(2, 8, 0, 5), "padding": 3}, "input"),
    ({"weight": None}, "weight"),
    ({"weight": new(4, 8, 3)}, "weight"),
    ({"weight": new(0, 8, 3, 3)}, "weight"),
    ({"weight": new(4, 8, 0, 3)}, "weight"),
    ({"weight": new(4, 8, 3, 3, dtype=FP16)}, "weight"),
    ({"bias": 1.0}, "bias"),
    ({"bias": new(5)}, "bias"),
    ({"bias": new(1, 4)}, "bias"),
    ({"bias": new(4, dtype=torch.float32)}, "bias"),
    ({"stride": 0}, "stride"),
    ({"stride": 1.5}, "stride"),
    ({"stride": (1, 1, 1)}, "stride"),
    ({"padding": -1}, "padding"),
    ({"padding": None}, "padding"),
    ({"padding": "full"}, "padding"),
    ({"padding": "same", "stride": 2}, "stride"),
    ({"dilation": 0}, "dilation"),
    ({"dilation": 3}, "kernel"),
    ({"groups": 0}, "groups"),
    ({"groups": 3}, "groups"),
    ({"groups": 2}, "groups"),
    ({"groups": 1.0}, "groups"),
]
SOUND = {"input": new(2, 8, 5, 5), "weight": new(4, 8, 3, 3)}


@pytest.mark.parametrize(("change", "word"), MISTAKES)
def test_a_mistake_gets_pytorchs_kind_of_error(change, word):
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        functional.conv2d(**SOUND | change)
    with pytest.raises(theirs.type, match=word):
        hg.conv2d(**SOUND | change)


@pytest.mark.parametrize(
    ("change", "error", "word"),
    [
        ({name: x.float() for name, x in SOUND.items()}, NotImplementedError, "autocast"),
        ({"input": SOUND["input"].to_sparse()}, NotImplementedError, "dense"),
        ({"activation": "swiglu"}, ValueError, "silu"),
        ({"residual": 1}, TypeError, "residual"),
        ({"residual": new(2, 4, 5, 5)}, RuntimeError, "residual"),
        ({"residual": new(2, 4, 3, 3, dtype=FP16)}, RuntimeError, "residual"),
    ],
)
def test_what_it_cannot_do_is_named(change, error, word):
    with pytest.raises(error, match=word):
        hg.conv2d(**SOUND | change)


def test_only_a_plain_convolution_has_second_derivatives():
    x, weight = (each.clone().requires_grad_() for each in SOUND.values())
    for activation in (None, "relu"):
        with pytest.raises(NotImplementedError) if activation else contextlib.nullcontext():
            total = hg.conv2d(x, weight, activation=activation).sum()
            assert torch.autograd.grad(total, x, create_graph=True)[0].requires_grad
