"""Warpgroup MMA on operands in shared memory.

An accumulator is a register tensor of shape (tile_n / 2, slabs). In a slab of 64 rows, warp w holds
rows 16w to 16w + 15, and a lane's value i lies at row `lane // 4 + 8 * (i // 2 % 2)` of those and
at column `8 * (i // 4) + 2 * (lane % 4) + i % 2`.
"""

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from hopper_gemm.device import ptx
from hopper_gemm.plan.dtypes import SHORT_NAMES
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.hardware import CORE_LINES, WGMMA_ROWS
from hopper_gemm.plan.tiles import OperandTile

_PTX_TYPES = SHORT_NAMES | {"float16": "f16"}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
_K_BYTES = 32  # of each row that one instruction consumes


def accumulator(spec: GemmSpec) -> cute.Tensor:
    return cute.make_rmem_tensor((spec.tile_n // 2, spec.slabs), Float32)


def multiply_stage(
    spec: GemmSpec,
    acc: cute.Tensor,
    a: Int32,
    b: Int32,
    first_row: Int32,
    first_col: int,
    accumulate: Boolean | bool,
) -> None:
    """Starts `acc (+)= A[first_row:] @ B[first_col:].T` on one stage, as one commit group."""
    values, slabs = acc.shape
    depth = _K_BYTES // spec.a.item_bytes
    a_start = _start_field(a + _offset(spec.a, first_row, 0))
    b_start = _start_field(b)
    # Tracing an access to a tensor is slow, so the sums pass from one WGMMA to the next as values.
    sums = [_read(acc[None, slab]) for slab in range(slabs)]
    warpgroup.fence()
    for k in range(0, spec.tile_k, depth):
        for slab in range(slabs):
            sums[slab] = ptx.emit(
                _instruction(spec, 2 * values, depth),
                a_start + _low_word(spec.a, slab * WGMMA_ROWS, k),
                b_start + _low_word(spec.b, first_col, k),
                Int32(accumulate if k == 0 else 1),
                updates=sums[slab],
            )
    warpgroup.commit_group()
    for slab in range(slabs):
        _write(acc[None, slab], sums[slab])


def wait_all(acc: cute.Tensor) -> None:
    """Waits for every WGMMA. Naming `acc` keeps the compiler from reading it any earlier."""
    _update("wgmma.wait_group.sync.aligned 0;", acc)


def clear(acc: cute.Tensor) -> None:
    """Zeros for a rare branch. The compiler would turn `fill` into selects that always run."""
    _update("".join(f"mov.f32 ${index}, 0f00000000;" for index in range(cute.size(acc))), acc)


def _update(code: str, registers: cute.Tensor) -> None:
    _write(registers, ptx.emit(code, updates=_read(registers)))


def _read(registers: cute.Tensor) -> list[Float32]:
    return [registers[index] for index in range(cute.size(registers))]


def _write(registers: cute.Tensor, values: list[Float32]) -> None:
    for index, value in enumerate(values):
        registers[index] = value


def _instruction(spec: GemmSpec, cols: int, depth: int) -> str:
    count, dtypes = cols // 2, f"{_PTX_TYPES[spec.dtype]}.{_PTX_TYPES[spec.b_dtype]}"
    # Only 16-bit types can be transposed, and only they take the two flags.
    transposes = f", {int(not spec.a_k_major)}, {int(not spec.b_k_major)}" if depth == 16 else ""
    return f"""{{
        .reg .b64 a, b;
        .reg .pred accumulate;
        mov.b64 a, {{${count}, {_high_word(spec.a)}}};
        mov.b64 b, {{${count + 1}, {_high_word(spec.b)}}};
        setp.ne.b32 accumulate, ${count + 2}, 0;
        wgmma.mma_async.sync.aligned.m64n{cols}k{depth}.f32.{dtypes}
            {ptx.vector(0, count)}, a, b, accumulate, 1, 1{transposes};
    }}"""


def _offset(operand: OperandTile, row: int, k: int) -> int:
    """Bytes from the start of a stage to (row, k), before the swizzle. `row` starts a panel."""
    if operand.k_major:
        panel, within = divmod(k * operand.item_bytes, operand.span)
        return panel * operand.panel_bytes + row * operand.span + within
    return row * operand.item_bytes * operand.lines + k * operand.span


def _start_field(address: Int32) -> Int32:
    # In a cluster, the high bits of a shared-memory address hold the CTA's rank.
    return (address & 0x3FFFF) >> 4


def _low_word(operand: OperandTile, row: int, k: int) -> int:
    """A matrix descriptor's start, and its leading offset, which K-major operands ignore."""
    return _offset(operand, row, k) >> 4 | operand.panel_bytes >> 4 << 16


def _high_word(operand: OperandTile) -> int:
    """A matrix descriptor's stride offset and swizzle mode."""
    return CORE_LINES * operand.span >> 4 | _SWIZZLE_MODES[operand.span] << 30
