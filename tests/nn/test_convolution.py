"""`Conv2d` and `Conv3d`, and `convert` on models that have convolutions."""

import copy
import functools
import itertools
import logging
import pickle

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import hopper_gemm as hg
from hopper_gemm.nn import meta_copies, warm_up
from hopper_gemm.nn.convolution import speed
from hopper_gemm.nn.report import Report
from hopper_gemm.ops.convolution import operators
from hopper_gemm.plan.card import H100
from hopper_gemm.runtime.rehearsal import rehearsing
from tests.helpers import BF16, FP16, assert_as_accurate, assert_same, error, integers, torchscript
from tests.nn import families


@pytest.fixture(autouse=True)
def narrow_layers_are_converted(monkeypatch):
    monkeypatch.setattr(speed, "_LEAST_CHANNELS", 1)


@pytest.fixture
def calls(monkeypatch):
    """The forward convolutions that reach our engine."""
    requests, new_request = [], operators.forward_request

    def spy(*arguments):
        requests.append(new_request(*arguments))
        return requests[-1]

    monkeypatch.setattr(operators, "forward_request", spy)
    return requests


def exact(layer, dtype=BF16):
    """The layer with small integers for parameters, on which all convolutions agree."""
    for parameter in layer.parameters():
        parameter.data = integers(*parameter.shape, device="cpu", dtype=dtype)
    return layer


def image(*shape, dtype=BF16):
    return integers(*shape or (2, 4, 6, 7), device="cpu", dtype=dtype)


def trained(model, x, call=None):
    """The result, and the gradients of the input and of the parameters."""
    x = x.detach().requires_grad_()
    result = (model if call is None else call)(x)
    leaves = [x, *(each for each in model.parameters() if each.requires_grad)]
    return [result.detach(), *torch.autograd.grad(result.sum(), leaves)]


def report_on(model, **options):
    return hg.nn.conversion_report(hg.nn.convert(model, **options))


class Causal(nn.Conv3d):
    """Pads the past itself, as the autoencoders of video models do."""

    def forward(self, x, frames=2):
        return super().forward(functional.pad(x, (0, 0, 0, 0, frames, 0)))


