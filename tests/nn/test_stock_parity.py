"""What works on a stock model works on the converted one: the same numbers, at no greater cost.

A case takes a model, its input, and `convert` or a function that does nothing. It returns tensors.
"""

import copy
import functools
import inspect
import io
import tempfile

import accelerate
import peft
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import hopper_gemm as hg
from hopper_gemm.gemm import engine
from tests.helpers import BF16, torchscript
from tests.nn.models import small

WIDTH = 64
CASES = {}
FUSED = {hg.epilogues.SwiGLU, hg.epilogues.GeluTanh}


class Flops(TorchDispatchMode):
    """Counts as `FlopCounterMode` does, but without its hooks, under which no MLP is fused."""

    def __init__(self):
        super().__init__()
        self.total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        formula = flop_registry.get(operator.overloadpacket)
        if formula and not any(getattr(x, "is_nested", False) for x in args):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        return result


def case(runs, *variants, counted=True):
    """`runs` is what the converted model must use: "fused" MLPs, our "layers", or "pytorch"."""

    def register(function):
        for variant in variants or [None]:
            name = function.__name__ + (f"-{variant}" if variants else "")
            bound = functools.partial(function, variant) if variants else function
            CASES[name] = bound, runs, counted
        return function

    return register


def build(kind, device):
    """A model whose last operation is a GEMM, and an input for it."""
    torch.manual_seed(0)
    whole = small(kind)
    mlp = whole.model.layers[0].mlp if kind == "llama" else whole.transformer.h[0].mlp
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), mlp).to(device)
    return model, torch.randn(2, 48, WIDTH, device=device, requires_grad=True)


def inner(model):
    """The MLP's first layer."""
    return next(model[1].children())


def trained(model, x, result=None):
    result = model(x) if result is None else result
    result.square().sum().backward()
    return [
        result,
        x.grad,
        *(p.grad for _, p in sorted(model.named_parameters()) if p.requires_grad),
    ]


@case("fused")
def ordinary(model, x, convert):
    return trained(convert(model), x)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            if function is torch.Tensor.detach:  # which makes a parameter
                return result.as_subclass(cls)
            return 2 * result if function in (functional.linear, torch.addmm) else result


@case("layers", "weight", "bias")
def subclass(name, model, x, convert):
    layer = inner(convert(model))
    values = layer.weight if name == "weight" else x.new_ones(layer(x).shape[-1])
    setattr(layer, name, nn.Parameter(values.detach().as_subclass(Doubling)))
    return trained(model, x)


@case("fused")
def subclass_input(model, x, convert):
    return trained(model, x, convert(model)(x.as_subclass(Doubling)))


@case("pytorch")
def function_mode(model, x, convert):
    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result / 2 if function in (functional.linear, torch.addmm) else result

    with Halving():
        return trained(convert(model), x)


@case("fused")
def default_device(model, x, convert):
    with torch.device(x.device):
        return trained(convert(model), x)


@case("pytorch", "jagged", "strided", counted=False)
def nested(layout, model, x, convert):
    if not hasattr(model[1], "gate_proj"):
        model = model[:1]  # Conv1D takes none
    batch = torch.nested.as_nested_tensor([x[0], x[1, :7]], layout=getattr(torch, layout))
    return trained(model, x, torch.nested.to_padded_tensor(convert(model)(batch), 0))


@case("fused", counted=False)
def sparse(model, x, convert):
    return trained(model, x, convert(model)(x[0].relu().to_sparse()))


@case("pytorch")
def float64(model, x, convert):
    return trained(model, x, convert(model).double()(x.double()))


@case("pytorch")
def complex64(model, x, convert):
    layer = convert(model)[0]
    layer.weight = nn.Parameter(layer.weight.detach() * (1 + 2j))
    return trained(layer, x, layer(x * 1j).abs())


REPARAMETRIZATIONS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,  # which changes at each read of the weight
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@case("layers", *REPARAMETRIZATIONS)
def reparametrized(name, model, x, convert):
    REPARAMETRIZATIONS[name](inner(convert(model)))
    hg.nn.conversion_report(model)
    return trained(model, x)


