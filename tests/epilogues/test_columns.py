"""Epilogues that know where an element lies, read other columns, or write other dtypes."""

import dataclasses

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import Config
from hopper_gemm import epilogues as ep
from tests.helpers import BF16, FP16, FP32, assert_rounded_once, assert_same, integers, operands

CONFIGS = [None, Config(), Config(tile_n=128, pingpong=True, stream_k=True)]


class Position(ep.Epilogue):
    def apply(self, x):
        return x + 1000 * ep.ROW + ep.COLUMN


class Neighbours(ep.Epilogue):
    y: torch.Tensor
    distance: int
    width: int

    def apply(self, x):
        return (x * self.y).partner(self.distance) - (x + self.y).group_mean(self.width)


class Wide(ep.Epilogue):
    outputs = (FP32, FP16, "full")

    def apply(self, x):
        return x, x + 1 / 1024, x / 4, -x


@pytest.mark.parametrize("shapes", [((2, 3, 70, 40), (40, 264)), ((5, 40), (40, 1000))], ids=str)
def test_rows_and_columns_count_within_each_matrix(device, shapes):
    a, b = (integers(*shape, device=device) for shape in shapes)
    got = hg.matmul(a, b, epilogue=Position(), out_dtype=FP32)
    rows, cols = (torch.arange(size, device=device) for size in got.shape[-2:])
    assert_same(got.double(), a.double() @ b.double() + 1000 * rows[:, None] + cols)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize(("distance", "width"), [(1, 8), (64, 32)])
def test_a_partner_and_a_groups_mean(device, distance, width, config):
    (a, b), y = operands(300, 640, 200, device=device), integers(300, 640, device=device)
    got = hg.matmul(a, b, epilogue=Neighbours(y, distance, width), out_dtype=FP32, config=config)
    x = a.double() @ b.double()
    means = (x + y).unflatten(1, (-1, width)).mean(2).repeat_interleave(width, 1)
    assert_same(got.double(), (x * y)[:, torch.arange(640) ^ distance] - means)


@pytest.mark.parametrize(("size", "interleaved"), [(128, False), (96, False), (16, True)])
@pytest.mark.parametrize("rows", [3, 333])
def test_rope_turns_the_heads_before_its_end(device, rows, size, interleaved):
    a, b = integers(2, rows, 72, device=device), integers(72, 7 * size, device=device)
    cos, sin = (integers(rows, size, device=device) for _ in range(2))
    epilogue = ep.Rope(cos, sin, end=5 * size, distance=int(interleaved))
    heads = (a.double() @ b.double()).unflatten(-1, (7, size))
    if interleaved:
        turned = torch.stack([-heads[..., 1::2], heads[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-heads[..., size // 2 :], heads[..., : size // 2]], -1)
    heads[:, :, :5] = (heads * cos[:, None] + turned * sin[:, None])[:, :, :5]
    assert_rounded_once(hg.matmul(a, b, epilogue=epilogue), heads.flatten(-2))


@pytest.mark.parametrize("n", [520, 131])
def test_each_output_has_its_own_dtype(device, n):
    a, b = operands(300, n, 72, device=device)
    x = a.double() @ b.double()
    want = x.to(BF16), (x + 1 / 1024).to(FP32), (x / 4).to(FP16), (-x).to(BF16)
    assert_same(hg.matmul(a, b, epilogue=Wide()), want)


def test_a_sine_is_accurate_for_large_angles(device):
    class Wave(ep.Epilogue):
        angle: torch.Tensor

        def apply(self, x):
            return self.angle.sin() + 2 * self.angle.cos()

    angle = torch.logspace(-3, 7, 8 * 500, device=device).view(500, 8)
    got = hg.matmul(*operands(500, 8, 8, device=device), epilogue=Wave(angle), out_dtype=FP32)
    assert (got - (angle.double().sin() + 2 * angle.double().cos())).abs().max() < 6e-6


def test_linear_runs_an_epilogue_after_its_bias_and_activation(device):
    leaves = [integers(*shape, device=device) for shape in [(2, 9, 40), (64, 40), (64,), (9, 64)]]
    x, weight, bias, residual = (each.requires_grad_() for each in leaves)
    epilogue = ep.Residual(residual) >> ep.RowSum()
    got = hg.linear(x, weight, bias, activation="relu", out_dtype=FP32, epilogue=epilogue)
    want = (x.double() @ weight.double().T + bias).relu() + residual
    assert_same(got, (want.float(), want.sum(-1).float()))
    assert_same(*(torch.autograd.grad(y.sum(), leaves) for y in (got[0], want)))


def test_an_int_field_compiles_in_a_graph():
    a, b = operands(8, 64, 8, device="cpu")

    def run(a, b):
        return hg.matmul(a, b, epilogue=ep.Rope(a.tile(2), -a.tile(2)))

    assert_same(torch.compile(run, fullgraph=True, dynamic=True, backend="eager")(a, b), run(a, b))


@pytest.mark.parametrize(
    ("epilogue", "changes", "message"),
    [
        (Neighbours(torch.ones(1), 4, 8), {}, "partners in runs of 8 columns.*2, 16, 32"),
        (Neighbours(torch.ones(1), 1, 40), {}, "means over runs of 40 columns"),
        (Neighbours(torch.ones(1), 1, 0), {}, "means over runs of 0 columns"),
        (Neighbours(torch.ones(1), 128, 8), {}, "runs of 256 columns, and the result has 640"),
        (Neighbours(torch.ones(1), 0.5, 8), {}, "Neighbours.distance is a float"),
        (ep.Rope(torch.ones(20), torch.ones(20)), {}, "Rope.cos repeats in runs of 20"),
        (Neighbours(torch.ones(1), 64, 8), {"tile_n": 192}, "tile_n a multiple of 128"),
        (Neighbours(torch.ones(1), 64, 8), {"swap_ab": True}, "Drop swap_ab"),
    ],
)
def test_what_no_tile_can_hold_is_refused(epilogue, changes, message):
    config = dataclasses.replace(Config(), **changes)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        hg.matmul(*operands(8, 640, 8, device="cpu"), epilogue=epilogue, config=config)
