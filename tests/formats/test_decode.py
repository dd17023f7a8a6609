"""Each format's `decode`, on an emulation of its instructions, against what its codes mean."""

import pytest
import torch

from hopper_gemm.formats import FORMATS
from hopper_gemm.formats.base import Scale, scale_values
from tests.helpers import BF16, E4M3, FP16, assert_same
from tests.ops.packed.random_weights import KINDS, random_weight

pytestmark = pytest.mark.cardless


class Emulation:
    """A word is a tensor of int64."""

    def __init__(self, dtype):
        self.kind, self.dtype = dtype, str(dtype).removeprefix("torch.")

    def numbers(self, word):
        return self._bytes(word).view(self.kind).double()

    def masked(self, word, mask, bits):
        return word & mask | bits

    def permuted(self, low, high, selector):
        both = low | high << 32
        return sum((both >> 8 * (selector >> 4 * n & 7) & 255) << 8 * n for n in range(4))

    def subtract(self, first, second):
        return self._word(self.numbers(first) - self.numbers(second))

    def multiply(self, first, second):
        return self._word(self.numbers(first) * self.numbers(second))

    def scaled(self, values, scale):
        rest = self.numbers(self.multiply(values, scale.low))
        return self._word(self.numbers(values) * self.numbers(scale.high) + rest)

    def as_wide(self, word):
        return self._bytes(word).view(torch.float32).squeeze(-1)

    def from_e4m3(self, word):
        return list(self._bytes(word).view(E4M3).float().unbind(-1))

    def rounded(self, low, high):
        return self._word(torch.stack([low, high], -1))

    def _bytes(self, word):
        return torch.stack([torch.as_tensor(word) >> 8 * n & 255 for n in range(4)], -1).byte()

    def _word(self, numbers):
        return numbers.to(self.kind).view(torch.uint32).squeeze(-1).long()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_each_word_decodes_to_its_weights_rounded_once(kind, dtype):
    packed, form, unit = (
        random_weight(kind, 16, 256, device="cpu")._packed,
        FORMATS[kind.format],
        Emulation(dtype),
    )
    words = packed.codes.view(torch.uint32).long().unflatten(1, (-1, 4))  # of each row and run

    def of_words(factors):
        return factors.T.repeat_interleave(words.shape[1] // len(factors), 1)[..., None]

    wide = of_words(scale_values(packed.scales))
    lost = wide - wide.to(dtype).float()
    scale = Scale(wide, unit.rounded(wide, wide), unit.rounded(lost, lost))
    zero = form.zero if packed.zeros is None else of_words(packed.zeros.long())
    pairs = torch.stack(form.decode(unit, words, scale, zero), 2)
    assert_same(unit.numbers(pairs).flatten(1).to(dtype), packed.reference().to(dtype))