@case("layers")
def reparametrized_first(model, x, convert):
    parametrizations.weight_norm(inner(model))
    return trained(convert(model), x)


@case("pytorch", counted=False)
def per_sample_gradients(model, x, convert):
    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample).square().sum()

    parameters = dict(convert(model).named_parameters())
    return list(torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x).values())


@case("fused")
def functional_call(model, x, convert):
    doubled = {name: 2 * p for name, p in convert(model).named_parameters()}
    return trained(model, x, torch.func.functional_call(model, doubled, x))


@case("pytorch", counted=False)
def jvp(model, x, convert):
    return list(torch.func.jvp(convert(model), (x,), (x.cos(),)))


@case("pytorch", counted=False)
def dual_numbers(model, x, convert):
    with forward_ad.dual_level():
        return list(forward_ad.unpack_dual(convert(model)(forward_ad.make_dual(x, x.cos()))))


@case("fused", counted=False)
def gradient_penalty(model, x, convert):
    result = convert(model)(x)
    [slope] = torch.autograd.grad(result.square().sum(), x, create_graph=True)
    return trained(model, x, result + 100 * slope)


@case("fused", counted=False)
def batched_gradients(model, x, convert):
    result = convert(model)(x)
    upstream = torch.stack([result, result.cos()]).detach()
    return torch.autograd.grad(result, [x, *model.parameters()], upstream, is_grads_batched=True)


TRACERS = {
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "jit": lambda model, x: torchscript().trace(model, x, check_trace=False),
    "script": lambda model, x: torchscript().script(hg.nn.revert(model)[0]),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict_export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
}


@case("pytorch", "fx", "jit", "script", counted=False)
@case("layers", "export", "strict_export", counted=False)
@case("fused", "compile", counted=False)
def traced(name, model, x, convert):
    return trained(TRACERS[name](convert(model), x), x)


@case("fused", counted=False)
def compiled_autograd(model, x, convert):
    result = convert(model)(x)
    loss, compiler = result.square().sum(), torch.compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.compiled_autograd._enable(compiler):
        return torch.autograd.grad(loss, [x, *model.parameters()])


@case("fused")
def copied(model, x, convert):
    file = io.BytesIO()
    torch.save(copy.deepcopy(convert(model)), file)
    return trained(torch.load(io.BytesIO(file.getvalue()), weights_only=False), x)


HOOKS = {
    "forward_pre": lambda module, inputs: 3 * inputs[0],
    "forward": lambda module, inputs, output: 3 * output,
    "full_backward_pre": lambda module, grads: (3 * grads[0],),
    "full_backward": lambda module, grads, _: (3 * grads[0],),
}


@case("layers", *HOOKS)
def hook(name, model, x, convert):
    getattr(inner(convert(model)), f"register_{name}_hook")(HOOKS[name])
    return trained(model, x)


@case("layers")
def global_hook(model, x, convert):
    with nn.modules.module.register_module_forward_hook(HOOKS["forward"]):
        return trained(convert(model), x)


@case("layers", "mlp", "activation")
@case(None, "layer", "function")
def patched(name, model, x, convert):
    activation = getattr(model[1], "act", None) or model[1].act_fn
    kinds = {"mlp": type(model[1]), "activation": type(activation), "layer": type(inner(model))}
    owner, attribute = (functional, "linear") if name == "function" else (kinds[name], "forward")
    original = getattr(owner, attribute)
    convert(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, attribute, functools.wraps(original)(lambda *x: 3 * original(*x)))
        return trained(model, x)


def with_lora(model, names):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=8, target_modules=names, init_lora_weights=False)
    )


@case("fused", "first", "last", "merged")
def lora(order, model, x, convert):
    model = with_lora(convert(model) if order == "last" else model, ["up_proj", "c_fc"])
    model = model if order == "last" else convert(model)
    return trained(model.merge_and_unload() if order == "merged" else model, x)


