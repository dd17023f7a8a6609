"""Prepared calls, run on CPU tensors with launchers that only record their arguments."""

import contextlib
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import Config, torch_private
from hopper_gemm import epilogues as ep
from hopper_gemm.gemm import memo
from hopper_gemm.gemm.prepare import Declined, prepare
from hopper_gemm.gemm.request import Operand, Options, Request
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.gemm.addresses import Addresses, address_count
from hopper_gemm.runtime import cache, compiler
from tests.helpers import BF16, E4M3, FP32

COUNTERS, HANDLE = 0xC0C0, 0x57


class Launch(NamedTuple):
    kernel: Any
    numbers: list  # its arguments from the first address up to the stream

    @property
    def addresses(self):
        return Addresses.unflatten(self.kernel, self.numbers[: address_count(self.kernel)])


class Context:
    card = H100


@pytest.fixture
def rig(monkeypatch):
    """`rig.run(request)` gives the results. `launches` and `allocated` say what it did."""
    rig = SimpleNamespace(launches=[], allocated=[])
    rig.stream = SimpleNamespace(
        context=Context(), handle=HANDLE, turn=contextlib.nullcontext(), counters=lambda: COUNTERS
    )

    def launcher(kernel):
        def launch(*arguments):
            *numbers, handle = (x for x in arguments if x != "fixed")
            assert handle == HANDLE
            rig.launches.append(Launch(kernel, numbers))

        return launch

    def allocate(shape, strides, dtype):
        rig.allocated.append(torch.empty_strided(shape, strides, dtype=dtype))
        return rig.allocated[-1]

    def run(request):
        rig.launches.clear(), rig.allocated.clear()
        arguments = request, rig.stream, request.options, request.tensors()
        prepared, addresses = memo.recall(prepare, *arguments)
        return prepared(rig.stream, addresses, request) if callable(prepared) else prepared

    monkeypatch.setattr(cache, "launcher", launcher)
    monkeypatch.setattr(compiler, "freeze", lambda _: "fixed")
    monkeypatch.setattr(torch_private, "empty_strided_cuda", allocate)
    monkeypatch.setattr(memo, "_prepared", {})
    rig.run = run
    return rig


