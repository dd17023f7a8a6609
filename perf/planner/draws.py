"""Random products and convolutions, with sizes like those of real models."""

import itertools
import math
import random
from collections.abc import Callable, Iterator

from hopper_gemm.bench.convolution.workload import Convolution, square
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm

HEAVY_FLOPS = 3e10  # above this a call reaches the power limit, and needs long windows


class _Draw(random.Random):
    def size(self, low: int, high: int, multiple: int = 1) -> int:
        """Each octave is as likely as another."""
        drawn = math.exp(self.uniform(math.log(low), math.log(high)))
        return max(multiple, round(drawn / multiple) * multiple)

    def weight(self) -> tuple[int, int]:
        """N and K: a model's width, and that of one of its layers."""
        sides = [self.size(1024, 8192, self.choice([128, 256, 512, 1024]))]
        sides += [self.size(1024, 28672, self.choice([128, 256, 512, 1024]))]
        self.shuffle(sides)
        return sides[0], sides[1]

    def rows(self) -> int:
        """A server's step. Most have more rows than one narrow tile holds."""
        return self.size(*self.choice([(1, 32), (17, 160), (129, 640), (129, 2500), (513, 2500)]))


def _serving(draw: _Draw) -> Gemm:
    return Gemm(Shape(draw.rows(), *draw.weight()))


def _float8(draw: _Draw) -> Gemm:
    return Gemm(Shape(draw.rows(), *draw.weight()), "fp8")


def _lora(draw: _Draw) -> Gemm:
    """Each of an adapter's six products, forward and backward."""
    tokens, width = draw.size(256, 16384, 8), draw.weight()[0]
    rank = draw.choice([8, 16, 16, 32, 64, 128])
    down, up = (tokens, rank, width), (tokens, width, rank)
    sizes, layout = draw.choice(
        [(x, layout) for x in (down, up) for layout in ("nt", "nn")]
        + [((rank, width, tokens), "tn"), ((width, rank, tokens), "tn")]
    )
    return Gemm(Shape(*sizes, layout))


def _small(draw: _Draw) -> Gemm:
    """Up to the layers of a small encoder."""
    return Gemm(Shape(draw.size(32, 6000, 8), draw.size(64, 4096, 64), draw.size(64, 3072, 64)))


def _batched(draw: _Draw) -> Gemm:
    """Attention's two products, or tiny cubes."""
    length, head, side = draw.size(32, 1024, 8), draw.choice([32, 64, 128]), draw.size(16, 512, 8)
    sizes, layout = draw.choice(
        [((length, length, head), "nt"), ((length, head, length), "nn"), ((side,) * 3, "nn")]
    )
    batch = draw.size(8, max(16, min(4096, (1 << 25) // max(sizes) ** 2)))
    return Gemm(Shape(*sizes, layout, batch))


def _float32(draw: _Draw) -> Gemm:
    m, n, k = draw.size(1, 8192), draw.size(16, 8192, 4), draw.size(16, 8192, 4)
    if draw.random() < 0.15:
        side = draw.size(16, 256, 4)
        return Gemm(Shape(side, side, side, "nn", draw.size(8, (1 << 22) // side**2)), "fp32")
    return Gemm(Shape(m, n, k, draw.choice(["nt", "nt", "nn"])), "fp32")


def _training(draw: _Draw) -> Gemm:
    """A layer's forward product, or one of its two gradients."""
    tokens, (n, k) = draw.size(3072, 16384, 1024), draw.weight()
    if draw.random() < 0.3:  # a small model takes more tokens
        tokens, n, k = 4 * tokens, draw.size(768, 4096, 256), draw.size(768, 2048, 256)
    shapes = Shape(tokens, n, k), Shape(tokens, k, n, "nn"), Shape(n, k, tokens, "tn")
    return Gemm(draw.choice(shapes))


KINDS: dict[str, Callable[[_Draw], Gemm]] = {
    "serving": _serving,
    "fp8": _float8,
    "lora": _lora,
    "small": _small,
    "batched": _batched,
    "fp32": _float32,
    "training": _training,
}


def products(kind: str, seed: int, count: int) -> list[Gemm]:
    draw = _Draw(f"{kind} {seed}")
    return [KINDS[kind](draw) for _ in range(count)]


def convolutions(seed: int, count: int) -> list[Convolution]:
    """Layers that take from some microseconds to under a millisecond."""
    layers = _convolutions(_Draw(f"convolutions {seed}"))
    return list(itertools.islice((x for x in layers if 5e9 < x.flops < 3e11), count))


def _convolutions(draw: _Draw) -> Iterator[Convolution]:
    while True:
        channels = draw.size(64, 1280, draw.choice([32, 64, 128]))
        filters = channels * draw.choice([1, 1, 2, 4]) // draw.choice([1, 1, 2])
        kernel, stride = draw.choice([1, 3, 3, 3, 3, 5]), draw.choice([1, 1, 1, 2])
        yield square(draw.size(1, 256), channels, filters, draw.size(7, 256), kernel, stride)
