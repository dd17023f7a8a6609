import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load, load_file, save

from hopper_gemm import PackedWeight
from tests.helpers import ROOT
from tests.ops.packed.weights import KINDS, assert_same_weight, quantized, values, with_order

VERSION_1 = load_file(ROOT / "tests/data/packed-v1.safetensors")


def by_safetensors(weight):
    stored = load(save({f"layer.{key}": x for key, x in weight.state_dict().items()}))
    state = {key: x.to(weight.device) for key, x in stored.items()}
    return PackedWeight.from_state_dict(state | {"other.zeros": torch.ones(1)}, "layer.")


def by_torch(weight, **keywords):
    torch.save(weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, **keywords)


def by_pickle(weight):
    return pickle.loads(pickle.dumps(weight))


@pytest.mark.parametrize("through", [by_safetensors, by_torch, by_pickle, copy.deepcopy])
def test_a_round_trip_changes_nothing(through, device):
    experts = torch.randn(2, 5, 200, device=device).half()
    for weight in (with_order(device), *(quantized(experts, kind) for kind in KINDS)):
        loaded = through(weight)
        assert_same_weight(loaded, weight)
        assert loaded.state_dict()["codes"].data_ptr() != weight.state_dict()["codes"].data_ptr()


def test_meta_weights_load_and_copy():
    weight = with_order()
    with torch.device("meta"):
        loaded = copy.deepcopy(by_torch(weight, map_location="meta"))
    assert repr(loaded) == repr(weight.to("meta"))


def test_a_view_of_some_rows_is_saved_with_its_padding():
    weight = torch.randn(40, 256)
    view = PackedWeight(quantized(weight, "int4")._packed.halves()[1])
    assert_same_weight(by_safetensors(view), quantized(weight[20:], "int4"))


def test_loading_copies_only_what_the_kernel_could_not_read(device):
    weight = quantized(torch.randn(20, 256, device=device), "int4")
    state = weight.state_dict()
    flat = torch.cat([state["codes"].new_zeros(1), state["codes"].flatten()])
    state |= {"codes": flat[1:].view(20, -1), "scales": state["scales"].T.contiguous().T}
    loaded = PackedWeight.from_state_dict(state)
    assert_same_weight(loaded, weight)
    codes, scales, zeros, *_ = loaded._packed
    assert codes.data_ptr() % 16 == 0 and scales.is_contiguous()
    assert zeros.data_ptr() == state["zeros"].data_ptr()


@pytest.mark.parametrize("name", ["int4", "int4_experts", "int4_order", "int8", "fp8", "mxfp4"])
def test_version_1_still_opens(name, device):
    weight = PackedWeight.from_state_dict(VERSION_1, f"{name}.").to(device)
    assert weight.format == name.split("_")[0]
    assert torch.equal(values(weight).cpu(), VERSION_1[f"{name}.expected"])


def test_a_pickle_of_version_1_still_opens():
    weight = torch.load(ROOT / "tests/data/packed-v1.pt", weights_only=True)
    assert torch.equal(values(weight), VERSION_1["int4_order.expected"])