def new(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def at(*tensors):
    return tuple(x.data_ptr() for x in tensors)


def test_a_warm_call_takes_the_new_tensors_addresses(rig):
    shared = new(64, 64)
    for a, b in [(shared, shared), (new(64, 64), new(64, 64))]:
        [out] = rig.run(Request(Operand(a), Operand(b), Options(config=Config())))
        [gemm] = rig.launches
        assert gemm.addresses == Addresses(at(a), at(b), (), at(out), (), (), 0, 0, 0)
    assert len(memo._prepared) == 1 and len(rig.allocated) == 1


@pytest.mark.parametrize("is_pair", [False, True])
def test_what_a_gate_halves_arrives_as_two_parts(rig, is_pair):
    x, weight, bias, residual = new(48, 64), new(160, 64).T, new(161)[1:], new(48, 80)
    gate, up = (new(80, 64).T, new(80, 64).T) if is_pair else weight.chunk(2, 1)
    b = Operand(gate, partner=Operand(up)) if is_pair else Operand(weight)
    epilogue = ep.Bias(bias) >> ep.Keep() >> ep.SwiGLU() >> ep.Residual(residual, 2, 3)
    out, kept, sums = rig.run(Request.with_epilogue(Operand(x), b, epilogue >> ep.RowSum()))
    [gemm] = rig.launches
    assert gemm.addresses == Addresses(
        a=at(x),
        b=at(gate, up),
        further=(),
        out=at(out, *kept.chunk(2, 1)),
        inputs=at(*bias.chunk(2), residual),
        reductions=at(rig.allocated[2]),
        scales=0,
        workspace=0,
        counters=0,
    )
    assert gemm.numbers[-2:] == [2, 3] and sums.shape == (48,)


def test_a_swap_exchanges_the_operands_and_their_block_scales(rig):
    a, b = new(16, 256, dtype=E4M3), new(384, 256, dtype=E4M3).T
    of_a, of_b = new(16, 2, dtype=FP32), new(2, 3, dtype=FP32)
    config = Config(tile_m=64, tile_n=16, tile_k=128, cluster=None, swap_ab=True)
    rig.run(Request(Operand(a, of_a), Operand(b, of_b), Options(config=config)))
    pack, gemm = rig.launches
    assert pack.numbers == [gemm.addresses.scales, *at(of_b, of_a)]
    assert (*gemm.addresses.a, *gemm.addresses.b) == at(b, a)


def test_a_pairs_row_scales_lead_the_epilogues_inputs(rig):
    a, gate, up = new(48, 64, dtype=E4M3), *(new(80, 64, dtype=E4M3).T for _ in range(2))
    rows, of_gate, of_up = new(48, 1, dtype=FP32), new(1, 80, dtype=FP32), new(dtype=FP32)
    b, bias = Operand(gate, of_gate, Operand(up, of_up)), new(80)
    rig.run(Request.with_epilogue(Operand(a, rows), b, ep.SwiGLU() >> ep.Bias(bias)))
    [gemm] = rig.launches
    assert gemm.addresses.inputs == at(rows, rows, of_gate, of_up, bias)


def test_copies_and_the_workspace_have_their_own_parts_of_one_allocation(rig):
    a, b = new(256, 4097)[:, 1:], new(256, 4099)[:, :4096].T
    config = Config(cluster=None, stream_k=True)
    rig.run(Request(Operand(a), Operand(b), Options(config=config)))
    of_a, of_b, gemm = rig.launches
    named, (_, scratch) = gemm.addresses, rig.allocated
    assert (of_a.numbers, of_b.numbers) == ([*at(a), named.a[0]], [*at(b), *named.b])
    starts = [address - scratch.data_ptr() for address in (named.a[0], *named.b, named.workspace)]
    assert starts == [0, a.nbytes, 2 * a.nbytes] and named.counters == COUNTERS
    assert scratch.nbytes - starts[-1] == hg.explain(a, b, config=config).workspace_bytes


def test_a_float8_layer_is_one_prepared_call(rig):
    x, weight = new(256, 512), new(384, 512)
    options = Options(float8="row", transposes_b=True, config=Config(tile_k=128))
    [out] = rig.run(Request(Operand(x), Operand(weight), options))
    of_x, of_weight, gemm = rig.launches
    named = gemm.addresses
    assert of_x.numbers[:3] == [*at(x), named.a[0], named.inputs[0]]
    assert of_weight.numbers[:3] == [*at(weight), *named.b, named.inputs[1]]
    assert (out.shape, out.dtype, len(rig.allocated)) == ((256, 384), BF16, 2)


def test_map_takes_the_tensors_in_the_order_in_which_they_are_listed():
    tensors, seen = [new(index) for index in range(13)], []
    a = Operand(*tensors[:2])
    b = Operand(*tensors[2:4], Operand(*tensors[5:7], zeros=tensors[7]), zeros=tensors[4])
    request = Request(a, b, Options(), tensors[8], tensors[9:12], (), tensors[12:])
    request.map(lambda x: seen.append(len(x)))
    assert seen == [len(x) for x in request.tensors()] == list(range(13))


def test_each_reason_for_declining(rig):
    a, b, memory = Operand(new(64, 64)), Operand(new(64, 64)), new(3, 64, 64)
    scattered = new(2, 2, 2, 64, 64).permute(2, 1, 0, 3, 4)
    batch = Operand(new(2, 2, 2, 64, 64))
    requests = [
        (Request(Operand(new(64, 0)), Operand(new(0, 64))), Declined.EMPTY),
        (Request(a, b, out=new(0)), Declined.OUT),
        (Request(a, b, out=b.data), Declined.OUT),
        (Request(batch, b, out=scattered), Declined.OUT),
        (Request.with_epilogue(batch, b, ep.Residual(scattered)), Declined.INPUTS),
        (Request.with_epilogue(a, b, ep.Quantize((128, 1))), Declined.QUANTIZE),
        (
            Request.with_epilogue(a, b, ep.Residual(memory[0]), memory.flatten(0, 1)[8:72]),
            Declined.OUT,
        ),
    ]
    for request, reason in requests:
        assert rig.run(request) is reason and not rig.launches
    for out in memory[:2]:  # the input itself, and the memory just past it
        assert rig.run(Request.with_epilogue(a, b, ep.Residual(memory[0]), out))[0] is out


def test_a_plan_is_made_under_the_settings_that_it_is_remembered_by(rig, monkeypatch):
    def change_them(_):
        hg.options(max_sms=None)  # as another thread might, in the midst of planning

    request = Request(Operand(new(2048, 64)), Operand(new(64, 4096)), Options(check=change_them))
    monkeypatch.setattr(compiler, "freeze", lambda x: seen.append(x) or "fixed")
    seen = []
    with hg.options(max_sms=4):
        rig.run(request)
    [arguments] = seen
    schedule = arguments.schedule
    assert schedule.workers.value * schedule.block_m * schedule.block_n <= 4


def test_a_tensor_without_strides_gets_the_checks_error(rig):
    with pytest.raises(NotImplementedError, match="b is sparse"):
        rig.run(Request(Operand(new(8, 8)), Operand(new(8, 8).to_sparse())))


def test_a_grouped_product_follows_its_table_and_only_new_results_are_filled(rig):
    x, weights, index, offs = (
        new(9, 64),
        new(3, 64, 32),
        new(40, dtype=torch.int32),
        new(3, dtype=torch.int32),
    )
    out, kept = new(40, 64).chunk(2, 1)
    epilogue = ep.Keep() >> ep.Keep() >> ep.RowSum()
    request = Request.with_epilogue(Operand(x, index=index), Operand(weights), epilogue, out)
    request.outs, request.offs = [kept], offs
    *_, last, _ = rig.run(request)
    (table, gemm), (_, partials, scratch) = rig.launches, rig.allocated
    assert table.numbers == [*at(offs, scratch, last, partials), 0, 0]
    assert gemm.addresses.groups == at(scratch, index) and gemm.addresses.a == at(x)
    assert gemm.addresses.out == at(out, kept, last) and partials.T.is_contiguous()


@pytest.mark.parametrize("x", [new(9, 64, dtype=FP32), new(9, 65)[:, 1:], new(9, 64)[:, :60]])
def test_rows_that_threads_cannot_copy_whole_are_gathered_ahead(rig, x):
    index, offs = new(40, dtype=torch.int32), new(3, dtype=torch.int32)
    weights = new(3, x.shape[1], 32, dtype=x.dtype)
    assert rig.run(Request(Operand(x, index=index), Operand(weights), offs=offs)) is Declined.GATHER
