"""The kernels that the package ships: one of each kind and tiling."""

import dataclasses

import torch

import hopper_gemm as hg
from hopper_gemm import Config
from hopper_gemm import epilogues as ep
from hopper_gemm.bench.packed import PackedGemm
from hopper_gemm.bench.runner import plan_of, problem_of
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.epilogues.condition import OnlyIf
from hopper_gemm.epilogues.softmax import Exponential, SoftmaxGrad
from hopper_gemm.gemm import planning
from hopper_gemm.ops.grouped.product import request_of
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.classifier import softmax
from hopper_gemm.plan.float8.blocks import WHOLE
from hopper_gemm.plan.float8.quantize import plan_quantize
from hopper_gemm.plan.gemm import planner
from hopper_gemm.plan.gemm.plan import make_plan
from hopper_gemm.plan.layout import Layout, Matrix
from hopper_gemm.plan.program import ADD, DISCARD, PAD
from hopper_gemm.plan.repack import RepackSpec
from hopper_gemm.runtime.rehearsal import rehearsing
from tests.helpers import BF16, E4M3, FP16, FP32, meta, problem_for
from tests.ops.block.blocks import WIDTH, Kind, new_block, ours
from tests.ops.convolution.layers import Layer
from tests.ops.packed.random_weights import INT4, KINDS, MXFP4, random_weight


