"""A card in PyTorch, which runs a convolution's launches on the CPU's memory.

It reads only what a kernel is given: addresses, layouts, and what a tensor map is encoded from.
"""

import ctypes
import functools
import itertools
import math
import threading
from types import SimpleNamespace

import torch

from hopper_gemm import torch_private
from hopper_gemm.epilogues.interpret import interpret
from hopper_gemm.gemm import memo
from hopper_gemm.gemm.convolution import engine, reference
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.gemm.addresses import Addresses
from hopper_gemm.plan.gemm.spec import BY_ITEMS
from hopper_gemm.plan.integers import round_up
from hopper_gemm.plan.repack import RepackSpec
from hopper_gemm.runtime import cache, compiler
from hopper_gemm.runtime.call import extent

_SLICE = 24  # the lines of one load
_CORNER_BITS = {2: 8, 3: 5}


class _Context:
    card = H100


def install(monkeypatch):
    """Has CPU tensors take the GPU's path. Returns a list, which gets each launch's kernel."""
    launched = []
    stream = SimpleNamespace(context=_Context(), handle=0, turn=threading.Lock(), counters=int)

    def launch(kernel, *arguments):
        launched.append(kernel)
        (_repack if isinstance(kernel, RepackSpec) else _gemm)(kernel, *arguments[:-1])

    def nans(shape, strides, dtype):
        return torch.full(shape, 0xFF, dtype=dtype)

    memo.forget()
    for name in ("forward", "backward"):
        monkeypatch.setattr(reference, name, functools.partial(engine._run_on_gpu, stream))
    monkeypatch.setattr(cache, "launcher", lambda kernel: functools.partial(launch, kernel))
    monkeypatch.setattr(compiler, "freeze", lambda arguments: arguments)
    monkeypatch.setattr(torch_private, "empty_strided_cuda", nans)
    return launched


def _memory(address, count, dtype):
    dtype = getattr(torch, dtype)
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype)


def _tensor(address, layout, dtype):
    """Its axes are the batches, outermost first, the rows and the columns."""
    shape = (*layout.batches[::-1], layout.rows, layout.cols)
    strides = (*layout.batch_strides[::-1], layout.row_stride, layout.col_stride)
    return _memory(address, extent(shape, strides), dtype).as_strided(shape, strides)


def _mapped(address, layout, dtype, k_major=True):
    """What a tensor map reads."""
    lines = layout if k_major else layout.transposed()
    assert address % 16 == 0 and all(x % 8 == 0 for x in (lines.row_stride, *lines.batch_strides))
    tensor = _tensor(address, lines._replace(col_stride=1), dtype).double()
    return tensor if k_major else tensor.mT


def _repack(spec, layout, packed, ctas, source, target):
    values = _tensor(source, layout, "int16")
    if spec.vector_stores:
        assert target % 16 == 0
        _tensor(target, packed._replace(cols=round_up(packed.cols, 8)), "int16").zero_()
    _tensor(target, packed, "int16").copy_(values)


def _gemm(spec, arguments, *flat):
    at, out = Addresses.unflatten(spec, flat), arguments.matrices[0]
    a, b = (
        _mapped(address, layout, spec.dtype, tile.k_major or name == spec.unfolded)
        for name, [address], [layout], tile in zip(
            "ab", at[:2], arguments[:2], (spec.a, spec.b), strict=True
        )
    )
    depth = arguments.schedule.k_steps * spec.tile_k
    sums = torch.empty(*out.batches[::-1], out.rows, out.cols, dtype=torch.float64)
    for outer, inner in itertools.product(*map(range, sums.shape[:2])):
        left, right = (
            _operand(spec, arguments, name, x, (inner, outer), size, depth)
            for name, x, size in (("a", a, out.rows), ("b", b, out.cols))
        )
        sums[outer, inner] = left @ right.T
    inputs = map(_tensor, at.inputs, arguments.inputs, (x.dtype for x in spec.epilogue.inputs))
    results = interpret(spec.epilogue.program, {"product": [sums], "input": list(inputs)})
    for address, layout, values in zip(at.out, arguments.matrices, results, strict=True):
        _store(spec, address, layout, arguments.gaps, values)


def _operand(spec, arguments, name, tensor, batch, size, depth):
    """An operand as its stages hold it, of `size` rows by `depth`."""
    tile = getattr(spec, name)
    if name == spec.unfolded:
        shape = (size, depth) if tile.k_major else (depth, size)
        lines = _unfolded(tensor, arguments.im2col[0], batch, *shape, tile.span // 2)
        return lines if tile.k_major else lines.T
    if spec.unfolded and getattr(spec, spec.unfolded).k_major:
        taps = map(arguments.im2col[0].tap, range(0, depth, spec.tile_k))
        steps = (tensor[batch[0], tap.in_weight, :, tap.channel :] for tap in taps)
        return torch.cat([_clipped(step, size, spec.tile_k) for step in steps], 1)
    return _clipped(tensor[batch[::-1]], size, depth)


def _clipped(matrix, rows, cols):
    """TMA reads zeros past a matrix."""
    return torch.nn.functional.pad(matrix, (0, cols - matrix.shape[1], 0, rows - matrix.shape[0]))


def _unfolded(images, im2col, batch, lines, length, panel):
    """Each load starts at a pixel, and steps through the box that the map's corners bound."""
    sizes, half = images.shape[-2:0:-1], 2 ** (_CORNER_BITS[len(im2col.sweeps)] - 1)
    boxes = [
        range(x.lower, size + x.upper, x.stride)
        for x, size in zip(im2col.sweeps, sizes, strict=True)
    ]
    assert all(-half <= x.lower < half and -half <= x.upper < half for x in im2col.sweeps)
    assert all(x.stride <= 8 for x in im2col.sweeps)
    firsts = []
    for line in range(0, lines, _SLICE):
        *pixel, place = im2col.pixel(line, batch)
        for box, coordinate in zip(boxes[::-1], pixel[::-1], strict=True):
            place = place * len(box) + box.index(coordinate)
        firsts.append(place)
    places = (torch.tensor(firsts)[:, None] + torch.arange(_SLICE)).flatten()[:lines]
    pixels = []
    for box in boxes:
        pixels.append(torch.tensor(box)[places % len(box)])
        places = places // len(box)
    panels = []
    for tap in map(im2col.tap, range(0, length, panel)):
        assert all(0 <= offset < 2 * half for offset in tap.offsets)
        index = [places, *(x + y for x, y in zip(pixels[::-1], tap.offsets[::-1], strict=True))]
        inside = [(x >= 0) & (x < size) for x, size in zip(index, images.shape, strict=False)]
        values = images[*(x * y for x, y in zip(index, inside, strict=True))]
        values = values.where(math.prod(inside).bool()[:, None], 0)
        channel = tap.channel + batch[0] * im2col.group_channels
        assert channel % 8 == 0
        panels.append(_clipped(values[:, channel:], lines, panel))
    return torch.cat(panels, 1)[:, :length]


def _store(spec, address, layout, gaps, values):
    outer, inner, rows, cols = torch.meshgrid(*map(torch.arange, values.shape), indexing="ij")
    places = inner * layout.batch_strides[0] + outer * layout.batch_strides[1]
    places = places + rows * layout.row_stride + cols * layout.col_stride
    places = places + sum(rows // gap.rows.value * gap.items for gap in gaps)
    memory = _memory(address, int(places.max()) + 1, spec.out_dtype)
    if gaps and spec.store != BY_ITEMS:
        assert ((address + places[..., ::8] * memory.itemsize) % 16 == 0).all()
    memory[places] = values.to(memory.dtype)
