"""The convolutions that `bench` times by default: a sample of the layers of three models."""

import dataclasses

from hopper_gemm.bench.convolution.workload import Convolution, square

# The numbers are the batch, the channels, the filters and the size of the image.
_LAYERS = {
    "resnet50": [
        square(256, 3, 64, 224, kernel=7, stride=2),
        square(256, 64, 64, 56),
        square(256, 128, 128, 28),
        square(256, 256, 256, 14),
        square(256, 512, 512, 7),
        square(256, 128, 128, 56, stride=2),
        square(256, 64, 256, 56, kernel=1),
        square(256, 1024, 256, 14, kernel=1),
        square(256, 512, 1024, 28, kernel=1, stride=2),
    ],
    "unet": [  # Stable Diffusion's
        square(16, 320, 320, 64),
        square(16, 640, 640, 32),
        square(16, 1280, 1280, 16),
        square(16, 1280, 1280, 8),
        square(16, 1920, 640, 32),
        square(16, 320, 320, 64, stride=2),
    ],
    "vae": [  # its decoder
        square(4, 512, 512, 64),
        square(4, 512, 512, 128),
        square(4, 256, 256, 256),
        square(4, 256, 128, 512),
        square(4, 128, 128, 512),
        square(4, 128, 3, 512),
    ],
}
NAMES = tuple(_LAYERS)


def suite(name: str) -> list[Convolution]:
    if name.lower() not in _LAYERS:
        raise ValueError(
            f"there is no suite {name!r} of convolutions. Choose from: {', '.join(NAMES)}."
        )
    return [dataclasses.replace(layer, suite=name.lower()) for layer in _LAYERS[name.lower()]]


def all_layers() -> list[Convolution]:
    return [layer for name in NAMES for layer in suite(name)]
