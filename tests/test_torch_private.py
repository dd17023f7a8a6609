"""PyTorch's private names: each does what we rely on, and only `torch_private` spells them."""

import ast
import contextlib
import re
import runpy
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from hopper_gemm import torch_private as private
from tests.helpers import BF16, E4M3, package_sources, torchscript

CHECKS = {}  # by the names that each is about


def checks(*names, marks=()):
    def register(check):
        CHECKS[names] = pytest.param(check, id=" ".join(names), marks=marks)
        return check

    return register


def leaf():
    return torch.ones(2, requires_grad=True)


def within(context):
    def run(ask):
        with context():
            ask()

    return run


def passing(ask):
    """A function of a tensor that asks on its way."""
    return lambda x: (ask(), x + 1)[1]


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


# What runs a function in the state that each of these reports.
STATES = {
    "is_any_autocast_enabled": within(lambda: torch.autocast("cpu")),
    "is_deterministic": within(deterministic),
    "is_jit_tracing": lambda ask: torchscript().trace(passing(ask), leaf(), check_trace=False),
    "has_func_transforms": lambda ask: torch.vmap(passing(ask))(leaf()),
    "count_dispatch_modes": within(lambda: FlopCounterMode(display=False)),
    "count_function_modes": within(lambda: torch.device("cpu")),
    "function_modes": within(lambda: torch.device("cpu")),
    "has_global_module_hooks": within(
        lambda: nn.modules.module.register_module_forward_hook(lambda *_: None)
    ),
}


@pytest.mark.parametrize("name", STATES)
def test_a_state_is_reported_while_it_lasts(name):
    ask, answers = getattr(private, name), []
    STATES[name](lambda: answers.append(bool(ask())))
    assert answers == [True] and not ask()


@checks("DUAL_LEVEL")
def _():
    with forward_ad.dual_level():
        assert getattr(forward_ad, private.DUAL_LEVEL) >= 0
    assert getattr(forward_ad, private.DUAL_LEVEL) < 0


@checks("FakeTensor", "FunctionalTensor")
def _():
    with FakeTensorMode():
        assert type(torch.ones(2)) is private.FakeTensor
    with FunctionalTensorMode():
        assert type(torch.ones(2)) is private.FunctionalTensor


@checks("is_view")
def _():
    assert private.is_view(leaf()[:1]) and not private.is_view(leaf())


@checks("is_zero_tensor")
def _():
    zeros = torch._efficientzerotensor(2)
    assert private.is_zero_tensor(zeros) and zeros.data_ptr() == 0
    assert not private.is_zero_tensor(torch.zeros(2))


