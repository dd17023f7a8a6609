import itertools
import random
import threading

import pytest
import torch
from torch import nn

import hopper_gemm as hg
from hopper_gemm.nn import meta_copies, warm_up
from hopper_gemm.plan.card import H100
from hopper_gemm.runtime import background, cache, compiler, gpu
from hopper_gemm.runtime.rehearsal import rehearsing
from tests.helpers import BF16, FP32, run_python
from tests.nn.models import small


def layers(dtype=BF16, device="meta", width=1024):
    options = {"device": device, "dtype": dtype}
    mlps = (hg.nn.GatedMLP(width, 3 * width, **options) for _ in range(2))
    return nn.Sequential(hg.nn.Linear(width, width, **options), *mlps)


def launched_by(model, shape, trains=True):
    x = next(model.parameters()).new_empty(*shape, 1024).requires_grad_()
    with rehearsing(H100) as kernels, torch.set_grad_enabled(trains):
        result = model(x)
        if trains:
            result.backward(torch.empty_like(result))
    return set(kernels)


def first_kernels(model, count):
    return list(itertools.islice(warm_up.kernels_of(model, H100), count))


def names(model):
    return [type(module).__name__ for module in meta_copies.of_launchers(model).values()]


def test_the_kernels_of_a_training_step_come_first_and_other_lengths_rarely_miss():
    model = layers()
    kernels, step = list(warm_up.kernels_of(model, H100)), launched_by(model, (2, 2048))
    assert set(kernels[: len(step)]) == step and len(set(map(repr, kernels))) == len(kernels)
    choose = random.Random(0).randint
    needed = set()
    for trains in [True, False] * 30:
        needed |= launched_by(model, (choose(1, 4), choose(1, 1 << choose(0, 12))), trains)
    assert len(needed) > 3 * len(step) and len(needed - set(kernels)) <= 1


def test_an_fp32_model_is_expected_in_bf16_first_and_then_in_fp32():
    assert first_kernels(layers(FP32), 8) == first_kernels(layers(BF16), 8)
    assert launched_by(layers(FP32), (4096,)) <= set(first_kernels(layers(FP32), 40))
    assert not torch.is_autocast_enabled("cpu") and torch.is_autocast_cache_enabled()