class Centred(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(x, self.weight - self.weight.mean(), self.bias)


class Doubling(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return 2 * super()._conv_forward(x, weight, bias)


@pytest.mark.parametrize("name", ["Conv2d", "Conv3d"])
def test_a_layer_has_pytorchs_arguments_and_state_dict(device, calls, name):
    options = {"padding": 1, "padding_mode": "replicate", "dtype": BF16}
    stock = exact(getattr(nn, name)(8, 8, 3, **options))
    ours = getattr(hg.nn, name)(8, 8, 3, device=device, **options)
    ours.load_state_dict(stock.state_dict())
    x = image(2, 8, *[5] * len(stock.kernel_size))
    assert_same(ours(x.to(device)).cpu(), stock.float()(x.float()).to(BF16))
    assert len(calls) == 1 and repr(ours) == repr(stock)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    "numbers",
    [{"padding": (1, 2), "stride": 2}, {"padding": "same", "dilation": (1, 2)}, {"groups": 2}],
)
def test_each_padding_mode(calls, mode, numbers):
    layers = (
        kind(4, 6, (2, 3), padding_mode=mode, **numbers) for kind in (nn.Conv2d, hg.nn.Conv2d)
    )
    stock, ours = (exact(layer, FP16) for layer in layers)
    ours.load_state_dict(stock.state_dict())
    for x in (image(dtype=FP16), image(4, 6, 7, dtype=FP16)):
        assert_same(trained(ours, x), trained(stock, x))
    assert len(calls) == 2


class Marked(torch.Tensor):
    pass


class Halving(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result / 2 if function is torch.conv2d else result


def with_function_mode(layer, x):
    with Halving():
        return layer(x)


def with_tangent(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent


def patched(owner, name):
    def run(layer, x):
        target = layer if owner is None else owner
        original = getattr(target, name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(target, name, functools.wraps(original)(lambda *x: 2 * original(*x)))
            assert not hg.nn.conversion_report(layer).convolutions
            return layer(x)

    return run


def emptied(layer, x):
    layer.weight = nn.Parameter(layer.weight[:, :0])
    return layer(x[:, :0])


LEFT_TO_PYTORCH = {
    "fp32": lambda layer, x: layer.float()(x.float()),
    "fp64 under autocast": torch.autocast("cpu")(lambda layer, x: layer.double()(x.double())),
    "meta under autocast": torch.autocast("cpu")(
        lambda layer, x: layer.to("meta", torch.float32)(x.to("meta", torch.float32)).shape
    ),
    "no channels": emptied,
    "a tensor subclass": lambda layer, x: layer(x.as_subclass(Marked)),
    "a function mode": with_function_mode,
    "vmap": lambda layer, x: torch.vmap(layer)(x),
    "forward-mode AD": with_tangent,
    "fx": lambda layer, x: torch.fx.symbolic_trace(layer)(x),
    "jit.trace": lambda layer, x: torchscript().trace(layer, x, check_trace=False)(x),
    "jit.script": lambda layer, x: torchscript().script(layer)(x),
    "a patched function": patched(functional, "conv2d"),
    "a patched forward": patched(nn.Conv2d, "forward"),
    "a patched _conv_forward": patched(nn.Conv2d, "_conv_forward"),
    "its own _conv_forward": patched(None, "_conv_forward"),
}


def changed_by(change):
    def run(layer, x):
        change(layer)
        hg.nn.conversion_report(layer)  # which must not advance a spectral norm
        return layer(x)

    return run


def exported(strict):
    return lambda layer, x: torch.export.export(layer, (x,), strict=strict).module()(x)


KEPT_ON_OURS = {
    "autocast": torch.autocast("cpu", FP16)(lambda layer, x: layer.float()(x)),
    "weight_norm": changed_by(parametrizations.weight_norm),
    "the older weight_norm": changed_by(nn.utils.weight_norm),
    "spectral_norm": changed_by(parametrizations.spectral_norm),
    "pruning": changed_by(lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    "a hook": changed_by(lambda layer: layer.register_forward_hook(lambda _, x, y: 2 * y)),
    "offloading": changed_by(lambda layer: accelerate.cpu_offload(layer, torch.device("cpu"))),
    "a later padding mode": changed_by(lambda layer: setattr(layer, "padding_mode", "circular")),
    "export": exported(False),
    "strict export": exported(True),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LEFT_TO_PYTORCH | KEPT_ON_OURS)
def test_a_converted_layer_does_what_the_stock_one_does(calls, name):
    stock, x = exact(nn.Conv2d(4, 6, 3, padding=1)), image()
    results = []
    for layer in (hg.nn.convert(copy.deepcopy(stock)), stock):
        torch.manual_seed(0)
        results.append((LEFT_TO_PYTORCH | KEPT_ON_OURS)[name](layer, x))
    torch.testing.assert_close(*results)
    assert len(calls) == (name in KEPT_ON_OURS)


def test_an_input_of_another_dtype_gets_pytorchs_error():
    with pytest.raises(RuntimeError, match="should be the same"):
        hg.nn.Conv2d(4, 6, 3, dtype=BF16)(image(dtype=FP16))


def test_what_is_left_is_reported_with_its_reason(caplog):
    left = {
        "depthwise": (nn.Conv2d(64, 64, 3, groups=64), "groups"),
        "few_inputs": (nn.Conv3d(126, 128, 1, groups=2), "groups"),
        "few_outputs": (nn.Conv2d(128, 126, 1, groups=2), "groups"),
        "far": (nn.Conv3d(64, 64, 3, dilation=8), "unfold"),
        "line": (nn.Conv1d(4, 4, 3), "a Conv1d"),
        "transposed": (nn.ConvTranspose2d(4, 4, 3), "a ConvTranspose2d"),
        "lazy": (nn.LazyConv2d(4, 3), "run the model once"),
        "centred": (Centred(4, 4, 3), "does not call super().forward"),
        "normed": (parametrizations.weight_norm(nn.Conv2d(4, 4, 3)), "before convert"),
        "named": (nn.Conv2d(4, 4, 3), "skipped"),
    }
    model = nn.ModuleDict({name: layer for name, (layer, _) in left.items()})
    classes = [type(layer) for layer in model.values()]
    model.update({"stem": nn.Conv2d(3, 4, 3), "wide": nn.Conv3d(128, 128, 1, groups=2)})
    with caplog.at_level(logging.WARNING):
        report = report_on(model.to(BF16), skip="named")
    assert [type(model[name]) for name in left] == classes
    assert report.convolutions == ["stem", "wide"] and list(report.own_convolutions) == list(left)
    assert not (report.linear or report.fused or report.skipped or report.unconverted)
    for name, (_, reason) in left.items():
        assert reason in report.own_convolutions[name] and reason in caplog.text
    assert "2 convolutions converted, 10 convolutions left to PyTorch" in caplog.text
    assert "the convolution depthwise and 2 more: its groups" in caplog.text


def test_the_report_follows_the_dtype_and_autocast():
    layer = nn.Conv2d(4, 6, 3)
    assert "autocast" in report_on(layer).own_convolutions[""]
    with torch.autocast("cpu"):
        assert hg.nn.conversion_report(layer).convolutions == [""]
    assert hg.nn.conversion_report(layer.half()).convolutions == [""]
    layer.forward = lambda x: x
    assert "replaced" in hg.nn.conversion_report(layer).own_convolutions[""]


def test_a_report_that_was_pickled_without_convolutions_opens():
    older = Report(linear=["head"])
    del vars(older)["convolutions"], vars(older)["own_convolutions"]
    assert pickle.loads(pickle.dumps(older)) == Report(linear=["head"])


def test_a_subclass_that_calls_its_base_keeps_its_code_over_ours(calls):
    stock, x = exact(Causal(4, 6, 3)), image(1, 4, 3, 4, 4)
    ours = copy.deepcopy(stock)
    assert report_on(ours).convolutions == [""] and repr(ours) == repr(stock)
    copies = ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    for layer in (*copies, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        assert_same(trained(layer, x), trained(stock, x))
    assert_same(ours(x, frames=1), stock(x, frames=1))
    assert len(calls) == 5 and all(type(hg.nn.revert(layer)) is Causal for layer in copies)


def test_a_subclass_keeps_its_own_conv_forward():
    layer, x = exact(Doubling(4, 6, 3)), image()
    want = layer(x)
    assert "_conv_forward" in report_on(layer).own_convolutions[""]
    assert_same(layer(x), want)


@pytest.mark.parametrize("converted_first", [False, True])
def test_a_lora_and_its_layer_are_both_ours(calls, converted_first):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=8, target_modules=["0"], init_lora_weights=False)
        return peft.get_peft_model(model, config, autocast_adapter_dtype=False)

    stock, x = nn.Sequential(nn.Conv2d(4, 6, 3, dtype=BF16)), image()
    ours = copy.deepcopy(stock)
    ours = adapted(hg.nn.convert(ours)) if converted_first else hg.nn.convert(adapted(ours))
    families.assert_near(trained(ours, x), trained(adapted(stock), x), 0.01)
    assert len(calls) == len(hg.nn.conversion_report(ours).convolutions) == 3
    assert not any(isinstance(part, hg.nn.Conv2d) for part in hg.nn.revert(ours).modules())


def test_revert_reaches_a_parametrized_layer_and_leaves_one_that_was_built_as_ours():
    model = hg.nn.convert(nn.Sequential(nn.Conv2d(4, 4, 1), hg.nn.Conv2d(4, 4, 1)))
    parametrizations.weight_norm(model[0])
    want = model(x := torch.randn(4, 3, 3))
    assert [isinstance(layer, hg.nn.Conv2d) for layer in hg.nn.revert(model)] == [False, True]
    assert_same(model(x), want)


def build(family):
    """A small classifier of images."""
    if family == "vit":
        return families.build("vit")
    sizes = {"hidden_sizes": [64, 128], "depths": [1, 1]}
    if family == "resnet":
        config = transformers.ResNetConfig(embedding_size=64, **sizes)
        return transformers.ResNetForImageClassification(config)
    config = transformers.ConvNextConfig(num_stages=2, layer_scale_init_value=1.0, **sizes)
    return transformers.ConvNextForImageClassification(config)


# How many convolutions each family converts, and how many it leaves.
COUNTS = {"resnet": (8, 0), "vit": (1, 0), "convnext": (2, 2)}
CPU, GPU = pytest.mark.cardless, pytest.mark.gpu


def flat_step(model):
    """All gradients as one: after a batch norm or a ReLU, the error of a single one is luck."""
    return [torch.cat([x.flatten() for x in families.step(model)[1:]])]


@pytest.mark.parametrize(
    ("device", "family", "form", "autocasts"),
    [
        *(pytest.param("cpu", x, torch.contiguous_format, False, marks=CPU) for x in COUNTS),
        *(pytest.param("cpu", x, torch.channels_last, True, marks=CPU) for x in COUNTS),
        pytest.param("cuda", "resnet", torch.channels_last, True, marks=GPU),
        pytest.param("cuda", "vit", torch.contiguous_format, False, marks=GPU),
    ],
    ids=str,
)
def test_a_training_step_is_as_accurate(calls, device, family, form, autocasts):
    stock = build(family).to(device, torch.float32 if autocasts else BF16, memory_format=form)
    ours, wide = hg.nn.convert(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    with torch.autocast(device, BF16, enabled=autocasts):
        report, steps = hg.nn.conversion_report(ours), [flat_step(ours), flat_step(stock)]
    assert_as_accurate(*steps, flat_step(wide))
    assert (len(report.convolutions), len(report.own_convolutions)) == COUNTS[family]
    assert len(calls) == len(report.convolutions)
    assert calls[0].outs[0].is_contiguous(memory_format=form)


@pytest.mark.parametrize("family", ["resnet", "vit"])
def test_a_converted_model_pickles_compiles_and_reverts(calls, family):
    torch._dynamo.reset()
    stock = build(family).to(BF16).eval()
    ours = hg.nn.convert(copy.deepcopy(stock))
    assert list(ours.state_dict()) == list(stock.state_dict())
    want, loaded = families.step(ours), pickle.loads(pickle.dumps(ours))
    compiled = torch.compile(loaded, fullgraph=True, backend="aot_eager")
    families.assert_near(families.step(loaded, compiled), want, 0.02)
    assert len(calls) == 2 * COUNTS[family][0]
    for reverted, theirs in zip(hg.nn.revert(ours).modules(), stock.modules(), strict=True):
        assert type(reverted) is type(theirs) and vars(reverted).keys() == vars(theirs).keys()


def test_a_compiled_layer_takes_images_of_any_size(device, calls):
    torch._dynamo.reset()
    layer = hg.nn.convert(exact(nn.Conv2d(8, 8, 3, padding=1)).to(device))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (image(2, 8, 6, 7).to(device), image(3, 8, 9, 5).to(device)):
        assert_same(compiled(x), layer(x))
    assert len(calls) == 4


@pytest.mark.parametrize("options", [{"float8": True}, {"weights": "int8"}], ids=str)
def test_convolutions_are_neither_in_fp8_nor_packed(options):
    model = nn.Sequential(nn.Conv2d(4, 64, 1), nn.Linear(64, 64)).to(BF16)
    weight, report = model[0].weight, report_on(model, **options)
    assert report.convolutions == ["0"] and report.float8 + report.packed == ["1"]
    assert type(model[0]) is hg.nn.Conv2d and model[0].weight is weight


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_the_warm_up_begins_with_most_of_a_resnets_kernels(memory_format):
    with torch.device("meta"):
        model = transformers.ResNetModel(transformers.ResNetConfig())
    hg.nn.convert(model.to(BF16, memory_format=memory_format))
    first = set(itertools.islice(warm_up.kernels_of(model, H100), 55))
    images = torch.empty(128, 3, 224, 224, dtype=BF16, device="meta", memory_format=memory_format)
    with rehearsing(H100) as step:
        result = model(images).last_hidden_state
        result.backward(torch.empty_like(result))
    assert len(set(step) - first) < len(set(step)) / 4


def test_the_warm_up_tells_convolutions_apart_by_their_numbers_and_format():
    def layer(kind=hg.nn.Conv2d, **numbers):
        return kind(64, 64, 1, device="meta", dtype=BF16, **numbers)

    distinct = layer(), layer(stride=2), layer().to(memory_format=torch.channels_last)
    others = layer(), layer(nn.Conv2d, stride=3), parametrizations.weight_norm(layer(stride=4))
    flat = layer(stride=5)
    flat.weight.data = flat.weight.new_empty(0)  # as ZeRO-3 leaves it between calls
    assert len(meta_copies.of_launchers(nn.ModuleList([*distinct, *others, flat]))) == len(distinct)


@pytest.mark.parametrize("name", ["stride", "padding", "dilation"])
@pytest.mark.parametrize("value", [2, (2,), [2, 2]], ids=str)
def test_one_number_may_stand_for_all_axes(calls, name, value):
    stock = exact(nn.Conv2d(4, 8, 3))
    setattr(stock, name, value)
    ours, x = hg.nn.convert(copy.deepcopy(stock)), image()
    assert_same(ours(x), stock(x))
    assert len(calls) == 1 and next(warm_up.kernels_of(ours, H100))


@pytest.mark.parametrize(
    "layer",
    [
        Causal(3, 64, (3, 3, 3), (1, 2, 2), (0, 1, 1)),
        nn.Conv2d(3, 64, 16, 16),
        nn.Conv2d(64, 64, 4, padding="same", dilation=9, padding_mode="reflect"),
        nn.Conv2d(128, 128, 3, groups=2, bias=False),
    ],
    ids=str,
)
def test_any_convolution_can_be_rehearsed(layer):
    kernels = warm_up.kernels_of(hg.nn.convert(nn.Sequential(copy.deepcopy(layer))), H100)
    assert {kernel.dtype for kernel in kernels if kernel.name.startswith("gemm")} == {"bfloat16"}


def photograph():
    """Matplotlib's portrait of Grace Hopper, in uniform, and its mirror image."""
    pyplot = pytest.importorskip("matplotlib.pyplot")
    path = f"{pyplot.matplotlib.get_data_path()}/sample_data/grace_hopper.jpg"
    pixels = torch.tensor(pyplot.imread(path)).permute(2, 0, 1)[None] / 127.5 - 1
    pixels = functional.interpolate(pixels, (224, 224), mode="bilinear", antialias=True)
    return torch.cat([pixels, pixels.flip(-1)])


@pytest.mark.cardless
@pytest.mark.parametrize(
    ("name", "count"), [("microsoft/resnet-50", 53), ("google/vit-base-patch16-224", 1)]
)
def test_a_pretrained_classifier_is_as_accurate(calls, name, count):
    try:
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    images = photograph()
    with torch.no_grad():
        truth = model(images).logits
        stock = model.to(BF16)(images.to(BF16)).logits
        ours = hg.nn.convert(model)(images.to(BF16)).logits
    labels = [model.config.id2label[index] for index in ours.argmax(-1).tolist()]
    print(f"{name}: ours {error(ours, truth):.4f}, stock {error(stock, truth):.4f}, {labels}")
    assert_as_accurate([ours], [stock], [truth])
    assert_same(ours.argmax(-1), truth.argmax(-1))
    assert len(calls) == count


@pytest.mark.parametrize(
    ("channels", "filters", "bias", "reason"),
    [
        (32, 32, False, None),
        (3, 64, False, None),
        (16, 128, True, None),
        (128, 3, True, "it has fewer than 32 output channels"),
        (16, 64, True, "it has only 16 input channels"),
        (24, 144, False, "it has only 24 input channels"),
    ],
)
def test_narrow_layers_stay_where_they_are_faster(monkeypatch, channels, filters, bias, reason):
    monkeypatch.undo()
    model = hg.nn.convert(nn.Sequential(nn.Conv2d(channels, filters, 3, bias=bias, dtype=BF16)))
    assert hg.nn.conversion_report(model).own_convolutions.get("0") == reason


@pytest.mark.parametrize("strict", [False, True])
def test_it_exports_with_a_dynamic_batch(strict):
    stock = nn.Sequential(exact(nn.Conv2d(4, 6, 3)))
    ours, batch = hg.nn.convert(copy.deepcopy(stock)), {0: torch.export.Dim("batch")}
    program = torch.export.export(ours, (image(),), dynamic_shapes=(batch,), strict=strict)
    x = image().repeat(3, 1, 1, 1)
    assert "hopper_gemm.convolution" in str(program.graph)
    assert_same(program.module()(x), stock(x))
