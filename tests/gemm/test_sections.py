"""Products whose operands lie in several matrices."""

import pytest
import torch

from hopper_gemm import Config
from hopper_gemm import epilogues as ep
from hopper_gemm.epilogues.base import Chain
from hopper_gemm.gemm import engine, planning
from hopper_gemm.gemm.request import Operand, Request, Sections
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.gemm.staging import reads_sections
from tests.helpers import BF16, FP32, assert_same, integers

CONFIGS = [None, Config(), Config(tile_n=128, pingpong=True, stream_k=True, cluster=2)]


class Difference(ep.Gated):
    def apply(self, gate, up):
        return gate - 2 * up


def request(m, widths, depths, device, layouts="tt", dtype=BF16, epilogue=None, **options):
    """A request, and the whole matrices that its sections are the parts of."""

    def new(rows, cols, layout="n"):
        return integers(rows, cols, device=device, dtype=dtype, layout=layout)

    lefts = [new(m, depth) for depth in depths]
    b, *stack = (new(depths[0], width, layouts[0]) for width in widths)
    rights = [new(depth, sum(widths), layouts[1]) for depth in depths[1:]]
    whole = torch.cat(lefts, 1), torch.cat([torch.cat([b, *stack], 1), *rights])
    partner = Operand(stack.pop()) if epilogue else None
    operands = Operand(lefts[0]), Operand(b, partner=partner)
    built = Request.with_epilogue(*operands, epilogue or Chain(()), out_dtype=FP32, **options)
    built.sections = Sections(stack, list(zip(lefts[1:], rights, strict=True)))
    return built, whole[0].double() @ whole[1].double()


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("m", [5, 1100])
def test_a_stack_with_a_thin_term(device, m, config):
    built, want = request(m, (1024, 256, 200), (328, 4), device, config=config)
    assert reads_sections(planning.problem_of(built))
    assert_same(engine.run(built)[0].double(), want)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 256])  # narrower than the last matrix, and wider
def test_an_elastic_tile_moves_back_no_further_than_its_own_matrix(width):
    built, want = request(300, (1024, 256, 200), (328, 8), "cuda", config=Config(width=width))
    assert reads_sections(planning.problem_of(built))
    assert_same(engine.run(built)[0].double(), want)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_terms_that_end_inside_a_k_step(device, config):
    built, want = request(1100, (1000,), (520, 72, 128, 8), device, "nn", config=config)
    assert reads_sections(planning.problem_of(built))
    assert_same(engine.run(built)[0].double(), want)


def test_a_gated_pair_with_a_term(device):
    built, both = request(300, (328, 328), (200, 16), device, epilogue=Difference())
    assert_same(engine.run(built)[0].double(), both[:, :328] - 2 * both[:, 328:])


@pytest.mark.parametrize(
    ("widths", "layouts", "dtype"),
    [((320, 64), "tt", BF16), ((256, 64), "tn", BF16), ((256, 64), "tt", FP32)],
    ids=str,
)
def test_what_the_kernel_cannot_read_in_place_is_joined(device, widths, layouts, dtype):
    built, want = request(40, widths, (72, 16), device, layouts, dtype)
    assert not reads_sections(planning.problem_of(built))
    assert_same(engine.run(built)[0].double(), want)


@pytest.mark.parametrize("widths", [(4096, 1024, 1024), (576, 192, 192), (896, 128, 128)], ids=str)
def test_no_planned_tile_straddles_two_weights(widths):
    for m in (1, 17, 300, 8192):
        problem = planning.problem_of(request(m, widths, (1024,), "meta")[0])
        plan = planning.plan_for(problem, None, H100)
        assert not plan.config.swap_ab and not any(x % plan.out_cols for x in widths[:2])
        assert not any(plan.operands.copies)
