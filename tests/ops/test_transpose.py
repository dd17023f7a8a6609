import pytest
import torch

import hopper_gemm as hg
from tests.helpers import BF16, FP32, assert_same
from tests.ops.operands import VIEWS


def distinct(*shape, dtype=BF16, device):
    return torch.randint(0, 120, shape, device=device).to(dtype)


@pytest.mark.parametrize("dtype", [torch.uint8, BF16, FP32, torch.float64])
@pytest.mark.parametrize(
    "shape", [(256, 392), (129, 264), (264, 129), (1, 1), (0, 4), (2, 3, 9, 8)]
)
def test_shapes_and_dtypes(device, shape, dtype):
    x = distinct(*shape, dtype=dtype, device=device)
    result = hg.transpose(x)
    assert_same(result, x.mT)
    assert result.is_contiguous()


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(device, view):
    x = VIEWS[view](distinct(136, 300, device=device))
    assert_same(hg.transpose(x), x.mT)


def test_many_batch_axes(device):
    x = distinct(2, 3, 4, 5, 16, 24, device=device).permute(3, 1, 0, 2, 4, 5)
    assert_same(hg.transpose(x), x.mT)


def test_a_vector_is_refused():
    with pytest.raises(RuntimeError, match=r"x is \(3,\)"):
        hg.transpose(torch.ones(3))
