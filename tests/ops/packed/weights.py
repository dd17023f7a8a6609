"""Packed weights for tests, and checkpoints' tensors that are packed here in plain integers."""

import torch

import hopper_gemm as hg

KINDS = {
    "int4": ("int4", {}),
    "int4-symmetric": ("int4", {"group_size": 32, "zero_points": False}),
    "int8": ("int8", {}),
    "int8-zeros": ("int8", {"group_size": 64, "zero_points": True}),
    "fp8": ("fp8", {}),
    "fp8-groups": ("fp8", {"group_size": 96}),
    "mxfp4": ("mxfp4", {}),
}


def quantized(weight, kind):
    format, keywords = KINDS[kind]
    return hg.quantize_weight(weight, format, **keywords)


def values(weight):
    return weight.dequantize(torch.float32)


def assert_same_weight(got, want):
    assert repr(got) == repr(want)
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)


def in_words(codes, bits):
    """Along the last axis, with the first code lowest."""
    each = 32 // bits
    filled = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % each))
    return (filled.unflatten(-1, (-1, each)) << torch.arange(0, 32, bits)).sum(-1).int()


class Layer:
    """Random codes, zero points, and scales of either sign."""

    def __init__(self, count=24, depth=256, group_size=128, bits=4, shuffle=False, dtype=None):
        self.bits, shape = bits, (count, -(-depth // group_size))
        self.g_idx = (torch.randperm(depth) if shuffle else torch.arange(depth)).int() // group_size
        self.codes = torch.randint(2**bits, (count, depth))
        self.zeros = torch.randint(2**bits, shape)
        self.scales = torch.randn(shape).to(dtype or torch.float16)

    def values(self):
        return (self.codes - self.zeros[:, self.g_idx]) * self.scales[:, self.g_idx].float()

    def gptq(self):
        """In the second format."""
        return {
            "qweight": in_words(self.codes, self.bits).T.contiguous(),
            "qzeros": in_words(self.zeros.T, self.bits),
            "scales": self.scales.T.contiguous(),
            "g_idx": self.g_idx,
            "bits": self.bits,
            "checkpoint_format": "gptq_v2",
        }

    def awq(self):
        rows = torch.arange(len(self.codes)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        qweight, qzeros = (in_words(x[rows].T, 4) for x in (self.codes, self.zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": self.scales.T.contiguous()}

    def compressed_tensors(self):
        return {
            "weight": in_words(self.codes, self.bits),
            "weight_scale": self.scales,
            "weight_zero_point": in_words(self.zeros.T, self.bits).T,
            "weight_g_idx": self.g_idx,
            "weight_shape": torch.tensor(self.codes.shape),
        }


def read(kind, arguments, device=None):
    moved = {key: x.to(device) if torch.is_tensor(x) else x for key, x in arguments.items()}
    return getattr(hg.PackedWeight, f"from_{kind}")(**moved)


def with_order(device="cpu", **sizes):
    return read("gptq", Layer(shuffle=True, **sizes).gptq(), device)
