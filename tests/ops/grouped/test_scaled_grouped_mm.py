import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import epilogues as ep
from tests.helpers import E4M3, FP32, assert_same, integers
from tests.ops.grouped.groups import SIZES, offsets, operands, product, spans


def powers_of_two(*shape, device):
    """Scales that keep every product exact."""
    return torch.randint(-2, 3, shape, device=device).float().exp2()


def spread(scales, block, shape):
    for axis, (side, size) in enumerate(zip(block, shape[-2:], strict=True), start=-2):
        scales = scales.repeat_interleave(side, axis).narrow(axis, 0, size)
    return scales


def float8_operands(form, sizes, first, second, device, spare=3):
    return [x.to(E4M3) for x in operands(form, sizes, first, second, spare, device=device)]


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize(
    "blocks", [((1, 128), (128, 128)), ((1, 128), (128, 1)), ((128, 128), (128, 128))], ids=str
)
def test_block_scales(device, blocks, sizes):
    tensors, offs = float8_operands("rows", sizes, 400, 328, device), offsets(sizes, device)
    scales = [
        powers_of_two(
            *x.shape[:-2], -(-x.shape[-2] // rows), -(-x.shape[-1] // cols), device=device
        )
        for x, (rows, cols) in zip(tensors, blocks, strict=True)
    ]
    real = [
        x.float() * spread(*each, x.shape) for x, *each in zip(tensors, scales, blocks, strict=True)
    ]
    got = hg.scaled_grouped_mm(*tensors, *scales, offs=offs, out_dtype=FP32)
    assert_same(got, product(*real, offs).float())


def test_deepseeks_checkpoints_with_the_gate_in_the_epilogue(device):
    sizes = SIZES["uneven"]
    (x, w), offs = float8_operands("rows", sizes, 256, 768, device), offsets(sizes, device)
    of_x, of_w = powers_of_two(len(x), 2, device=device), powers_of_two(6, 6, 2, device=device) / 64
    real_x, real_w = (
        x.float() * spread(of_x, (1, 128), x.shape),
        spread(of_w.mT, (128, 128), w.shape),
    )
    gate, up = product(real_x, w.float() * real_w, offs).float().chunk(2, 1)
    got = hg.scaled_grouped_mm(x, w, of_x, of_w.mT, offs=offs, out_dtype=FP32, epilogue=ep.SwiGLU())
    torch.testing.assert_close(got, torch.nn.functional.silu(gate) * up, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("use_fast_accum", [False, True])
def test_row_scales_and_a_bias(device, use_fast_accum):
    sizes = SIZES["uneven"]
    (a, b), offs = float8_operands("rows", sizes, 48, 80, device), offsets(sizes, device)
    of_a, of_b = powers_of_two(len(a), device=device), powers_of_two(6, 80, device=device)
    bias = integers(6, 80, device=device)
    want = product(a.float() * of_a[:, None], b.float() * of_b[:, None], offs).float()
    for span, row in zip(spans(offs), bias, strict=True):
        want[span] += row
    options = {"out_dtype": FP32, "use_fast_accum": use_fast_accum}
    assert_same(hg.scaled_grouped_mm(a, b, of_a, of_b, offs=offs, bias=bias, **options), want)


def test_pytorchs_scales_in_the_other_forms(device):
    sizes, options = [16, 0, 35], {"out_dtype": FP32}
    offs, of_rows = offsets(sizes, device), powers_of_two(3, 32, device=device)

    a, b = float8_operands("k", sizes, 32, 48, device)
    of_cols = powers_of_two(3, 48, device=device)
    got = hg.scaled_grouped_mm(a, b, of_rows.flatten(), of_cols.flatten(), offs=offs, **options)
    assert_same(got, product(a, b, offs).float() * of_rows[..., None] * of_cols[:, None])

    a, b = float8_operands("columns", sizes, 32, 48, device)
    of_cols = powers_of_two(b.shape[1], device=device)
    got = hg.scaled_grouped_mm(a, b, of_rows, of_cols, offs=offs, **options)
    assert_same(got, product(a.float() * of_rows[..., None], b, offs).float() * of_cols)

    b, of_cols = integers(3, 48, 16, device=device).to(E4M3), powers_of_two(3, 16, device=device)
    got = hg.scaled_grouped_mm(a, b, of_rows, of_cols, **options)
    assert_same(got, (a.float() * of_rows[..., None]) @ (b.float() * of_cols[:, None]))


@pytest.mark.parametrize("form", ["rows", "k", "columns"])
def test_one_scale_for_each_operand(device, form):
    (a, b), offs = float8_operands(form, [16, 35], 32, 48, device), offsets([16, 35], device)
    half, four = (torch.tensor(x, device=device) for x in (0.5, 4.0))
    got = hg.scaled_grouped_mm(a, b, half, four, offs=offs, out_dtype=FP32)
    assert_same(got, 2 * product(a, b, offs).float())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.ones(6, 256)}, "a is torch.float32. Pass FP8"),
        ({"scale_a": torch.ones(5)}, r"scale_a is \(5, 1\).*\(6, 2\) for 1x128"),
        ({"scale_b": torch.ones(3, 2, 1)}, r"scale_b is .*\(2, 2, 1\) for 128x128"),
        ({"scale_b": torch.ones(2, 16).double()}, "scale_b is torch.float64"),
        ({"scale_b": None}, "scale_b is a NoneType"),
        ({"b": torch.ones(256, 16).to(E4M3)}, r"scale_a is \(6,\). Pass \(12,\)"),
        ({"scale_result": torch.ones(())}, "scale_result is not supported"),
    ],
)
def test_a_mistake_is_named(change, message):
    a, b = float8_operands("rows", [2, 4], 256, 16, "cpu", spare=0)
    arguments = {"a": a, "b": b, "scale_a": torch.ones(6), "scale_b": torch.ones(2, 16)}
    with pytest.raises((RuntimeError, TypeError), match=message):
        hg.scaled_grouped_mm(**arguments | change, offs=offsets([2, 4], "cpu"))