@case("layers", "first", "last")
def offloaded(order, model, x, convert):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        accelerate.disk_offload(convert(model) if order == "last" else model, folder, x.device)
        return [convert(model)(x)]


@case("fused")
def hooks_removed(model, x, convert):
    for module in model.modules():
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())
    return trained(accelerate.hooks.remove_hook_from_module(convert(model), recurse=True), x)


@case(None, "first", "last")
def torchao(order, model, x, convert):
    quantization = pytest.importorskip("torchao.quantization")
    model = convert(model) if order == "last" else model
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    with torch.no_grad():
        return [convert(model)(x)]


@case("fused", "reentrant", "mlp")
@case("layers", "layer")
def checkpointed(name, model, x, convert):
    model = convert(model)[0] if name == "layer" else convert(model)
    return trained(model, x, checkpoint.checkpoint(model, x, use_reentrant=name == "reentrant"))


@case("fused")
def selectively_checkpointed(model, x, convert):
    saved = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, *hg.MATMUL_OPS]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    # Newer releases must be told what to do under the hooks that count the saved bytes.
    known = inspect.signature(checkpoint.checkpoint).parameters
    options = {name: False for name in ["respect_saved_tensors_hooks"] if name in known}
    convert(model)
    result = checkpoint.checkpoint(
        lambda x: model(x).sin(), x, use_reentrant=False, context_fn=contexts, **options
    )
    return trained(model, x, result)


@case("fused")
def saved_on_the_cpu(model, x, convert):
    with torch.autograd.graph.save_on_cpu():
        return trained(convert(model), x)


@case("fused", "plain", "checkpointed")
def autocast(name, model, x, convert):
    call = convert(model)
    if name == "checkpointed":
        call = functools.partial(checkpoint.checkpoint, model, use_reentrant=False)
    with torch.autocast(x.device.type, BF16):
        result = sum(call(x[:, start : start + 4]) for start in range(0, 32, 4))
    return trained(model, x, result)


@case("fused")
def zero_bubble(model, x, convert):
    result = convert(model)(x).square().sum()
    _, groups = stage_backward_input([result], None, [x], model.parameters())
    # Older releases of PyTorch send all of a node's gradients to its first output.
    assert not any(any(g is not None for g in grads[1:]) for x in groups for grads in x["grads"])
    stage_backward_weight(model.parameters(), groups)
    return [x.grad, *(p.grad for p in model.parameters())]


def run(name, kind, device, convert):
    torch._dynamo.reset()
    return CASES[name][0](*build(kind, device), convert)


def costs(name, kind, device, convert):
    """The FLOPs, and the bytes of the distinct storages that are saved for backward."""
    with Flops() as flops:
        run(name, kind, device, convert)
    storages = {}

    def keep(tensor):
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        run(name, kind, device, convert)
    return flops.total, sum(storage.nbytes() for storage in storages.values())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("name", CASES)
def test_a_converted_model_does_what_the_stock_one_does(device, monkeypatch, name, kind):
    _, runs, is_counted = CASES[name]
    want = run(name, kind, device, lambda model: model)

    activations, run_request = [], engine.run

    def spy(request):
        activations.append(not FUSED.isdisjoint(request.options.recipe.pieces))
        return run_request(request)

    monkeypatch.setattr(engine, "run", spy)
    got = run(name, kind, device, hg.nn.convert)
    assert runs in (None, "fused" if any(activations) else "layers" if activations else "pytorch")
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        bound = 0.02 if name.startswith("autocast") else 1e-4
        assert (ours - theirs).norm() <= bound * theirs.norm()

    if is_counted:
        ours, theirs = (costs(name, kind, device, x) for x in (hg.nn.convert, lambda x: x))
        # Layers that share a GEMM multiply one another's adapters by zeros. At this width it shows.
        spare = 1.06 if name in ("lora-first", "lora-last") else 1
        assert 0 < ours[0] <= spare * theirs[0] and ours[1] <= theirs[1]
