"""DDP, FSDP2 and tensor parallelism: two gloo processes on the CPU, a world of one on the GPU."""

import copy
import os
import sys

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hopper_gemm as hg
from tests.helpers import output_of, start_python, with_gradients
from tests.ops.classifier.losses import (
    assert_gradient,
    exact_linear_loss,
    layer,
    results_and_gradients,
)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def data_parallel(model, mesh):
    return nn.parallel.DistributedDataParallel(model)


def fully_sharded(model, mesh):
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    plan = {"0.gate_proj": ColwiseParallel(), "0.up_proj": ColwiseParallel()}
    return parallelize_module(model, mesh, plan | {"0.down_proj": RowwiseParallel()})


def check_training(wrap, mesh):
    torch.manual_seed(0)
    model = nn.Sequential(hg.nn.GatedMLP(32, 48, bias=True), nn.Linear(32, 16))
    model = hg.nn.convert(model).to(mesh.device_type)
    x = torch.randn(8, 6, 32, device=mesh.device_type)
    wrapped = wrap(copy.deepcopy(model), mesh)
    own = x if wrap is tensor_parallel else x.chunk(mesh.size())[mesh.get_rank()]
    model(x).square().mean().backward()
    wrapped(own).square().mean().backward()
    for ours, theirs in zip(wrapped.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)


def check_placements(mesh):
    """Each operator gives the same values and gradients however its arguments are cut."""
    functions = [
        lambda x, w, c: hg.transpose(hg.matmul(w, x.T)) + c,
        lambda x, w, c: hg.addmm(c, x, w.T, beta=2),
        lambda x, w, c: hg.linear(x, w, c),
        lambda x, w, c: hg.linear(x, w, c, activation="gelu"),
        lambda x, w, c: hg.linear(x, (w, 2 * w), torch.cat([c, c]), activation="swiglu"),
    ]
    tensors = [torch.randn(x, device=mesh.device_type) for x in [(8, 32), (16, 32), (16,)]]
    for function in functions:
        want = with_gradients(function, tensors)
        for cuts in [(0, None, None), (None, 0, 0), (1, 1, None)]:
            placements = [[Replicate() if axis is None else Shard(axis)] for axis in cuts]
            leaves = list(map(distribute_tensor, tensors, [mesh] * 3, placements))
            got = with_gradients(lambda *x, f=function: f(*x).full_tensor(), leaves)
            torch.testing.assert_close(list(map(whole, got)), want, rtol=1e-4, atol=1e-4)
    x, w = (distribute_tensor(x, mesh, [Shard(1)]) for x in tensors[:2])
    assert mesh.size() == 1 or hg.linear(x, w).placements[0].is_partial()  # nothing was gathered


def check_vocabulary_parallel_loss(mesh):
    """The shards differ in size. Each process gets the whole loss, and its own rows' gradient."""
    torch.manual_seed(0)
    x, weight, target = layer(300, 1003, 72, mesh.device_type, torch.float32)
    bias, class_weight = torch.rand(2, 1003, device=mesh.device_type) + 0.5
    own = slice(*[0, 256 if mesh.size() > 1 else None, None][mesh.get_rank() :][:2])
    cases = [{}, {"label_smoothing": 0.1, "z_loss": 0.01, "return_argmax": True}]
    for options in [*cases, {"reduction": "none", "return_entropy": True, "weight": class_weight}]:
        shard = {**options, "weight": class_weight[own]} if "weight" in options else options
        shard = {**shard, "target": target, "group": mesh.get_group()}
        got, grads = results_and_gradients(
            lambda x, w, b, shard=shard: hg.linear_cross_entropy(x, w, linear_bias=b, **shard),
            [each.clone().requires_grad_() for each in (x, weight[own], bias[own])],
        )
        want, exact = results_and_gradients(
            lambda x, w, b, options=options: exact_linear_loss(x, w, target, b, **options),
            [each.double().requires_grad_() for each in (x, weight, bias)],
        )
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-4, check_dtype=False)
        for grad, right in zip(grads, (exact[0], exact[1][own], exact[2][own]), strict=True):
            assert_gradient(grad, right)
    target[3] = 1003
    assert hg.linear_cross_entropy(x, weight[own], target, group=mesh.get_group()).isnan()


def main():
    device, store, rank, size = sys.argv[1:]
    backend = "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, f"file://{store}", rank=int(rank), world_size=int(size))
    mesh = init_device_mesh(device, (int(size),))
    for wrap in (data_parallel, fully_sharded, tensor_parallel):
        check_training(wrap, mesh)
    check_placements(mesh)
    check_vocabulary_parallel_loss(mesh)
    distributed.destroy_process_group()
    print("checked", flush=True)
    # Gloo's threads outlive a group that DTensor has used, and one that frees a tensor while Python
    # shuts down aborts the process.
    os._exit(0)


def test_ddp_fsdp2_and_tensor_parallelism(device, tmp_path):
    size = 1 if device == "cuda" else 2
    code = "from tests.ops.pytorch.test_distributed import main; main()"
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    processes = [
        start_python(code, device, tmp_path / "store", rank, size, **loopback)
        for rank in range(size)
    ]
    assert [output_of(process).splitlines()[-1] for process in processes] == ["checked"] * size
