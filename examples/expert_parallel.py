"""One layer of experts, spread over several GPUs, with `hg.moe` as each rank's local step.

    torchrun --nproc-per-node 2 examples/expert_parallel.py

Each rank has its own tokens, and an equal share of the experts. A token travels once to each rank
that holds any of its choices, and comes back as that rank's weighted sum. Without GPUs it runs on
CPUs, over gloo.
"""

import os
from typing import Any

import torch
from torch import Tensor, distributed

import hopper_gemm as hg


class Exchange(torch.autograd.Function):
    """An all-to-all of rows. Their gradients go back the way that they came."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        ctx.sizes = received, sent
        result = rows.new_empty(sum(received), *rows.shape[1:])
        distributed.all_to_all_single(result, rows.contiguous(), received, sent)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Exchange.apply(grad, *ctx.sizes), None, None


def parallel_moe(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """`hg.moe` on (tokens, H). `gate_up` and `down` are this rank's share; `ids` count them all."""
    share, ranks = len(gate_up), torch.arange(distributed.get_world_size(), device=x.device)
    is_wanted = (ids // share == ranks[:, None, None]).any(2)  # (ranks, tokens)
    owners, tokens = is_wanted.nonzero(as_tuple=True)  # in the order of the ranks
    local_ids = ids[tokens] - share * owners[:, None]
    local_ids = local_ids.where((local_ids >= 0) & (local_ids < share), -1)  # drops other ranks'

    counts = is_wanted.sum(1)
    arrivals = torch.empty_like(counts)
    distributed.all_to_all_single(arrivals, counts)
    sent, received = counts.tolist(), arrivals.tolist()  # the host waits for these

    rows, row_ids, row_weights = (
        Exchange.apply(each, sent, received) for each in (x[tokens], local_ids, weights[tokens])
    )
    sums = Exchange.apply(hg.moe(rows, gate_up, down, row_ids, row_weights), received, sent)
    return torch.zeros_like(x, dtype=torch.float32).index_add(0, tokens, sums.float()).to(x.dtype)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if on_gpu else "gloo")
    rank, size = distributed.get_rank(), distributed.get_world_size()
    tokens, width, depth, share, top_k = (8192, 2048, 768, 16, 8) if on_gpu else (32, 64, 32, 4, 2)

    def random(*shape: int) -> Tensor:
        values = torch.randn(shape, device="cuda" if on_gpu else "cpu") / shape[-1] ** 0.5
        return values.bfloat16().requires_grad_()

    torch.manual_seed(0)
    router = random(share * size, width)  # the same on every rank
    torch.manual_seed(1 + rank)
    gate_up, down = random(share, 2 * depth, width), random(share, width, depth)
    x = random(tokens, width) * width**0.5

    weights, ids = hg.linear(x, router).float().softmax(1).topk(top_k)
    loss = parallel_moe(x, gate_up, down, ids, weights).float().square().mean()
    loss.backward()
    # These are gradients of the sum of the ranks' losses. An expert's has every rank's part by now.
    distributed.all_reduce(router.grad)
    print(f"rank {rank}: loss {loss:.5f}, router's gradient {router.grad.norm():.5f}", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
