import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import hopper_gemm as hg
from hopper_gemm.ops.packed import chunks
from tests.ops.packed.weights import KINDS, assert_same_weight, quantized, values

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
GRIDS = {
    "int4": torch.arange(-8, 8),
    "int8": torch.arange(-128, 128),
    "fp8": torch.arange(256).byte().view(torch.float8_e4m3fn).float().nan_to_num(),
    "mxfp4": torch.cat([E2M1, -E2M1]),
}
# The largest error, over the group's largest magnitude, before the scale is rounded up.
BOUNDS = {"int4": 1 / 14, "int8": 1 / 254, "fp8": 1 / 17, "mxfp4": 1 / 4}


def grids_of(weight):
    """Every value that each element could have taken, along a new last axis."""
    state, grid = weight.cpu().state_dict(), GRIDS[weight.format].double()

    def spread(by_group):
        by_row = by_group[..., : weight.shape[-2]].mT.double()
        return by_row.repeat_interleave(weight.group_size, -1)[..., : weight.shape[-1], None]

    scales = spread(state["scales"])
    if "zeros" in state:
        grid = grid - grid.min() - spread(state["zeros"])
    return grid * ((scales - 127).exp2() if weight.format == "mxfp4" else scales)


def assert_nearest(packed, weight):
    weight, grids = weight.cpu().double(), grids_of(packed)
    grids[grids.abs() > torch.finfo(packed.dtype).max] = torch.inf
    least = (grids - weight[..., None]).abs().amin(-1)
    error = (values(packed).cpu() - weight).abs()
    assert (error <= least + weight.abs() * 2**-21 + 2**-149).all()


def squared_errors(got, weight):
    return (got.double() - weight).square().unflatten(-1, (-1, 32)).sum(-1)


@settings(max_examples=120)
@given(
    kind=st.sampled_from(list(KINDS)),
    dtype=st.sampled_from(DTYPES),
    shape=st.tuples(st.integers(1, 18), st.integers(1, 200)),
    experts=st.sampled_from([(), (2,)]),
    exponent=st.integers(-20, 10),
    mean=st.sampled_from([0, 0, 4, -4]),
)
def test_every_element_is_the_nearest_on_its_grid(kind, dtype, shape, experts, exponent, mean):
    normal = torch.randn(*experts, *shape, generator=torch.Generator().manual_seed(0))
    weight = ((normal + mean) * 2.0**exponent).to(dtype)
    assert_nearest(quantized(weight, kind), weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_grid_is_as_fine_as_its_group_allows(kind, dtype, device):
    sizes = torch.randint(-3, 6, (20, 384 // 32)).exp2().repeat_interleave(32, -1)
    weight = (torch.randn(20, 384) * sizes).to(device, dtype)
    packed = quantized(weight, kind)
    assert (packed.shape, packed.dtype, packed.device) == (weight.shape, dtype, weight.device)
    assert_nearest(packed, weight)
    error, largest = (
        x.abs().view(20, -1, packed.group_size).amax(-1)
        for x in (values(packed) - weight, weight.float())
    )
    assert (error <= largest * BOUNDS[packed.format] * (1 + 2**-7)).all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("format", "half"), [("int4", 8), ("int8", 128)])
def test_symmetric_integers_use_every_code(format, half, sign, device):
    weight = sign * torch.arange(-half, half, device=device)[None] / 4
    assert torch.equal(values(hg.quantize_weight(weight, format, zero_points=False)), weight)


def test_zero_points_use_every_code(device):
    weight = torch.arange(16.0, device=device) - torch.arange(16, device=device)[:, None]
    assert torch.equal(values(hg.quantize_weight(weight, "int4")), weight)


def test_mxfp4_errs_no_more_than_the_specs_scale_or_one_that_never_clips(device):
    weight = torch.randn(64, 256)
    ours = squared_errors(values(hg.quantize_weight(weight.to(device), "mxfp4")).cpu(), weight)
    largest = weight.view(64, -1, 32).abs().amax(-1).repeat_interleave(32, -1)
    for exponents in (largest.log2().floor() - 2, (largest / 6).log2().ceil()):
        grids = GRIDS["mxfp4"] * exponents.exp2()[..., None]
        nearest = grids.gather(-1, (grids - weight[..., None]).abs().argmin(-1, True))
        theirs = squared_errors(nearest.squeeze(-1), weight)
        assert (ours <= theirs * 1.0001).all() and ours.sum() < theirs.sum() * 0.99


def test_mxfp4_ties_go_to_an_even_code(device):
    weight = torch.tensor([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] + [0.5] * 24], device=device)
    rounded = values(hg.quantize_weight(weight, "mxfp4"))
    assert rounded[0, :8].tolist() == [6, 0, 1, 1, 2, 2, 4, 4]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_zero_huge_and_tiny_groups(kind, dtype, device):
    limits, ramp = torch.finfo(dtype), torch.linspace(-1, 1, 32, dtype=torch.float64)
    rows = [ramp * 0, *(ramp.clamp(x, y) * limits.max for x, y in [(-1, 1), (0, 1), (-1, 0.3)])]
    rows += [ramp * limits.tiny, ramp * limits.tiny * limits.eps * 11]
    weight = torch.stack(rows).to(device, dtype)
    packed = quantized(weight, kind)
    assert_nearest(packed, weight)
    got = packed.dequantize().double()
    assert got.isfinite().all() and not got[0].any()
    assert ((got - weight)[1:5].abs().amax(-1) <= weight[1:5].abs().amax(-1) / 4).all()


@pytest.mark.parametrize("shape", [(0, 64), (4, 0), (0, 0), (0, 4, 64), (2, 0, 64), (2, 4, 0)])
@pytest.mark.parametrize("kind", KINDS)
def test_empty_weights(kind, shape, device):
    packed = quantized(torch.empty(shape, device=device), kind)
    loaded = hg.PackedWeight.from_state_dict(packed.state_dict())
    assert packed.shape == loaded.dequantize().shape == shape


@pytest.mark.parametrize("kind", KINDS)
def test_strides_chunks_and_gradients_change_nothing(kind, device, monkeypatch):
    memory = torch.full((3, 410, 45), torch.nan, device=device)
    view = memory[:, 1:401:2, 2:43].normal_().mT
    want = quantized(view.contiguous(), kind)
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1)
    assert_same_weight(quantized(view, kind), want)
    got = quantized(torch.nn.Parameter(view[1]), kind)
    assert torch.equal(values(got), values(want)[1]) and not values(got).requires_grad


