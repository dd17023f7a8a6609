import pytest
import torch

import hopper_gemm as hg
from tests.helpers import BF16, FP32, assert_same, integers


def defined(x, cos, sin, interleaved=False):
    turning, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        turned = torch.stack([-turning[..., 1::2], turning[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-turning.chunk(2, -1)[1], turning.chunk(2, -1)[0]], -1)
    return torch.cat([turning * cos + turned * sin, rest], -1).to(x.dtype)


def results(function, tensors, trained=1, **options):
    leaves = [x.detach().requires_grad_() for x in tensors[:trained]]
    y = function(*leaves, *tensors[trained:], **options)
    return y.detach(), *torch.autograd.grad(y, leaves, y.detach().sign())


@pytest.mark.parametrize(
    ("size", "turning", "interleaved"),
    [(128, 128, False), (128, 96, False), (80, 20, False), (64, 32, True), (6, 6, True)],
)
def test_small_integers_are_exact(device, size, turning, interleaved):
    packed = integers(3, 77, 9, size, device=device)
    tensors = [packed[:, :, 2:7].transpose(1, 2)]  # as attention has them
    tensors += [integers(3, 1, 77, turning, device=device, dtype=BF16) for _ in range(2)]
    assert_same(*(results(x, tensors, interleaved=interleaved) for x in (hg.rope, defined)))


def test_tables_in_fp32_that_are_trained(device):
    tensors = [integers(4, 9, 64, device=device)]
    tensors += [integers(9, 64, device=device, dtype=FP32) for _ in range(2)]
    assert_same(*(results(x, tensors, trained=3) for x in (hg.rope, defined)))


def test_it_compiles_whole():
    tensors = [integers(*shape, device="cpu") for shape in [(4, 9, 16), (9, 8), (9, 8)]]
    compiled = torch.compile(hg.rope, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(results(compiled, tensors), results(defined, tensors))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((4, 8), (4, 7), (4, 7)), "last size is even"),
        (((4, 8), (4, 16), (4, 16)), "at most that of x"),
        (((4, 8), (4, 8), (1, 8)), "one shape"),
        (((4, 8), (3, 8), (3, 8)), r"cos is \(3, 8\). Make it broadcast"),
    ],
)
def test_a_mistake_is_named(shapes, message):
    with pytest.raises(RuntimeError, match=message):
        hg.rope(*map(torch.ones, shapes))
