import threading

import pytest
import torch
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm.bench.cli import main
from hopper_gemm.bench.shapes import Shape, read_listing
from hopper_gemm.gemm import engine
from hopper_gemm.gemm.request import Operand, Request, Sections
from tests.helpers import assert_same, integers, operands, with_gradients

cardless = pytest.mark.cardless


def listed(recording):
    return {str(product): count for product, count in recording.products.items()}


@pytest.mark.parametrize("linear", [functional.linear, hg.linear], ids=["PyTorch's", "ours"])
def test_a_layer_has_three_products_and_the_same_results(device, linear):
    tensors = integers(2, 16, 64, device=device), integers(48, 64, device=device)
    with hg.record() as recording:
        results = with_gradients(linear, tensors)
    assert_same(results, with_gradients(linear, tensors))
    assert listed(recording) == {
        "32x48x64 nt bf16": 1,
        "32x64x48 nn bf16": 1,
        "48x64x32 tn bf16": 1,
    }


def test_a_packed_product_is_listed_once_by_its_format_and_is_not_saved(device, tmp_path):
    x, w = integers(4, 64, device=device), integers(48, 64, device=device)
    weight = hg.quantize_weight(w, "int4")
    with hg.record() as recording:
        hg.linear(x, weight)
        hg.linear(x.float(), weight)
        hg.linear(x, (weight, weight), activation="swiglu")
    assert listed(recording) == {"4x48x64 nt packed int4": 2, "4x96x64 nt packed int4": 1}
    recording.save(path := tmp_path / "products.csv")
    assert len(path.read_text().splitlines()) == 1


def test_our_grouped_products_are_left_out(device):
    a, b = integers(8, 64, device=device), integers(2, 64, 16, device=device)
    with hg.record() as recording:
        hg.grouped_mm(a, b, offs=torch.tensor([3, 8], dtype=torch.int32, device=device))
    assert not recording.products


@cardless
def test_each_kind_of_product(allow_tf32):
    x, w = integers(32, 64, device="cpu"), integers(48, 64, device="cpu")
    with hg.record() as recording, torch.no_grad():
        hg.linear(x, (w, w), activation="swiglu")
        hg.nn.Float8Linear(64, 16, dtype=x.dtype)(x)
        hg.matmul(x[0], w.T)
        hg.matmul(x.expand(2, 1, 32, 64), w.T.expand(3, 64, 48))
        torch.bmm(x.expand(5, 32, 64).half(), w.T.expand(5, 64, 48).half().contiguous())
        x.float() @ w.float().T
        x[:0] @ w.T
        hg.matmul(x.to("meta"), w.T.to("meta"))
        with pytest.raises(RuntimeError):
            x @ w
    assert set(listed(recording).values()) == {1}
    assert list(listed(recording)) == [
        "6x32x48x64 nt bf16",
        "5x32x48x64 nn fp16",
        "32x96x64 nt bf16",
        "32x48x64 nt tf32",
        "32x16x64 nt fp8",
        "1x48x64 nt bf16",
    ]


@cardless
def test_a_launch_over_several_matrices_is_one_product():
    (a, b), term = operands(8, 16, 32, device="cpu"), operands(8, 48, 4, device="cpu")
    with hg.record() as recording:
        engine.run(Request(Operand(a), Operand(b), sections=Sections([b, b], [term])))
    assert listed(recording) == {"8x48x36 nt bf16": 1}


@cardless
def test_it_nests_sees_threads_and_may_end_before_accelerate(monkeypatch):
    monkeypatch.setattr(hg.accelerate, "_dispatch_key", "CPU")
    a, b = operands(8, 16, 32, device="cpu")
    before = torch._C._dispatch_dump("aten::mm")
    with hg.record() as outer, hg.options(batch_invariant=True):
        a @ b
        counts = hg.accelerate()
        with hg.record() as inner:
            (thread := threading.Thread(target=torch.mm, args=(a, b))).start()
            thread.join()
    a @ b
    hg.accelerate(False)
    assert (listed(outer), listed(inner)) == ({"8x16x32 nt bf16": 2}, {"8x16x32 nt bf16": 1})
    assert (counts.taken, counts.declined) == (1, {"small or thin": 1})
    assert torch._C._dispatch_dump("aten::mm") == before and engine.observer is None


@cardless
def test_it_prints_and_saves_what_the_command_reads(tmp_path, capsys):
    a, b = operands(8, 16, 32, device="cpu")
    with hg.record() as recording:
        for _ in range(3):
            a @ b
        a.double() @ b.double()
        torch.bmm(a.expand(4, 8, 32).half(), b.expand(4, 32, 16).half().contiguous())
    assert [line.split() for line in str(recording).splitlines()[::2]] == [
        ["5", "products,", "of", "3", "kinds"],
        ["8x16x32", "nt", "bf16", "3", "calls", "37.5%", "of", "FLOPs"],
    ]
    recording.save(str(path := tmp_path / "products.csv"))
    assert read_listing(path) == (
        [(Shape(8, 16, 32, "nn", 4, "1 call"), "fp16"), (Shape(8, 16, 32, name="3 calls"), "bf16")],
        [],
    )
    assert main(["explain", f"--csv={path}"]) == 0 and not capsys.readouterr().err
    with pytest.raises(OSError, match="cannot write"):
        recording.save(tmp_path / "missing/products.csv")
