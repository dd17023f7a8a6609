import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import epilogues as ep
from tests.helpers import BF16, CANARY, FP16, FP32, operands

MISTAKES = {
    "not a tensor": (lambda a, b: {"a": [[1.0]]}, TypeError, "a is a list"),
    "scalar": (lambda a, b: {"b": b[0, 0]}, RuntimeError, "b has no dimensions"),
    "shapes": (lambda a, b: {"b": b.T}, RuntimeError, r"a is \(8, 16\) and b is \(24, 16\)"),
    "batches": (
        lambda a, b: {"a": a.expand(2, -1, -1), "b": b.expand(3, -1, -1)},
        RuntimeError,
        "do not broadcast",
    ),
    "dtypes": (lambda a, b: {"b": b.half()}, RuntimeError, r"b.to\(a.dtype\)"),
    "devices": (lambda a, b: {"b": b.to("meta")}, RuntimeError, r"b.to\(a.device\)"),
    "fp64": (lambda a, b: {"a": a.double()}, RuntimeError, "a is torch.float64. Convert"),
    "integer": (lambda a, b: {"b": b.int()}, RuntimeError, "b is torch.int32. Convert"),
    "complex": (lambda a, b: {"a": a.cfloat()}, RuntimeError, "a is torch.complex64. Convert"),
    "sparse": (lambda a, b: {"a": a.to_sparse()}, RuntimeError, "a is sparse.*to_dense"),
    "out_dtype": (lambda a, b: {"out_dtype": torch.int8}, RuntimeError, "out_dtype is torch.int8"),
    "out_dtype type": (lambda a, b: {"out_dtype": []}, TypeError, "out_dtype is"),
    "out's dtype": (lambda a, b: {"out_dtype": FP32}, RuntimeError, "out is torch.bfloat16"),
    "out's shape": (lambda a, b: {"out": a.clone()}, RuntimeError, r"shape, \(8, 24\)"),
    "out's device": (lambda a, b: {"out": (a @ b).to("meta")}, RuntimeError, "out is on meta"),
    "out expanded": (lambda a, b: {"out": b[:1].expand(8, 24)}, RuntimeError, "out is expanded"),
    "out with grad": (lambda a, b: {"a": a.requires_grad_()}, RuntimeError, "out= cannot be diff"),
    "epilogue type": (lambda a, b: {"epilogue": "relu"}, TypeError, "epilogue is 'relu'"),
    "epilogue class": (lambda a, b: {"epilogue": ep.Relu}, TypeError, "Pass an instance"),
    "scalar field": (lambda a, b: {"epilogue": ep.Scale(a)}, TypeError, "Scale.alpha is a Tensor"),
    "tensor field": (lambda a, b: {"epilogue": ep.Bias(1.0)}, TypeError, "Bias.bias is a float"),
    "field's shape": (lambda a, b: {"epilogue": ep.Bias(a[0])}, RuntimeError, r"bias is \(16,\)"),
    "field's dtype": (
        lambda a, b: {"epilogue": ep.Bias(b[0].int())},
        RuntimeError,
        "bias is torch",
    ),
    "field's device": (
        lambda a, b: {"epilogue": ep.Bias(b[0].to("meta"))},
        RuntimeError,
        "Bias.bias is on meta",
    ),
    "a pair, ungated": (lambda a, b: {"b": (b, b)}, TypeError, "only a gated product"),
    "an odd gate": (lambda a, b: {"b": b[:, 1:], "epilogue": ep.SwiGLU()}, RuntimeError, "halves"),
    "two gates": (lambda a, b: {"epilogue": ep.SwiGLU() >> ep.GeGLU()}, ValueError, "two gated"),
    "config type": (lambda a, b: {"config": {}}, TypeError, "config is a dict"),
    "config": (lambda a, b: {"config": hg.Config(stages=9)}, ValueError, "config: .* fewer stages"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(device, mistake):
    change, kind, message = MISTAKES[mistake]
    a, b = operands(8, 24, 16, device=device)
    out = torch.full((8, 24), CANARY, dtype=BF16, device=device)
    hg.matmul(a, b, out=out.clone())  # a remembered plan must not hide the mistake
    with pytest.raises(kind, match=message):
        hg.matmul(**{"a": a, "b": b, "out": out} | change(a, b))
    assert (out == CANARY).all()


@pytest.mark.gpu
def test_a_cpu_tensor_beside_a_gpu_one_is_refused():
    a, b = operands(8, 8, 8, dtype=FP16)
    hg.matmul(a, b)
    for pair in ((a, b.cpu()), (a.cpu(), b)):
        with pytest.raises(RuntimeError, match="Move one"):
            hg.matmul(*pair)
