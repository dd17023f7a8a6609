import pytest

import hopper_gemm as hg
from hopper_gemm.ops.aten import rule
from tests.helpers import integers


@pytest.fixture
def any_size(monkeypatch):
    for name in ("MIN_FLOPS", "MIN_SIZE", "MIN_RAGGED_SIZE"):
        monkeypatch.setattr(rule, name, 0)


@pytest.fixture
def new(device, any_size, monkeypatch):
    """Makes small integers on the device whose products `accelerate` takes."""
    monkeypatch.setattr(hg.accelerate, "_dispatch_key", device.upper())
    return lambda *shape, **options: integers(*shape, device=device, **options)
