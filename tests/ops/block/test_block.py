"""A block's three ops, against its definition in PyTorch."""

import functools

import pytest
import torch
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import hopper_gemm as hg
from tests.helpers import BF16, FP16, FP32
from tests.ops.block.blocks import KINDS, WIDTH, defined, new_block, ours

TOKENS = 2, 75


class Case:
    """The same block and input, whose values are exact in bf16 and fp16, in any dtype."""

    def __init__(self, name, device, dtype=FP32):
        generator, self.parameters = torch.Generator().manual_seed(0), []

        def values(*shape, mean=0.0, deviation=1 / 16):
            drawn = mean + deviation * torch.randn(shape, generator=generator)
            return ((drawn.to(BF16) * 4096).round() / 4096).to(device, dtype)

        def new(*shape, **options):
            self.parameters.append(values(*shape, **options).requires_grad_())
            return self.parameters[-1]

        self.x = new(*TOKENS, WIDTH, deviation=3.0)
        self.upstream = values(*TOKENS, WIDTH)
        self.block = new_block(KINDS[name], TOKENS[1], new)

    def results(self, function):
        torch.manual_seed(1)
        result = function(self.block, self.x)
        upstream = self.upstream.to(result.dtype)
        grads = torch.autograd.grad(result, self.parameters, upstream, allow_unused=True)
        return [result.detach(), *(grad for grad in grads if grad is not None)]


def errors(got, want):
    return [
        float((x.double() - y.double()).norm() / y.double().norm())
        for x, y in zip(got, want, strict=True)
    ]


@pytest.mark.parametrize("name", KINDS)
def test_it_means_what_pytorch_computes(name):
    case = Case(name, "cpu")
    want = case.results(defined)
    assert max(errors(case.results(ours), want)) < 2e-5
    with torch.no_grad():
        torch.manual_seed(1)
        assert errors([ours(case.block, case.x)], want[:1])[0] < 2e-5


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, BF16) for name in KINDS), ("qwen3", FP16)], ids=str
)
def test_errors_are_at_most_twice_pytorchs(device, name, dtype):
    exact, case = Case(name, device).results(defined), Case(name, device, dtype)
    got = case.results(ours)
    assert all(x.dtype == dtype for x in got)
    for own, theirs in zip(errors(got, exact), errors(case.results(defined), exact), strict=True):
        assert own <= 2 * theirs


@pytest.mark.parametrize("name", ["qwen3", "lora"])
def test_under_autocast_the_stream_stays_in_fp32(device, name):
    case = Case(name, device)
    exact = case.results(defined)
    got, stock = (case.results(torch.autocast(device, BF16)(x)) for x in (ours, defined))
    assert all(x.dtype == FP32 for x in got)
    for own, theirs in zip(errors(got, exact), errors(stock, exact), strict=True):
        assert own <= 2 * theirs


@pytest.mark.parametrize("name", ["llama", "lora"])
def test_in_float8(device, name):
    exact = Case(name, device).results(defined)
    got = Case(name, device, BF16).results(functools.partial(ours, float8="row"))
    assert 0.02 < max(errors(got, exact)) < 0.2


@pytest.mark.parametrize("name", ["gemma3", "qwen2", "lora with dropout"])
def test_second_derivatives(name):
    def penalised(function):
        def run(block, x):
            result = function(block, x)
            [slope] = torch.autograd.grad(result.square().mean(), x, create_graph=True)
            return result + 1e4 * slope

        return run

    case = Case(name, "cpu")
    assert max(errors(case.results(penalised(ours)), case.results(penalised(defined)))) < 1e-4


@pytest.mark.parametrize("name", ["qwen3", "qwen2", "some lora"])
def test_it_compiles_whole_and_once_for_all_lengths(device, name):
    torch._dynamo.reset()
    case = Case(name, device, FP32 if device == "cpu" else BF16)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    bound = 2e-5 if device == "cpu" else 0.02
    assert max(errors(case.results(compiled), case.results(ours))) < bound
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(case.block, torch.cat([case.x, case.x]).detach().requires_grad_())


def counted(run):
    with FlopCounterMode(display=False) as counter:
        results = run()
    return results, counter.get_total_flops()


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
def test_a_checkpoint_recomputes_no_more_than_it_would_in_pytorch(name):
    case = Case(name, "cpu")
    (got, own), (want, theirs) = (
        counted(
            lambda x=x: case.results(
                functools.partial(checkpoint.checkpoint, x, use_reentrant=False)
            )
        )
        for x in (ours, defined)
    )
    assert max(errors(got, want)) < 2e-5 and own == theirs


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_a_split_backward_pass_repeats_no_product(name):
    def split(function):
        case = Case(name, "cpu")
        x, *weights = case.parameters
        loss = (function(case.block, x) * case.upstream).sum()
        _, groups = stage_backward_input([loss], None, [x], iter(weights))
        stage_backward_weight(iter(weights), groups)
        return [each.grad for each in case.parameters if each.grad is not None]

    (got, own), (want, theirs) = (counted(lambda x=x: split(x)) for x in (ours, defined))
    assert max(errors(got, want)) < 2e-5 and own == theirs
    assert max(errors(split(ours), want)) < 2e-5


def test_a_retained_graph_gives_the_same_gradients_twice(device):
    case = Case("llama", device, BF16)
    loss = (ours(case.block, case.x) * case.upstream).sum()
    first = torch.autograd.grad(loss, case.x, retain_graph=True)
    doubled = torch.autograd.grad(2 * loss, case.x)
    assert torch.equal(2 * first[0], doubled[0])


def test_the_mlp_saves_no_normalised_copy():
    case, storages = Case("llama", "cpu", BF16), set()

    def keep(tensor):
        if tensor.shape == (TOKENS[0] * TOKENS[1], WIDTH):
            storages.add(tensor.untyped_storage())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        ours(case.block, case.x)
    # The input and its norm, what attention gave, and the stream before the MLP.
    assert len(storages) == 4


def test_weights_that_share_a_gemm_take_their_gradients_without_a_copy():
    case = Case("llama", "cpu")
    ours(case.block, case.x).sum().backward()
    for layers in (case.block.qkv, case.block.first):
        assert len({layer.weight.grad.untyped_storage() for layer in layers}) == 1


def test_under_batch_invariant_a_tokens_bits_are_its_own(device):
    case = Case("olmo2", device, BF16)
    block = case.block._replace(norms=Case("llama", device, BF16).block.norms)
    block = block._replace(attended=block.attended._replace(norm=None))
    with hg.options(batch_invariant=True), torch.no_grad():
        many = ours(block, case.x.repeat(40, 1, 1))
        assert torch.equal(ours(block, case.x[:1, :3]), many[:1, :3])