@pytest.mark.parametrize("float8", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_real_models_step_is_among_the_first_kernels(kind, float8):
    pytest.importorskip("transformers")
    model = hg.nn.convert(small(kind).to(BF16), float8=float8)
    kernels = first_kernels(model, 40)
    tokens = torch.empty(32, 128, dtype=torch.long, device="meta")
    with rehearsing(H100) as step:
        # Without a cache, `transformers` would read the positions, to see if they are packed.
        logits = model.to("meta")(tokens, use_cache=True).logits
        logits.backward(torch.empty_like(logits))
    assert step and set(step) <= set(kernels)


def test_a_loss_is_rehearsed_with_targets():
    loss = hg.nn.LinearCrossEntropyLoss(256, 1000, device="meta", dtype=BF16)
    assert first_kernels(loss, 1)[0].name == "target_logits_bf16_aligned"


def test_only_distinct_outermost_modules_are_rehearsed():
    model = layers()
    assert names(model) == ["Linear", "GatedMLP"]
    model[1].up_proj.register_forward_hook(print)  # so that MLP calls its layers one by one
    assert names(model) == ["Linear", "Linear", "Linear", "GatedMLP"]


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.layer_idx, self.layer = index, hg.nn.Linear(64, 64, dtype=BF16)

    def _rehearse(self, tokens):
        return hg.transpose(self.layer.weight.new_empty(tokens, 64))


class Model(nn.Sequential):
    def get_output_embeddings(self):
        return None

    def _rehearse(self, tokens):
        raise ValueError("no rehearsal")


def test_a_module_may_rehearse_itself():
    assert names(Model(Block(0), Block(1))) == ["Model", "Block"]
    assert first_kernels(Block(0), 1)[0].name.startswith("transpose")


def test_the_model_and_the_random_numbers_are_left_alone():
    model, calls = layers(FP32, "cpu", width=64).eval(), []
    for module in model:
        module.register_forward_hook(lambda *_: calls.append(1))
        module.forward = lambda *_: calls.append(1)
    before = [x.clone() for x in model.parameters()], torch.get_rng_state()
    with torch.inference_mode():
        assert len(first_kernels(model, 20)) == 20
    torch.testing.assert_close((list(model.parameters()), torch.get_rng_state()), before)
    assert not calls and not any(module.training for module in model.modules())
    assert all(x.grad is None for x in model.parameters())


class FakePool:
    """Takes kernels, and has nothing to compile."""

    done = total = 0

    def __init__(self):
        self.added = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def add(self, kernels, is_urgent):
        self.added += [(kernel, is_urgent) for kernel in kernels]

    def close(self):
        pass

    def poll(self):
        return False


@pytest.fixture
def pool(tmp_path, monkeypatch):
    """A machine that seems to have one H100, which the program has started."""
    monkeypatch.setenv("HOPPER_GEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("HOPPER_GEMM_WARM_UP")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(gpu, "is_hopper", lambda device: True)
    monkeypatch.setattr(gpu, "check_supported", lambda device: None)
    monkeypatch.setattr(gpu, "guess_card", lambda device: H100)
    monkeypatch.setattr(compiler, "dsl", lambda: None)
    monkeypatch.setattr(warm_up, "_warmed", set())
    monkeypatch.setattr(warm_up, "_URGENT_SECONDS", 0.5)  # a fake pool compiles nothing
    monkeypatch.setattr(background, "Pool", lambda: fake)
    fake = FakePool()
    yield fake
    monkeypatch.undo()  # before any teardown asks about CUDA


def test_a_second_model_adds_nothing_and_a_second_run_rehearses_little(pool, monkeypatch):
    warm_up.warm_up(layers()[0]).join()
    first, urgent = {x for x, _ in pool.added}, {x for x, is_urgent in pool.added if is_urgent}
    assert launched_by(layers()[0], (4096,)) <= urgent < first
    assert warm_up.warm_up(layers()[0]) is None

    scenes, rehearse = [], warm_up._rehearse
    monkeypatch.setattr(warm_up, "_rehearse", lambda *x: scenes.append(x) or rehearse(*x))
    warm_up._warmed.clear()
    pool.added.clear()
    warm_up.warm_up(layers()[0]).join()
    assert {kernel for kernel, _ in pool.added} == first and len(scenes) == 3


def test_a_model_on_the_cpu_waits_for_the_program_to_start_cuda(pool, monkeypatch):
    asked, started = threading.Semaphore(0), threading.Event()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: asked.release() or started.is_set())
    thread = warm_up.warm_up(Block(0))
    assert asked.acquire(timeout=60) and asked.acquire(timeout=60) and not pool.added
    started.set()
    thread.join()
    assert pool.added


def test_another_card_gets_nothing(pool, monkeypatch):
    monkeypatch.setattr(gpu, "is_hopper", lambda device: False)
    warm_up.warm_up(layers()).join()
    assert not pool.added and not cache.folder().exists()


def test_nothing_starts_when_it_is_off_or_has_no_cache_or_no_card(pool, monkeypatch):
    monkeypatch.setenv("HOPPER_GEMM_WARM_UP", "0")
    assert warm_up.warm_up(layers()) is None
    monkeypatch.delenv("HOPPER_GEMM_WARM_UP")
    cache.folder().touch()
    assert warm_up.warm_up(layers()) is None
    cache.folder().unlink()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert warm_up.warm_up(layers()) is None


def test_no_error_reaches_the_program(pool, capfd):
    assert warm_up.warm_up("no model") is None
    warm_up.warm_up(Model(Block(0))).join()
    assert pool.added and capfd.readouterr() == ("", "")


@pytest.mark.gpu
def test_a_step_on_the_card_finds_its_kernels_and_warming_up_makes_no_context(tmp_path):
    code = """
        import time, torch, hopper_gemm as hg
        from hopper_gemm.nn import warm_up
        from hopper_gemm.runtime import cache, compiler, driver
        layer = hg.nn.Linear(1024, 1024, dtype=torch.bfloat16)
        thread = warm_up.warm_up(layer)
        assert not torch.cuda.is_initialized()
        torch.cuda.init()
        while not list(cache.folder().glob("gemm*.o")):
            assert thread.is_alive()
            time.sleep(0.1)
        assert driver.call("cuDevicePrimaryCtxGetState", 0)[1] == 0
        thread.join()
        compiler.build = None
        x = torch.ones(4096, 1024, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        layer.cuda()(x).backward(torch.ones_like(x))
        print(torch.allclose(x.grad[0].float(), layer.weight.float().sum(0), 0.02, 0.02))
    """
    assert run_python(code, HOPPER_GEMM_CACHE_DIR=tmp_path, HOPPER_GEMM_WARM_UP=1) == "True"