@pytest.mark.parametrize(("name", "bits"), [("int4", 4), ("int4_order", 4), ("int8", 8)])
def test_version_1_is_as_the_manual_says(name, bits):
    stored = {key.split(".")[1]: x for key, x in VERSION_1.items() if key.startswith(f"{name}.")}
    version, format, group_size, depth, *_ = stored["header"].tolist()
    assert (version, format.to_bytes(4, "little")) == (1, f"int{bits}".encode())
    for row, words in enumerate(stored["codes"].view(torch.int32).tolist()):
        for column in range(depth):
            run, place = divmod(column, 128 // bits)
            j, w, h = place // 8, place // 2 % 4, place % 2
            code = (words[4 * run + w] >> (16 * h + bits * j)) % 2**bits
            group = column // group_size, row
            zero = stored["zeros"][group].item() if "zeros" in stored else 2 ** (bits - 1)
            own_column = stored["order"][column] if "order" in stored else column
            value = (code - zero) * stored["scales"][group].float()
            assert stored["expected"][row, own_column] == value


def put(index, value):
    def change(tensor):
        tensor.view(-1)[index] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        *((f"int4_order.{x}", None, "is missing") for x in ("header", "codes", "zeros", "order")),
        ("int4.header", put(0, 2), "has version 2 .* Upgrade"),
        ("int4.header", lambda x: torch.tensor([7, 0]), "has version 7"),
        ("int4.header", put(0, 0), "is not the header"),
        ("int4.header", lambda x: x[:-1], "is not the header"),
        ("int4.header", lambda x: x[0], "is not the header"),
        ("int4.header", lambda x: x.float(), "is torch.float32"),
        ("int4.header", lambda x: x.to("meta"), "is on the meta device"),
        ("int4.header", put(1, int.from_bytes(b"nf4", "little")), "names the format 'nf4'"),
        ("int4.header", put(1, -1), "names the format"),
        *(("int4.header", put(2, size), "describes no weight") for size in (0, -1, 24, 96)),
        ("int4.header", put(3, -32), "describes no weight"),
        ("int4.header", put(4, 1), "describes no weight"),
        ("int4.header", put(6, 2), "describes no weight"),
        ("fp8.header", put(5, 1), "describes no weight"),
        ("mxfp4.header", put(2, 64), "describes no weight"),
        ("int4.codes", lambda x: x.half(), "is torch.float16.*without a cast"),
        ("int4.codes", lambda x: x[:, :-16], r"is \(3, 32\), and must be \(3, 48\)"),
        ("int4.codes", lambda x: x[0], r"is \(48,\)"),
        ("fp8.codes", put(3, 0x7F), "holds a NaN"),
        ("fp8.codes", put(3, 0xFF), "holds a NaN"),
        ("int4.scales", lambda x: x[:, :3], r"is \(3, 3\), and must be \(3, 16\)"),
        ("int4.scales", lambda x: x.byte(), "is torch.uint8"),
        ("int4.scales", lambda x: x.to("meta"), "is on meta"),
        ("int4.scales", put(1, torch.nan), "holds a NaN"),
        ("int8.scales", put(1, -torch.inf), "holds a NaN or an infinity"),
        ("mxfp4.scales", put(1, 255), "holds a NaN"),
        ("mxfp4.scales", lambda x: x.float(), "is torch.float32"),
        ("int4.zeros", put(1, 16), "holds a zero point above 15"),
        ("int4.zeros", lambda x: x[1:], r"is \(2, 16\)"),
        ("int4_order.order", lambda x: x.clamp(min=1), "is not a permutation"),
        ("int4_order.order", lambda x: x[1:], r"is \(63,\)"),
        ("int4_order.order", lambda x: x.long(), "is torch.int64"),
    ],
)
def test_damage_is_named(name, change, words):
    state = {key: x for key, x in VERSION_1.items() if key != name}
    if change is not None:
        state[name] = change(VERSION_1[name].clone())
    with pytest.raises(ValueError, match=f"^{name} {words}"):
        PackedWeight.from_state_dict(state, name.split(".")[0] + ".")


@pytest.mark.parametrize(
    ("mapping", "prefix", "error", "words"),
    [
        (VERSION_1 | {"int8.zeros": torch.ones(1)}, "int8.", ValueError, "int8.zeros is there"),
        (VERSION_1 | {"int4.zeros": None}, "int4.", TypeError, "int4.zeros is a NoneType"),
        (VERSION_1, "int4", ValueError, "int4header is missing.*prefix"),
        (VERSION_1, None, TypeError, "prefix is None"),
        ("model.safetensors", "", TypeError, "mapping is a str"),
    ],
)
def test_bad_arguments(mapping, prefix, error, words):
    with pytest.raises(error, match=words):
        PackedWeight.from_state_dict(mapping, prefix)