@checks("is_batched")
def _():
    x, seen = leaf(), []
    (y := x * 2).register_hook(lambda grad: seen.append(private.is_batched(grad)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [True] and not private.is_batched(x)


@checks("version_of")
def _():
    before = private.version_of(x := torch.ones(2))
    assert private.version_of(x.add_(1)) > before


@checks("keeping_version")
def _():
    before = private.version_of(x := torch.ones(2))
    with private.keeping_version(x):
        x.add_(1)
    assert private.version_of(x) == before


@checks("WRAPPERS")
def _():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed.tensor import DeviceMesh, DTensor

    x = torch.arange(2.0)
    mesh = DeviceMesh("cpu", [0], _init_backend=False, _rank=0)
    for wrapper in (AsyncCollectiveTensor(x), DTensor.from_local(x, mesh)):
        held = getattr(wrapper, private.WRAPPERS[type(wrapper).__name__])
        assert type(held) is torch.Tensor and held.data_ptr() == x.data_ptr()


@checks("any_requires_grad")
def _():
    assert private.any_requires_grad(None, "text", [torch.ones(2), leaf()])
    assert not private.any_requires_grad(None, "text", [torch.ones(2)])


@checks("will_execute_node")
def _():
    x, seen = leaf(), []
    parts = x * 2, leaf() * 2
    total = (parts[0] * parts[1]).sum()
    total.register_hook(lambda _: seen.extend(private.will_execute_node(y.grad_fn) for y in parts))
    torch.autograd.grad(total, x)
    assert seen == [True, False]


@checks("backward_keeps_graph")
def _():
    total, seen = leaf().sum(), []
    total.register_hook(lambda _: seen.append(private.backward_keeps_graph()))
    total.backward(retain_graph=True)
    total.backward()
    assert seen == [True, False]


@checks("backward_pass_id")
def _():
    total, seen = leaf().sum(), []
    total.register_hook(lambda _: seen.append(private.backward_pass_id()))
    total.backward(retain_graph=True)
    total.backward()
    assert 0 <= seen[0] < seen[1]


@checks("release_saved_tensors")
def _():
    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(saved := x + 1)
            ctx.saved = weakref.ref(saved)
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            assert ctx.saved() is not None
            private.release_saved_tensors(ctx)
            assert ctx.saved() is None
            return grad

    Saving.apply(leaf()).sum().backward()


@checks("autocast_widens_rms_norm")
def _():
    for device in {"cpu", "cuda" if torch.cuda.is_available() else "cpu"}:
        with torch.autocast(device, BF16):
            result = nn.functional.rms_norm(torch.ones(2, dtype=BF16, device=device), (2,))
        assert (result.dtype != BF16) == (device in private.autocast_widens_rms_norm)


@checks("saved_tensor_hooks")
def _():
    with torch.autograd.graph.save_on_cpu():
        assert private.saved_tensor_hooks(True)
    assert private.saved_tensor_hooks(True) is None


@checks("bare_apply")
def _():
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 5 * grad)

    y = private.bare_apply(Doubling)(x := leaf())
    assert y.tolist() == [2, 2] and torch.autograd.grad(y.sum(), x)[0].tolist() == [5, 5]


@checks("CustomOpDef")
def _():
    from hopper_gemm.ops.matmul.fused import fused

    assert isinstance(fused, private.CustomOpDef)


@checks("DispatchKey", "KEYS_AFTER_AUTOGRAD")
def _():
    # Our operators have no kernel for this key, so the dispatcher leaves it out.
    keys = torch._C._dispatch_keys(leaf()).remove(private.DispatchKey.ADInplaceOrView)
    assert keys.has(private.DispatchKey.AutogradCPU)
    assert (keys & private.KEYS_AFTER_AUTOGRAD).highestPriorityTypeId() == private.DispatchKey.CPU


@checks("DispatchKeySet", "destroy_library")
@pytest.mark.filterwarnings("ignore:Warning only once")
def _():
    keys = private.DispatchKeySet(private.DispatchKey.CPU)
    original = torch.library.get_kernel("aten::dot", "CPU")
    library = torch.library.Library("aten", "IMPL")
    library.impl("dot", lambda x, y: -original.call_boxed(keys, x, y), "CPU")
    replaced = leaf().dot(leaf())
    private.destroy_library(library)
    assert (replaced, leaf().dot(leaf())) == (-2, 2)


@checks("hide_from_dynamo")
def _():
    def inner(x):
        return x + torch.compiler.is_compiling()

    def hidden(x):
        return inner(x) + torch.compiler.is_compiling()

    private.hide_from_dynamo(hidden)
    untraced = torch.compiler.disable(lambda x: hidden(x), recursive=False)
    assert torch.compile(lambda x: untraced(x), backend="eager")(torch.zeros(())) == 0


@checks("shorten_inductors_log")
def _():
    from torch._inductor.exc import MissingOperatorWithoutDecomp

    private.shorten_inductors_log()
    message = MissingOperatorWithoutDecomp.operator_str("op", ["ancestry"], {})
    assert "op" in message and ("ancestry" in message) == (torch.__version__ >= "2.13")


@checks("SCALED_MM")
def _():
    assert getattr(torch.ops.aten, private.SCALED_MM).overloads() == ["default", "out"]


@checks("SetKeyExcluded")
def _():
    with torch._C._AutoDispatchBelowAutograd():  # as inside an operator
        assert not (leaf() * 2).requires_grad
        with private.SetKeyExcluded(private.DispatchKey.AutogradFunctionality, False):
            assert (leaf() * 2).requires_grad


@checks("DisableTorchDispatch")
def _():
    with FakeTensorMode(), private.DisableTorchDispatch():
        assert type(torch.empty(2)) is torch.Tensor


@checks("DisableTorchFunction")
def _():
    with torch.device("meta"), private.DisableTorchFunction():
        assert torch.empty(2).is_cpu


@checks("SUBMODULES")
def _():
    layer = nn.ReLU()
    assert getattr(nn.ModuleDict({"act": layer}), private.SUBMODULES) == {"act": layer}


@checks("Moving")
def _():
    class Doubling(private.Moving, nn.Linear):
        def _before_move(self, move):
            return lambda x: move(x).double()

        def _after_move(self):
            self.seen = self.weight.dtype

    assert nn.Sequential(Doubling(1, 1)).half()[0].seen is torch.float64


@checks("CONV_FORWARD")
def _():
    for layer in (nn.Conv2d(1, 1, 1), nn.Conv3d(1, 1, 1)):
        setattr(layer, private.CONV_FORWARD, lambda *arguments: arguments)
        assert layer("input") == ("input", layer.weight, layer.bias)


@checks("Convolving")
def _():
    class Layer(private.Convolving, nn.Conv2d):
        pass

    layer, x = Layer(1, 1, (2, 3), padding="same", padding_mode="reflect"), torch.randn(1, 4, 5)
    padded = layer.padded_by_mode(x)
    assert torch.equal(nn.functional.conv2d(padded, layer.weight, layer.bias), layer(x))
    assert torch.equal(layer.convolve_in_pytorch(x, layer.weight, layer.bias), layer(x))


@checks("Serializing")
def _():
    class Counting(private.Serializing):
        def _save_extras(self, state, path):
            state[path + "count"] = 1

        def _load_extras(self, state, path, assigns):
            self.assigns = assigns
            return [] if state.pop(path + "count", 0) else [path + "count"]

    model = nn.Sequential(Counting())
    model.load_state_dict(model.state_dict(), assign=True)
    assert model[0].assigns and model.load_state_dict({}, strict=False).missing_keys == ["0.count"]


@checks("has_hooks")
def _():
    layer = nn.ReLU()
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        with getattr(layer, f"register_{kind}_hook")(lambda *_: None):
            assert private.has_hooks(layer)
        assert not private.has_hooks(layer)


@checks("forward_hooks", "only_forward_hooks")
def _():
    layer = nn.ReLU()
    layer.register_forward_hook(print)
    for kind in ("forward_pre", "full_backward_pre", "full_backward"):
        with getattr(layer, f"register_{kind}_hook")(lambda *_: None):
            assert private.only_forward_hooks(layer) == []
            assert private.forward_hooks(layer) == [print]
    assert private.only_forward_hooks(layer) == [print]


@checks("weight_and_bias")
def _():
    plain = nn.Linear(2, 2, bias=False)
    weight, bias = private.weight_and_bias(plain)
    assert weight is plain.weight and bias is None
    computed = nn.utils.parametrize.register_parametrization(plain, "weight", nn.Tanh())
    assert torch.equal(private.weight_and_bias(computed)[0], weight.tanh())


@checks("builtin_linear")
def _():
    assert private.builtin_linear is nn.functional.linear


@checks("copy_each")
def _():
    private.copy_each(targets := [torch.zeros(1), torch.zeros(2)], [torch.ones(1), torch.ones(2)])
    assert torch.cat(targets).tolist() == [1, 1, 1]


@checks("legacy_reduction")
def _():
    with pytest.warns(UserWarning, match="size_average"):
        names = [private.legacy_reduction(*x) for x in [(True, None), (False, None), (None, False)]]
    assert names == ["mean", "sum", "none"]


@checks("torch_scaled_mm", marks=pytest.mark.gpu)
def _():
    a, scale = torch.ones(16, 16, device="cuda").to(E4M3), torch.full((), 2.0, device="cuda")
    out = torch.empty(16, 16, dtype=BF16, device="cuda")
    private.torch_scaled_mm(a, a.T, scale, scale, out_dtype=BF16, out=out)
    assert (out == 64).all()


@checks("GROUPED_MM")
def _():
    assert "default" in getattr(torch.ops.aten, private.GROUPED_MM).overloads()


@checks("exchange_device", "restore_device", marks=pytest.mark.gpu)
def _():
    first, last = torch.cuda.current_device(), torch.cuda.device_count() - 1
    assert private.exchange_device(last) == first and torch.cuda.current_device() == last
    assert private.restore_device(first) == last and torch.cuda.current_device() == first


@checks("current_raw_stream", marks=pytest.mark.gpu)
def _():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_raw_stream(stream.device_index) == stream.cuda_stream != 0


@checks("empty_strided_cuda", marks=pytest.mark.gpu)
def _():
    torch.cuda.init()
    x = private.empty_strided_cuda((2, 3), (1, 8), BF16)
    assert (x.shape, x.stride(), x.dtype, x.is_cuda) == ((2, 3), (1, 8), BF16, True)


@pytest.mark.parametrize("check", CHECKS.values())
def test_a_name_does_what_we_rely_on(check):
    check()


def test_every_name_in_use_is_checked():
    used = set()
    for text in package_sources().values():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.module == private.__name__:
                used |= {alias.name for alias in node.names}
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "torch_private":
                used.add(node.attr)
    assert used == {*STATES, *(name for names in CHECKS for name in names)}


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch._C, "_is_tracing"), (forward_ad, "_current_level"), (torch.cuda, "_exchange_device")],
)
def test_a_missing_name_is_named_with_the_versions(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(ImportError, match=rf"{re.escape(torch.__version__)}.*{name}.*2\.11"):
        runpy.run_path(private.__file__)


# Named tuples', `os`'s, Accelerate's and that of `transformers`.
NOT_PYTORCHS = {"_asdict", "_fields", "_make", "_replace", "_exit", "_hf_hook", "_old_forward"}
NOT_PYTORCHS |= {"_original_forward", "_gradient_checkpointing_func", "_from_config"}
NOT_PYTORCHS |= {"_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"}
NOT_PYTORCHS |= {"_keys_to_ignore_on_load_unexpected", "_supports_sdpa", "_supports_flash_attn"}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def own_attributes(sources):
    """These modules' classes, and the attributes that they define in one, or set on `self`."""
    for node in (node for text in sources for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value) in ("self", "cls"):
                yield node.attr
        elif isinstance(node, ast.ClassDef):
            yield node.name
            for member in node.body:
                if isinstance(member, ast.FunctionDef):
                    yield member.name
                elif isinstance(member, ast.Assign):
                    yield from map(ast.unparse, member.targets)
                elif isinstance(member, ast.AnnAssign):
                    yield ast.unparse(member.target)


def private_names(source, allowed):
    """What `source` spells that is private and not `allowed`, or is private and under `torch`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch":
                    yield from filter(is_private, parts)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            if node.attr not in allowed or ast.unparse(node).startswith("torch."):
                yield node.attr
        elif isinstance(node, ast.Constant) and is_private(str(node.value)):
            if node.value not in allowed:
                yield node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "super" and node.args:
            yield "super"


def test_no_other_module_spells_a_private_name():
    sources = package_sources()
    del sources["torch_private.py"]
    allowed = {*NOT_PYTORCHS, *own_attributes(sources.values())}
    with_torch = {path: text for path, text in sources.items() if not path.startswith("plan/")}
    found = {path: set(private_names(text, allowed)) for path, text in with_torch.items()}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.DispatchKey",
        "torch.cuda._ours",
        "import torch._dynamo",
        "from torch.nn import _reduction",
        "from torch._library.custom_ops import CustomOpDef",
        "tensor._version",
        "self._forward_hooks",
        "getattr(layer, '_parameters')",
        "super(Function, function).apply",
    ],
)
def test_a_planted_private_name_is_found(source):
    assert list(private_names(source, {"_ours"}))
    assert not list(private_names("layer._ours, torch.__version__, super().forward", {"_ours"}))
