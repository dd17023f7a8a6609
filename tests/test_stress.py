"""Eight threads at once, on streams that they share, that they own, and that come and go."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import Config
from tests.calls import Call, every_op
from tests.helpers import destroy_stream, exact, new_stream, operands

pytestmark = pytest.mark.gpu

THREADS = 8


def cut_products():
    """Stream-K in hybrid pairs, whose launches share counters; and in one launch."""
    cases = [
        ((1024, 1024, 2048), Config(stream_k=True)),
        ((1024, 1024, 2048), Config(stream_k=True, atomic=True)),
        ((768, 3072, 4096), None),
        ((16, 4096, 14336), None),
    ]
    for shape, config in cases:
        a, b = operands(*shape)
        assert hg.explain(a, b, config=config).workspace_bytes or config is None
        call = Call(lambda a, b, config=config: hg.matmul(a, b, config=config), [a, b])
        assert torch.equal(call.run()[0], exact(a, b).float())
        yield call


class Worker:
    """One thread's seeded run. It checks each result later, so that its calls stay in flight."""

    graph_lock = threading.Lock()  # PyTorch's graphs share the state of its random numbers

    def __init__(self, seed, shared_stream, products, others):
        self.random, self.products, self.others = random.Random(seed), products, others
        self.own_stream = torch.cuda.Stream(priority=-1)  # of another pool than the shared one
        self.streams = [torch.cuda.default_stream(), shared_stream, self.own_stream]
        self.pending, self.checked, self.graph = [], 0, None

    def run_until(self, end):
        moves = [self.call] * 12 + [self.replay] * 3 + [self.pass_through] * 2
        while time.monotonic() < end:
            self.random.choice(moves)()
            if len(self.pending) > 8:
                self.check()
        self.check()
        return self.checked

    def call(self):
        call, want = self.random.choice(self.random.choice([self.products, self.others]))
        with torch.cuda.stream(self.random.choice(self.streams)):
            self.expect(call.run(), want)

    def replay(self):
        with self.graph_lock:
            if self.graph is None or self.random.random() < 0.1:
                self.capture()
            graph, results, want = self.graph
            with torch.cuda.stream(self.random.choice(self.streams)):
                graph.replay()
                self.expect([x.clone() for x in results], want)
        self.check()  # the next replay writes the same memory

    def capture(self):
        self.graph = None
        if self.random.random() < 0.1:
            torch.cuda.empty_cache()  # frees the pools of graphs that have gone
        graph, (call, want) = torch.cuda.CUDAGraph(), self.random.choice(self.products)
        with torch.cuda.stream(self.own_stream):
            graph.capture_begin(capture_error_mode="thread_local")
            results = call.run()
            graph.capture_end()
        self.graph = graph, results, want

    def pass_through(self):
        """On a stream that is destroyed while it runs."""
        stream, (call, want) = new_stream(), self.random.choice(self.products)
        with torch.cuda.stream(stream):
            self.expect([call.function(*call.tensors)], want)
        destroy_stream(stream)

    def expect(self, results, want):
        self.pending.append((torch.cuda.current_stream().record_event(), results, want))

    def check(self):
        with torch.cuda.stream(self.own_stream):
            for event, results, want in self.pending:
                self.own_stream.wait_event(event)
                assert all(torch.equal(x.float(), y) for x, y in zip(results, want, strict=True))
        self.checked += len(self.pending)
        self.pending.clear()


def test_every_result_has_the_bits_that_it_has_alone(request):
    products = [(call, call.run()) for call in cut_products()]
    others = [(call, call.run()) for call in every_op("cuda").values()]
    shared = torch.cuda.Stream()
    workers = [Worker(seed, shared, products, others) for seed in range(THREADS)]
    torch.cuda.synchronize()
    end = time.monotonic() + request.config.getoption("stress_seconds")
    with ThreadPoolExecutor(THREADS) as pool:
        counts = list(pool.map(lambda worker: worker.run_until(end), workers))
    print(f"{sum(counts):,} results were checked")
    assert min(counts) > 0
    for call, want in products:  # nothing is left in a bad state
        assert torch.equal(call.run()[0], want[0])
