"""What holds for every op, and for each of its tensors."""

import sys

import pytest
import torch

from hopper_gemm.ops.pytorch import dispatch, pipelining
from tests.calls import NAMES, every_op
from tests.helpers import BF16, assert_same

pytestmark = pytest.mark.parametrize("name", NAMES)


@pytest.mark.quick
def test_each_tensor_may_have_its_negative_bit_set(device, name):
    call = every_op(device)[name]
    want = call.run()
    for index, tensor in enumerate(call.tensors):
        tensors = list(call.tensors)
        tensors[index] = torch._neg_view(-tensor)
        assert_same(call.run(tensors), want)


def test_it_trains_beside_a_pipeline_schedule_that_drops_nodes(monkeypatch, name):
    call = every_op("cpu")[name]
    want = call.run()
    for module in (dispatch, pipelining):
        monkeypatch.setattr(module, "NODE_DROPPER", sys.__name__)
    assert_same(call.run(), want)


@pytest.mark.parametrize("dtype", [torch.float64, BF16], ids=str)
def test_the_default_dtype_and_device_do_not_matter(device, name, dtype):
    call = every_op(device)[name]
    want = call.run()
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"):
            got = call.run()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(got, want)
