"""`load_quantized`."""

import json
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode

import hopper_gemm as hg
from tests.helpers import BF16, assert_same
from tests.nn import families
from tests.nn.packed.cases import build, logits

pytest.importorskip("transformers")
checkpoints = pytest.importorskip("tests.nn.packed.checkpoints")
edit_json, edit_tensors, write = checkpoints.edit_json, checkpoints.edit_tensors, checkpoints.write
cardless = pytest.mark.cardless

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
Q = "model.layers.0.self_attn.q_proj"


def compressed(format="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


KINDS = {
    "gptq": (checkpoints.gptq, GPTQ),
    "gptq v2": (partial(checkpoints.gptq, offset=0), GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq ordered": (partial(checkpoints.gptq, is_shuffled=True), GPTQ | {"desc_act": True}),
    "gptq 8": (partial(checkpoints.gptq, bits=8), GPTQ | {"bits": 8}),
    "gptq dynamic": (partial(checkpoints.gptq, bits=8), GPTQ | {"dynamic": {".*": {"bits": 8}}}),
    "awq": (checkpoints.awq, AWQ),
    "compressed": (checkpoints.compressed, compressed(num_bits=4, group_size=64)),
    "compressed fp8": (checkpoints.fp8, compressed("float-quantized", num_bits=8)),
    "fp8": (
        partial(checkpoints.fp8, block=(96, 128)),
        {"quant_method": "fp8", "weight_block_size": [96, 128]},
    ),
    "mxfp4": (checkpoints.mxfp4, {"quant_method": "mxfp4"}),
}


@cardless
@pytest.mark.parametrize(
    ("kind", "family"),
    [
        *((kind, "llama") for kind in KINDS if kind != "mxfp4"),
        ("gptq", "mixtral"),
        ("awq", "qwen3_moe"),
        ("compressed", "olmoe"),
        ("fp8", "deepseek_v3"),
        ("mxfp4", "gpt_oss"),
        ("awq", "gemma3"),
    ],
)
def test_a_checkpoint_gives_the_weights_that_were_meant(kind, family, tmp_path):
    stock = write(tmp_path, build(family), *KINDS[kind])
    ours = hg.nn.load_quantized(tmp_path)
    report = hg.nn.conversion_report(ours)
    assert report.packed and not report.skipped and not ours.training
    assert report.blocks or family == "deepseek_v3"
    families.assert_near([logits(ours)], [logits(stock)])

    ours.save_pretrained(tmp_path / "ours")
    assert_same(logits(hg.nn.load_quantized(tmp_path / "ours")), logits(ours))
    got, want = hg.nn.revert(ours).state_dict(), stock.state_dict()
    assert got.keys() == want.keys() and all(torch.equal(got[key], want[key]) for key in want)


@cardless
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "bert", "mixtral"])
def test_our_own_model_comes_back_from_shards(family, tmp_path):
    skip = "experts" if family == "mixtral" else None
    model = hg.nn.convert(build(family), weights="mxfp4", skip=skip).eval()
    if model.can_generate():
        model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    ours = hg.nn.load_quantized(str(tmp_path))
    families.assert_near([logits(ours)], [logits(model)], 1e-5)
    assert type(ours) is type(model) and ours.num_parameters() == model.num_parameters()
    assert not model.can_generate() or ours.generation_config.max_new_tokens == 7


def test_the_device_the_dtype_and_the_config_are_the_callers(device, tmp_path):
    stock = write(tmp_path, build("llama"), *KINDS["gptq ordered"], ignore="o_proj").to(device)
    options = {"dtype": BF16, "fuse_loss": True, "attn_implementation": "eager"}
    ours = hg.nn.load_quantized(tmp_path, device=device, **options)
    report = hg.nn.conversion_report(ours)
    assert (len(report.packed), len(report.blocks), report.losses) == (6, 1, [""])
    assert ours.config._attn_implementation == "eager"
    assert {x.device.type for x in (*ours.parameters(), *ours.buffers())} == {device}
    families.assert_near([logits(ours)], [logits(stock).to(BF16)], 0.03)


@cardless
def test_no_dense_weight_is_ever_made(tmp_path):
    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and result.is_cpu:
                sizes.add(result.numel())
            return result

    sizes = set()
    write(tmp_path, build("mixtral"), *KINDS["gptq"])
    with Watch():
        hg.nn.load_quantized(tmp_path)
    assert {size for size in sizes if size >= 128 * 256} == {families.VOCAB * 256}


@cardless
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_folder_as_autogptq_left_it(encoding, tmp_path):
    stock = write(tmp_path, build("llama"), checkpoints.gptq, None)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 64}', encoding)
    spare = {
        f"{Q}.bias": torch.zeros(256),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32),
    }
    edit_tensors(tmp_path, spare | {"lm_head.weight": stock.lm_head.weight.detach().clone()})
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-64g.safetensors")
    ours = hg.nn.load_quantized(tmp_path)
    families.assert_near([logits(ours)], [logits(stock)])
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert ours.get_submodule(Q).bias is None


@cardless
def test_a_head_that_the_checkpoint_has_quantised_is_packed(tmp_path):
    stock = write(tmp_path, build("qwen2"), *KINDS["gptq"])
    tensors, stock.lm_head.weight.data = checkpoints.gptq(stock.lm_head.weight.shape)
    head = {f"lm_head.{key}": x.contiguous() for key, x in tensors.items()}
    edit_tensors(tmp_path, head | {"lm_head.weight": None})
    ours = hg.nn.load_quantized(tmp_path, fuse_loss=True).train()
    assert hg.nn.conversion_report(ours).unfused == {"": "its lm_head is packed"}
    families.assert_near(families.step(ours)[:1], families.step(stock)[:1])


