"""Each address of a GEMM reaches the kernel argument of its name. No GPU is needed."""

import itertools

import pytest

from hopper_gemm import Config
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.gemm.addresses import Addresses, address_count
from hopper_gemm.plan.gemm.plan import make_plan
from hopper_gemm.plan.gemm.problem import Problem, Term
from hopper_gemm.plan.layout import View
from hopper_gemm.plan.program import FULL, Program, Value
from hopper_gemm.runtime import compiler


def plan_and_addresses(parts, matrices, inputs, reductions):
    """A plan with so many of each, a further term for each input, and addresses that all differ."""
    value = Value("product", parts - 1) * Value("scalar", 0) + Value("scalar", 1)
    results = [(value, FULL)] * matrices + [(value, "row_sum")] * reductions
    program, view = Program.of("test", results, 2, parts == 2), View.contiguous((256, 256))
    given = [(view, "bfloat16")] * inputs
    problem = Problem.of("bfloat16", "bfloat16", view, [view] * parts, (), given, program)
    problem = problem._replace(terms=(Term(problem.a, problem.b),) * inputs)
    fresh = itertools.count(1 << 40, 1024)
    counts = 1, parts, inputs * (1 + parts), matrices, inputs, reductions
    groups = [tuple(itertools.islice(fresh, n)) for n in counts]
    addresses = Addresses(*groups, next(fresh), next(fresh), next(fresh))
    return make_plan(problem, Config(tile_n=64, cluster=None), H100), addresses


@pytest.mark.parametrize("counts", list(itertools.product((1, 2), (1, 3), (0, 2), (0, 1))), ids=str)
def test_unflatten_is_the_inverse_of_flatten(counts):
    plan, addresses = plan_and_addresses(*counts)
    assert len(addresses.flatten()) == address_count(plan.spec)
    assert Addresses.unflatten(plan.spec, addresses.flatten()) == addresses


@pytest.mark.dsl
@pytest.mark.cardless
def test_compiled_host_code_binds_each_address_to_its_argument(tmp_path):
    import ctypes

    import cutlass
    import cutlass.cute as cute

    from hopper_gemm.kernels.gemm import launch
    from hopper_gemm.plan.gemm.spec import GemmArguments

    plan, given = plan_and_addresses(2, 3, 4, 1)
    wanted = [*given.flatten(), 5, 7]
    seen = (ctypes.c_int64 * len(wanted))()

    def record(spec, arguments, numbers):
        a, b, further, _, scales, epilogue, workspace, _ = launch.bind(spec, arguments, numbers)
        tensors = [
            *a,
            *b,
            *further,
            *epilogue.matrices,
            *epilogue.inputs,
            *epilogue.partials,
            scales,
        ]
        values = [x.address for x in tensors] + [workspace.partials, workspace.counters]
        pointer = cute.make_ptr(cutlass.Int64, cutlass.Int64(ctypes.addressof(seen)))
        target = cute.make_tensor(pointer, len(wanted))
        for index, value in enumerate([*values, *epilogue.scalars]):
            target[index] = cutlass.Int64(value)

    @cute.jit
    def host(spec: cutlass.Constexpr, arguments: GemmArguments, *of_call):
        record(spec, arguments, of_call[:-1])

    signature = (*launch.signature(plan.spec), cute.runtime.make_fake_stream())
    compiler.export(cute.compile(host, *signature, options=compiler._options()), tmp_path / "a.o")
    call = compiler.load(tmp_path / "a.o")
    call(compiler.freeze(plan.arguments()), *given.flatten(), 5.0, 7.0, 0x1234)
    assert list(seen) == wanted
