import pytest
import torch

import hopper_gemm as hg
from hopper_gemm.plan.card import H100
from hopper_gemm.runtime.rehearsal import rehearsing
from tests.ops.convolution.layers import LAYERS, Layer


def explained(layer, device="meta", **options):
    names = "stride", "padding", "dilation", "groups"
    numbers = dict(zip(names, layer.numbers, strict=True))
    return hg.explain(*layer.tensors(device)[:2], **numbers | options)


@pytest.mark.parametrize("name", LAYERS)
def test_it_names_the_kernel_that_runs(name):
    with rehearsing(H100) as kernels:
        LAYERS[name].ours(*LAYERS[name].tensors("meta")[:2])
    [product] = (kernel.name for kernel in kernels if kernel.name.startswith("gemm"))
    assert [explained(LAYERS[name], x).kernel_name for x in ("meta", "cpu")] == [product] * 2


def test_it_gives_the_product_and_what_is_copied():
    fast, repacked, folded = (
        str(explained(LAYERS[name])) for name in ("3x3", "3x3, contiguous", "3 channels")
    )
    assert fast.startswith(
        "convolution    (3, 64, 14, 15) with (128, 64, 3, 3) -> (3, 128, 14, 15)"
    )
    assert "(630 x 576) @ (576 x 128)" in fast and fast.endswith("copies         none")
    assert repacked.endswith(f"copies         {2 * (3 * 64 * 16 * 18 + 72 * 64 * 9):,} bytes")
    assert "along the width are folded" in folded and not folded.endswith("none")


def test_it_counts_both_the_padded_input_and_the_folded_one():
    layer = Layer((1, 8, 4, 140), 8, (1, 3), 1, (0, 130), (1, 130))
    padded, folded = 8 * 4 * (140 + 2 * 130), 3 * 8 * 4 * 140
    assert str(explained(layer)).endswith(f"copies         {2 * (padded + folded):,} bytes")


def test_any_one_number_makes_it_a_convolution():
    x, weight, _ = LAYERS["3x3"].tensors("meta")
    assert "im2col" in hg.explain(x, weight, groups=1).kernel_name
    assert "Each tile shows" in str(hg.explain(x, weight, padding="same", picture=True))
    assert hg.explain(x[:0], weight, stride=2).kernel_name is None


@pytest.mark.parametrize("option", [{"config": hg.Config()}, {"out_dtype": torch.float32}])
def test_a_products_options_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        explained(LAYERS["3x3"], **option)