def settings(values):
    return lambda folder: edit_json(folder / "config.json", quantization_config=values)


def tensors(changes):
    return lambda folder: edit_tensors(folder, changes)


def text(name, content):
    return lambda folder: (folder / name).write_text(content)


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def index(places):
    def spoil(folder):
        (folder / "model.safetensors").rename(folder / "model-1-of-2.safetensors")
        if places:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    return spoil


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    write(folder, build("llama"), checkpoints.gptq, GPTQ | {"checkpoint_format": "gptq"})
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def folder(files, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


@cardless
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (settings({"quant_method": "hqq"}), "config.json has quant_method = 'hqq'"),
        (settings({"load_in_4bit": True}), "no quant_method"),
        (settings(GPTQ | {"bits": 3}), "config.json has bits = 3"),
        (settings(GPTQ | {"bits": "4"}), "Make it a whole number"),
        (settings(GPTQ | {"bits": 8}), r"q_proj, qzeros is"),
        (settings(GPTQ | {"group_size": 128}), r"q_proj, .*128"),
        (settings(GPTQ | {"checkpoint_format": "marlin"}), "checkpoint_format = 'marlin'"),
        (settings(AWQ | {"version": "gemv"}), "version = 'gemv'"),
        (settings(AWQ), "q_proj, scales is"),
        (settings(compressed("nvfp4-pack-quantized")), "nvfp4"),
        (settings(compressed() | {"transform_config": {"a": 1}}), "transform_config"),
        (settings(None), "q_proj.qweight.* GPTQ or AWQ"),
        (text("quantize_config.json", '{"checkpoint_format": "gptq_v2"}'), "differ in"),
        (text("quantize_config.json", "[]"), "quantize_config.json holds no"),
        (text("config.json", "{"), "cannot read .*config.json"),
        (text("generation_config.json", ""), "cannot read .*generation_config.json"),
        (lambda x: edit_json(x / "config.json", model_type="lama"), "cannot use .*config.json"),
        (lambda x: edit_json(x / "config.json", hidden_act="x"), "cannot build .*config.json"),
        (lambda x: edit_json(x / "config.json", architectures=["GPT2Model"]), "cannot build"),
        (lambda x: edit_json(x / "config.json", intermediate_size=64), "gate_proj.qweight holds"),
        (lambda x: edit_json(x / "config.json", vocab_size=8), "embed_tokens.weight holds"),
        (lambda x: (x / "config.json").unlink(), "no folder with a config.json"),
        (lambda x: (x / "model.safetensors").unlink(), "has no model.safetensors"),
        (truncate, "model.safetensors is damaged"),
        (index(None), "no model.safetensors.index.json"),
        (index({"a": "model-2-of-2.safetensors"}), "model-2-of-2.safetensors is missing"),
        (index({"a": "model-1-of-2.safetensors"}), "lacks a, which the index"),
        (index([1]), "has no weight_map"),
        (tensors({f"{Q}.qzeros": None}), f"lacks the tensor {Q}.qzeros"),
        (tensors({"model.norm.weight": None}), "lacks the tensor model.norm.weight"),
        (tensors({f"{Q}.scales": torch.full((4, 256), torch.nan)}), "q_proj, scales holds a NaN"),
        (
            tensors({"model.norm.weight": torch.ones(256).to(torch.int8)}),
            "norm.weight is torch.int8",
        ),
        (tensors({"model.layers.0.mlp.act.scales": torch.ones(512)}), "act.scales, for which"),
    ],
)
def test_a_bad_checkpoint_names_the_file_or_the_tensor(folder, spoil, message):
    spoil(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        hg.nn.load_quantized(folder)


@cardless
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bf16"},
        {"device": "card"},
        {"device": "meta"},
        {"fuse_loss": 1},
        {"device_map": "auto"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(folder, options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} is"):
        hg.nn.load_quantized(folder, **options)


@cardless
@pytest.mark.parametrize(
    ("kind", "ignore", "message"),
    [("gptq ordered", "$^", "experts, .*activation order"), ("gptq", r"2\.w3", r"experts\.2\.w3")],
)
def test_experts_that_moe_cannot_take_are_named(kind, ignore, message, tmp_path):
    write(tmp_path, build("mixtral"), *KINDS[kind], ignore)
    with pytest.raises(ValueError, match=message):
        hg.nn.load_quantized(tmp_path)


@cardless
@pytest.mark.parametrize(
    ("quantise", "values", "lost", "is_needed"),
    [
        (*KINDS["gptq ordered"], "g_idx", True),
        (checkpoints.gptq, GPTQ | {"desc_act": False}, "g_idx", False),
        (checkpoints.gptq, GPTQ | {"desc_act": True, "static_groups": True}, "g_idx", False),
        (checkpoints.compressed, compressed(symmetric=False), "weight_zero_point", True),
        (checkpoints.compressed, compressed(actorder="group"), "weight_g_idx", True),
        (checkpoints.compressed, compressed(actorder="weight"), "weight_g_idx", False),
    ],
)
def test_a_tensor_that_the_config_promises_may_not_be_lost(
    quantise, values, lost, is_needed, tmp_path
):
    stock = write(tmp_path, build("llama"), quantise, values)
    edit_tensors(tmp_path, {f"{Q}.{lost}": None})
    if is_needed:
        with pytest.raises(ValueError, match=f"lacks the tensor {Q}.{lost}"):
            hg.nn.load_quantized(tmp_path)
    else:
        families.assert_near([logits(hg.nn.load_quantized(tmp_path))], [logits(stock)])
