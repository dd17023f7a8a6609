"""The losses written out in float64, and how close ours must come."""

import torch
from torch.nn import functional

from tests.helpers import BF16, FP16, FP32, error

IGNORED = -100
GRADIENT_ERROR = {BF16: 4e-3, FP16: 1e-3, FP32: 1e-4}


def targets(shape, vocab, device, ignores=True):
    target = torch.randint(vocab, shape, device=device)
    flat = target.view(-1)
    flat[:1], flat[-1:] = 0, vocab - 1
    if ignores:
        flat[1:-1:7] = IGNORED
    return target


def layer(tokens, vocab, width, device, dtype=BF16):
    """The logits have a deviation of 2."""
    x = torch.randn(tokens, width, device=device).to(dtype)
    weight = (torch.randn(vocab, width, device=device) * 2 * width**-0.5).to(dtype)
    return x, weight, targets((tokens,), vocab, device)


def exact_linear_loss(
    x,
    linear_weight,
    target,
    linear_bias=None,
    weight=None,
    reduction="mean",
    label_smoothing=0.0,
    token_weight=None,
    softcap=None,
    temperature=1.0,
    z_loss=0.0,
    return_log_probs=False,
    return_entropy=False,
    return_argmax=False,
    workspace_bytes=None,
):
    logits = functional.linear(x, linear_weight, linear_bias)
    logits = (softcap * (logits / softcap).tanh() if softcap else logits) / temperature
    weight, counts = weight if weight is None else weight.double(), target != IGNORED
    options = {"reduction": "none", "label_smoothing": label_smoothing}
    losses = functional.cross_entropy(logits, target, weight, **options)
    shares = counts.double() * (1 if weight is None else weight[target.clamp(min=0)])
    losses = losses + z_loss * shares * logits.logsumexp(1).square()
    if token_weight is not None:
        losses, shares = losses * token_weight, shares * token_weight
    results = [
        {"none": losses, "sum": losses.sum(), "mean": losses.sum() / shares.sum()}[reduction]
    ]
    if return_log_probs:
        results.append(-functional.cross_entropy(logits, target, reduction="none"))
    if return_entropy:
        logarithms = logits.log_softmax(1).clamp(min=-1e4)
        results.append(-(logarithms.exp() * logarithms).sum(1))
    if return_argmax:
        results.append(logits.argmax(1))
    return tuple(results) if len(results) > 1 else results[0]


def results_and_gradients(function, leaves):
    """Each result gets an upstream gradient that differs from token to token."""
    results = function(*leaves)
    results = list(results) if isinstance(results, tuple) else [results]
    floats = [x for x in results if x.is_floating_point()]
    generator = torch.Generator().manual_seed(1)
    upstream = [(torch.rand(x.shape, generator=generator) + 0.5).to(x) for x in floats]
    trained = [x for x in leaves if x.requires_grad]
    return [x.detach() for x in results], torch.autograd.grad(floats, trained, upstream)


def assert_matches(ours, exact, tensors, trains=None):
    """`ours` on the tensors, against `exact` on the same values in float64."""
    trains = trains or [True] * len(tensors)
    pairs = list(zip(tensors, trains, strict=True))
    got = results_and_gradients(ours, [x.detach().requires_grad_(y) for x, y in pairs])
    want = results_and_gradients(exact, [x.detach().double().requires_grad_(y) for x, y in pairs])
    for result, right in zip(got[0], want[0], strict=True):
        assert result.dtype == (FP32 if right.is_floating_point() else torch.int64)
        torch.testing.assert_close(result.to(right.dtype), right, rtol=1e-5, atol=1e-4)
    for grad, right in zip(got[1], want[1], strict=True):
        assert grad.dtype == tensors[0].dtype
        assert_gradient(grad, right)
    return got


def assert_gradient(got, want):
    """In norm, and row by row. A row far smaller than most is measured against those."""
    bound = GRADIENT_ERROR[got.dtype]
    assert got.shape == want.shape and error(got, want) <= bound
    if got.dim() > 1:
        errors, norms = (got.double() - want).norm(dim=-1), want.norm(dim=-1)
        assert (errors <= 4 * bound * norms.clamp(min=0.2 * float(norms.median()))).all()
