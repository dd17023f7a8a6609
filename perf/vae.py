"""The decoder of Stable Diffusion's VAE, in plain `torch.nn`."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

LATENT_CHANNELS = 4
WIDTHS = (512, 512, 256, 128)
_BLOCKS = 3  # at each width


def decoder(widths: Sequence[int] = WIDTHS) -> nn.Sequential:
    """Every width but the last ends by doubling the image's size."""
    width = widths[0]
    parts: list[nn.Module] = [nn.Conv2d(LATENT_CHANNELS, LATENT_CHANNELS, 1)]
    parts += [_convolution(LATENT_CHANNELS, width)]
    parts += [_Residual(width, width), _Attention(width), _Residual(width, width)]
    for level, filters in enumerate(widths):
        for _ in range(_BLOCKS):
            parts.append(_Residual(width, filters))
            width = filters
        if level < len(widths) - 1:
            parts += [nn.Upsample(scale_factor=2, mode="nearest"), _convolution(width, width)]
    return nn.Sequential(*parts, _norm(width), nn.SiLU(), _convolution(width, 3))


class _Residual(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = _norm(channels), _convolution(channels, filters)
        self.norm2, self.conv2 = _norm(filters), _convolution(filters, filters)
        self.shortcut = nn.Identity() if channels == filters else nn.Conv2d(channels, filters, 1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(functional.silu(self.norm1(x)))
        out: Tensor = self.shortcut(x) + self.conv2(functional.silu(self.norm2(hidden)))
        return out


class _Attention(nn.Module):
    """One head, over all the pixels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _norm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.norm(x).flatten(2).mT
        heads = (layer(pixels).unsqueeze(1) for layer in (self.query, self.key, self.value))
        mixed: Tensor = self.out(functional.scaled_dot_product_attention(*heads).squeeze(1))
        return x + mixed.mT.reshape(x.shape)


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, channels, eps=1e-6)


def _convolution(channels: int, filters: int) -> nn.Conv2d:
    return nn.Conv2d(channels, filters, 3, padding=1)