@pytest.mark.parametrize("kind", KINDS)
def test_meta_weights_have_the_real_layout(kind):
    weight = torch.randn(2, 20, 200).half()
    got, want = quantized(weight.to("meta"), kind), quantized(weight, kind).to("meta")
    assert (repr(got), got.nbytes) == (repr(want), want.nbytes)


@pytest.mark.parametrize("format", GRIDS)
def test_temporary_tensors_are_small(format, monkeypatch):
    weight, sizes = torch.randn(512, 1024).bfloat16().T, {}

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if torch.is_tensor(result) and not func.is_view:
                sizes[result.nbytes] = func
            return result

    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 16 * 512)
    with Allocations():
        packed = hg.quantize_weight(weight, format)
    del sizes[packed.state_dict()["codes"].nbytes]
    assert max(sizes) <= 4 * chunks.CHUNK_ELEMENTS


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_an_int4_layer_is_under_028_of_bf16(dtype):
    weight = torch.empty(4096, 14336, dtype=dtype, device="meta")
    assert 0.25 < hg.quantize_weight(weight, "int4").nbytes / weight.nbytes < 0.28


@pytest.mark.parametrize(
    ("format", "depth", "given_size", "size", "has_zeros"),
    [
        ("int4", 300, None, 128, True),
        ("int4", 100, None, 100, True),
        ("int4", 300, -1, 300, True),
        ("int4", 300, 301, 300, True),
        ("int8", 300, None, 300, False),
        ("fp8", 300, None, 300, False),
        ("fp8", 300, 160, 160, False),
        ("mxfp4", 300, 32, 32, False),
        ("mxfp4", 7, None, 7, False),
    ],
)
def test_defaults(format, depth, given_size, size, has_zeros):
    packed = hg.quantize_weight(torch.ones(2, depth), format, group_size=given_size)
    assert (packed.format, packed.group_size) == (format, size)
    assert ("zeros" in packed.state_dict()) == has_zeros


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_weights_must_be_finite(bad, device):
    weight = torch.randn(40, 64, device=device).bfloat16()
    weight[37, 5] = bad
    with pytest.raises(ValueError, match="weight holds a NaN or an infinity"):
        hg.quantize_weight(weight, "int4")


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"weight": [[1.0]]}, TypeError, "weight is a list"),
        ({"weight": torch.ones(64)}, ValueError, r"weight is \(64,\)"),
        ({"weight": torch.ones(1, 1, 1, 64)}, ValueError, r"weight is \(1, 1, 1, 64\)"),
        ({"weight": torch.ones(2, 64).double()}, NotImplementedError, "weight is torch.float64"),
        ({"weight": torch.ones(2, 64).to_sparse()}, NotImplementedError, "weight is sparse"),
        ({"format": "nf4"}, ValueError, "format is 'nf4'. Use one of 'int4'"),
        ({"format": ["int4"]}, ValueError, "format is"),
        ({"group_size": 48}, ValueError, "group_size is 48.*multiple of 32"),
        ({"group_size": 0}, ValueError, "group_size is 0"),
        ({"group_size": -32}, ValueError, "group_size is -32"),
        ({"group_size": 32.0}, TypeError, "group_size is 32.0"),
        ({"format": "mxfp4", "group_size": 64}, ValueError, "mxfp4 has groups of 32"),
        ({"format": "mxfp4", "group_size": -1}, ValueError, "mxfp4 has groups of 32"),
        ({"format": "fp8", "zero_points": True}, ValueError, "zero_points is True, and fp8"),
        ({"zero_points": "no"}, TypeError, "zero_points is 'no'"),
    ],
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        hg.quantize_weight(**{"weight": torch.ones(2, 256), "format": "int4"} | change)