def fused_plans():
    (a, b), (a8, b8) = meta(4096, 4096, 4096), meta(4096, 4096, 4096, E4M3)

    def scales(*shapes):
        return [torch.empty(shape, device="meta") for shape in shapes]

    calls = [
        (a, b, ep.Bias(a[0]) >> ep.Gelu(), []),
        (a, b, ep.Keep() >> ep.SwiGLU(), []),
        (a, b, ep.SwiGLUGrad(a, a), []),
        (a, b, ep.Residual(a) >> ep.ColumnSum(), []),
        (a8, b8, ep.Quantize(), scales((4096, 1), (1, 4096))),
        (a8, b8, ep.Relu(), scales((4096, 32), (32, 4096))),
        (a8, b8, ep.SwiGLU(), scales((4096, 32), (32, 32))),
        (a8, b8, ep.Quantize((256, 256)), scales((16, 16), (16, 16))),
    ]
    for left, right, epilogue, given in calls:
        config = Config(tile_k=128 // left.element_size())
        yield make_plan(problem_for(left, right, epilogue, given or (None, None)), config, H100)
    elastic = Config(tile_n=192, width=136, pingpong=True)
    yield make_plan(problem_for(a, b, ep.Bias(a[0]) >> ep.Residual(a)), elastic, H100)
    swapped = dataclasses.replace(elastic, swap_ab=True)
    yield make_plan(problem_for(a, b, ep.Keep() >> ep.SwiGLU()), swapped, H100)


def block_kernels():
    """What a training step of a block like Qwen3's asks for, and the row kernel's other forms."""

    def new(*shape, **_):
        return torch.empty(shape, dtype=BF16, device="meta", requires_grad=True)

    with rehearsing(H100) as kernels:
        result = ours(new_block(Kind(head_norms=True), 4096, new), new(16, 4096, WIDTH))
        result.backward(torch.empty_like(result))
        for width in (4096, 16392, 77):
            result = hg.rms_norm(new(64, width), (width,), new(width) if width > 77 else None)
            if width > 77:
                result.backward(torch.empty_like(result))
    return kernels


def expert_kernels():
    """A layer of experts, trained and decoding; and each tiling of the bare grouped products."""

    def new(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype in (BF16, FP32))

    def layer(tokens, **options):
        tensors = new(tokens, 2048), new(128, 1536, 2048), new(128, 2048, 768)
        return hg.moe(*tensors, new(tokens, 8, dtype=torch.long), new(tokens, 8), **options)

    offs = new(8, dtype=torch.int32)
    with rehearsing(H100) as kernels:
        for options in ({}, {"activation": "clamped_swiglu", "interleaved": True}):
            layer(16384, **options).backward(new(16384, 2048))
        with torch.no_grad():
            layer(1), layer(16384, float8=True)
            a, b = new(8192, 2048, dtype=E4M3), new(8, 4096, 2048, dtype=E4M3).mT
            hg.scaled_grouped_mm(
                a, b, new(8192, 16, dtype=FP32), new(8, 16, 32, dtype=FP32), offs=offs
            )
    for a, b in [
        (new(512, 512), new(8, 512, 512).mT),
        *((new(512, 512, dtype=x).T, new(512, 512, dtype=x)) for x in (BF16, FP32)),
    ]:
        problem = planning.problem_of(request_of(a, b, offs))
        kernels += [make_plan(problem, x, H100).spec for x in planner.tilings(problem, H100)]
    return kernels


def packed_kernels():
    """Each tiling in int4, and one of each other format; gated, and with experts."""

    def layer(kind, rows, dtype=BF16, **options):
        x = torch.empty(rows, 4096, dtype=dtype, device="meta")
        hg.linear(x, random_weight(kind, 8192, 4096, device="meta"), **options)

    gemms = [PackedGemm(Shape(rows, 4096, 4096)) for rows in (16, 256)]
    kernels = [plan_of(x, c).spec for x in gemms for c in planner.tilings(problem_of(x), H100)]
    with rehearsing(H100) as rehearsed:
        for kind in KINDS[2:]:
            layer(kind, 16, FP16 if kind.format == "fp8" else BF16)
        for rows in (1, 4096):
            layer(INT4, rows, activation="swiglu")
        experts = [random_weight(MXFP4, 32, n, 2880, device="meta") for n in (5760, 2880)]
        for tokens in (1, 4096):
            x, ids = (
                torch.empty(tokens, n, dtype=x, device="meta")
                for n, x in ((2880, BF16), (4, torch.long))
            )
            hg.moe(x, *experts, ids, x[:, :4])
        experts[0].dequantize()
    return [*kernels, *rehearsed]


def attention_kernels():
    """Both passes for each kind of head; packed sequences; and decoding."""

    def heads(queries, size):
        shapes = (4, 32, queries, size), (4, 8, 4096, size), (4, 8, 4096, size)
        return [torch.empty(x, dtype=BF16, device="meta", requires_grad=True) for x in shapes]

    ends = torch.empty(9, dtype=torch.int32, device="meta")
    with rehearsing(H100) as kernels:
        for size in (64, 128, 256):
            hg.scaled_dot_product_attention(*heads(4096, size), enable_gqa=True).sum().backward()
        hg.scaled_dot_product_attention(*heads(4096, 128), is_causal=True, enable_gqa=True)
        hg.scaled_dot_product_attention(*heads(1, 128), enable_gqa=True)
        packed = (x[0].transpose(0, 1) for x in heads(4096, 128))
        hg.varlen_attention(*packed, ends, ends, 999, 999, enable_gqa=True).sum().backward()
    return kernels


def convolution_kernels():
    """The three passes of layers that are wide, narrow, strided, folded, contiguous and 3D."""
    layers = [
        Layer((4, 512, 128, 128), 512, (3, 3), padding=1),
        Layer((256, 64, 56, 56), 64, (3, 3), padding=1),
        Layer((16, 320, 64, 64), 320, (3, 3), 2, 1),
        Layer((256, 3, 224, 224), 64, (7, 7), 2, 3),
        Layer((256, 128, 56, 56), 128, (3, 3), 2, 1, channels_last=False),
        Layer((2, 128, 8, 128, 128), 128, (3, 3, 3), padding=1),
    ]
    with rehearsing(H100) as kernels:
        for layer in layers:
            result = layer.ours(*(x.requires_grad_() for x in layer.tensors("meta")))
            result.backward(result.detach())
        for layer in layers[:2]:
            tensors = [x.requires_grad_() for x in layer.tensors("meta")]
            layer.ours(*tensors, residual=tensors[0], activation="silu")
    return kernels


def classifier_kernels():
    (a, b), row = meta(4096, 4096, 768), torch.empty(4096, 1, device="meta")
    measures = ep.RowMax() >> Exponential(row, row) >> OnlyIf(row[0, 0])
    calls = [(measures, PAD), (measures, DISCARD), (SoftmaxGrad(row, row, row, row), PAD)]
    for epilogue, delivery in [*calls, (ep.RowScale(row), ADD)]:
        out_dtype = FP32 if delivery == ADD else None
        problem = problem_for(a, b, epilogue, out_dtype=out_dtype, delivery=delivery)
        yield make_plan(problem, Config(tile_n=192, pingpong=True), H100).spec
    yield from (
        softmax.SoftmaxSpec("bfloat16", True, True, is_clustered=True),
        softmax.SoftmaxSpec("float16", True, True, writes_probabilities=True),
        softmax.SoftmaxSpec("float32", True, False, True, has_total=True, has_weights=True),
        softmax.SoftmaxSpec("bfloat16", False, True, has_total=True),
        softmax.TargetLogitsSpec("bfloat16", True),
        softmax.RowTotalsSpec(),
        softmax.PlainLossSpec(),
        softmax.RescaleSpec("float32", "bfloat16"),
        softmax.ScaleTokensSpec("float32", False),
    )


def shipped_kernels():
    every_tiling = [Gemm(Shape(16, 4096, 4096), dtype) for dtype in ("bf16", "fp32", "tf32", "fp8")]
    every_tiling += [Gemm(Shape(4097, 4097, 4097, "nn"), "fp16"), Gemm(Shape(136, 4096, 4096))]
    plans = [
        plan_of(gemm, config)
        for gemm in every_tiling
        for config in planner.tilings(problem_of(gemm), H100)
    ]
    plans += [
        plan_of(Gemm(Shape(512, 512, 512, layout)), Config()) for layout in ("nn", "tn", "tt")
    ]
    variants = [Config(tile_k=32), Config(tile_k=128), Config(stream_k=True, atomic=True)]
    variants += [Config(width=136), Config(tile_m=256, tile_n=192, width=136, swap_ab=True)]
    plans += [plan_of(Gemm(Shape(512, 512, 512)), config) for config in variants]
    plans += [plan_of(Gemm(Shape(512, 512, 64)), Config(tile_m=64, tile_n=64, stages=6))]
    plans += fused_plans()
    kernels = [kernel for plan in plans for kernel in plan.kernels()]
    kernels += [RepackSpec(size, 4, True, False, False) for size in (1, 8)]
    source = Matrix(Layout(4096, 4096, 4096, 1), True)
    for block, transposed in [
        ((1, 128), True),
        ((256, 256), True),
        ((1, WHOLE), False),
        ((WHOLE, 1), False),
    ]:
        kernels += plan_quantize(source, "bfloat16", "float8_e4m3fn", block, transposed)[0]
    odd = Matrix(Layout(4097, 4097, 4097, 1), True)
    kernels += plan_quantize(odd, "float32", "float8_e5m2", (128, 128), False)[0]
    return list(
        dict.fromkeys(
            [
                *kernels,
                *block_kernels(),
                *expert_kernels(),
                *packed_kernels(),
                *attention_kernels(),
                *convolution_kernels(),
                *classifier_kernels(),
            ]
        )
    )
