"""Warpgroup MMA. B lies in shared memory, and A there or in registers.

An accumulator is a register tensor of shape (columns / 2, slabs). A *slab* is the 64 rows of one
WGMMA, of which warp w holds rows 16w to 16w + 15. A lane's first value lies in row `lane // 4` of
those, and in column `2 * (lane % 4)`; `value_coord` places the others.

The instruction is raw PTX, since the DSL has no WGMMA atom for TF32.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32
from cutlass.cute.nvgpu import warpgroup

from hopper_gemm.device import ptx
from hopper_gemm.plan.dtypes import SHORT_NAMES
from hopper_gemm.plan.hardware import CORE_LINES, WGMMA_ROWS
from hopper_gemm.plan.tiles import OperandTile

_PTX_TYPES = SHORT_NAMES | {"float16": "f16"}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
_K_BYTES = 32  # of each row that one instruction consumes


def accumulator(slabs: int, cols: int) -> cute.Tensor:
    """A thread's registers for its warpgroup's sums: `slabs` times 64 rows, of `cols` columns."""
    return cute.make_rmem_tensor((cols // 2, slabs), Float32)


def value_coord(index: int) -> tuple[int, int]:
    """The row and column of a lane's value in a slab, counted from those of its first."""
    group, in_group = divmod(index, 4)  # a lane has four values in each group of 8 columns
    is_lower, is_right = divmod(in_group, 2)
    return 8 * is_lower, 8 * group + is_right


def value_index(row: int, col: int) -> int:
    """The inverse of `value_coord`."""
    group, is_right = divmod(col, 8)
    return 4 * group + 2 * (row // 8) + is_right


@dataclass(frozen=True)
class Mma:
    """The product `A @ B.T` of two tiles of the same depth. The accumulator gives its shape."""

    a: OperandTile
    b: OperandTile

    def start(
        self,
        acc: cute.Tensor,
        a: Int32,
        b: Int32,
        first_row: Int32,
        first_col: int,
        accumulate: Boolean | bool,
    ) -> None:
        """Starts `acc (+)= A[first_row:] @ B[first_col:].T`, as one commit group.

        `a` and `b` are the addresses of their stages in shared memory.
        """
        values, slabs = acc.shape
        a_start = _start_field(a + _offset(self.a, first_row, 0))
        b_start = _start_field(b)
        # Tracing an access to a tensor is slow, so the sums pass between WGMMAs as values.
        sums = [_read(acc[None, slab]) for slab in range(slabs)]
        warpgroup.fence()
        for k in range(0, self.a.depth, self._instruction_depth):
            for slab in range(slabs):
                sums[slab] = ptx.emit(
                    self._instruction(values),
                    a_start + _low_word(self.a, slab * self._slab_pitch, k),
                    b_start + _low_word(self.b, first_col, k),
                    Int32(accumulate if k == 0 else 1),
                    updates=sums[slab],
                )
        warpgroup.commit_group()
        for slab in range(slabs):
            _write(acc[None, slab], sums[slab])

    def start_elastic(
        self,
        acc: cute.Tensor,
        a: Int32,
        b: Int32,
        first_row: Int32,
        width: Uint32,
        accumulate: Boolean | bool,
    ) -> None:
        """`start`, for a tile of B that has only `width` lines. The other sums stay as they are.

        A WGMMA's shape is part of the instruction, so this jumps to the code for that width.
        """
        count, widths = cute.size(acc), range(CORE_LINES, self.b.extent + 1, CORE_LINES)
        cases = [f"width{cols}: {self._group(acc.shape, cols)} bra.uni done;" for cols in widths]
        code = f"""{{
            .reg .b32 low;
            .reg .b64 a, b;
            .reg .pred accumulate;
            setp.ne.b32 accumulate, ${count + 2}, 0;
            widths: .branchtargets {", ".join(f"width{cols}" for cols in widths)};
            brx.idx.uni ${count + 3}, widths;
            {" ".join(cases)}
            done:
        }}"""
        starts = _start_field(a + _offset(self.a, first_row, 0)), _start_field(b)
        case = width // CORE_LINES - 1
        if accumulate is False:  # or ptxas would see only some sums set, and serialise the WGMMAs
            accumulate = width == 0
        _write(acc, ptx.emit(code, *starts, Int32(accumulate), case, updates=_read(acc)))

    def _group(self, shape: tuple[int, int], cols: int) -> str:
        """One width's commit group, within `start_elastic`'s code."""
        values, slabs = shape
        a, b, count = self.a, dataclasses.replace(self.b, extent=cols), values * slabs
        lines = ["wgmma.fence.sync.aligned;"]
        for k, slab in itertools.product(range(0, a.depth, self._instruction_depth), range(slabs)):
            lines += [
                f"add.s32 low, ${count}, {_low_word(a, slab * self._slab_pitch, k)};",
                f"mov.b64 a, {{low, {_high_word(a)}}};",
                f"add.s32 low, ${count + 1}, {_low_word(b, 0, k)};",
                f"mov.b64 b, {{low, {_high_word(b)}}};",
                self._wgmma(slab * values, cols // 2, "accumulate" if k == 0 else "1"),
            ]
        return "\n".join([*lines, "wgmma.commit_group.sync.aligned;"])

    @property
    def _slab_pitch(self) -> int:
        """The rows from one slab of an accumulator to the next. Of two parts, each gives one."""
        return WGMMA_ROWS if self.a.parts == 1 else self.a.extent // 2

    @property
    def _instruction_depth(self) -> int:
        return _K_BYTES // self.a.item_bytes

    def _instruction(self, values: int) -> str:
        """One WGMMA. Its operands: the sums, each descriptor's low word, and whether to add."""
        return f"""{{
            .reg .b64 a, b;
            .reg .pred accumulate;
            mov.b64 a, {{${values}, {_high_word(self.a)}}};
            mov.b64 b, {{${values + 1}, {_high_word(self.b)}}};
            setp.ne.b32 accumulate, ${values + 2}, 0;
            {self._wgmma(0, values, "accumulate")}
        }}"""

    def _wgmma(self, first: int, values: int, accumulate: str) -> str:
        """The bare instruction, on the descriptors `a` and `b`, and sums from operand `first`."""
        a, b = self.a, self.b
        shape = f"m64n{2 * values}k{self._instruction_depth}"
        # Only 16-bit types can be transposed, and only they take the two flags.
        transposes = f", {int(not a.k_major)}, {int(not b.k_major)}" if a.item_bytes == 2 else ""
        return (
            f"wgmma.mma_async.sync.aligned.{shape}.f32.{_PTX_TYPES[a.dtype]}.{_PTX_TYPES[b.dtype]} "
            f"{ptx.vector(first, values)}, a, b, {accumulate}, 1, 1{transposes};"
        )


def start_from_registers(
    b: OperandTile, acc: cute.Tensor, pairs: Sequence[tuple[Sequence[Uint32], Int32]]
) -> None:
    """Starts `acc = sum(A @ B.T for A, B in pairs)` for one slab, as one commit group.

    Each A is words of 16-bit values, in an accumulator's order, and each B the address of a tile.
    """
    sums = _read(acc)
    _fence_after([word for words, _ in pairs for word in words])
    for index, (words, tile) in enumerate(pairs):
        sums = _from_registers(b, sums, words, tile, 0, accumulate=index > 0)
    warpgroup.commit_group()
    _write(acc, sums)


def add_from_registers(
    b: OperandTile,
    acc: cute.Tensor,
    words: Sequence[Uint32],
    tile: Int32,
    first_k: int,
    accumulate: Boolean | bool = True,
) -> None:
    """Starts `acc += A @ B[:, first_k:].T` in the same way, for as much of K as A has."""
    _fence_after(words)
    sums = _from_registers(b, _read(acc), words, tile, first_k, accumulate)
    warpgroup.commit_group()
    _write(acc, sums)


def _fence_after(words: Sequence[Uint32]) -> None:
    """Naming the words keeps the compiler from working any of them out after the fence."""
    ptx.emit("wgmma.fence.sync.aligned;", *words)


def _from_registers(
    b: OperandTile,
    sums: list[Float32],
    words: Sequence[Uint32],
    tile: Int32,
    first_k: int,
    accumulate: Boolean | bool,
) -> list[Float32]:
    """A WGMMA for each four words."""
    count, kind = len(sums), _PTX_TYPES[b.dtype]
    code = f"""{{
        .reg .b64 b;
        .reg .pred accumulate;
        mov.b64 b, {{${count + 4}, {_high_word(b)}}};
        setp.ne.b32 accumulate, ${count + 5}, 0;
        wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} {ptx.vector(0, count)},
            {ptx.vector(count, 4)}, b, accumulate, 1, 1, {int(not b.k_major)};
    }}"""
    for first in range(0, len(words), 4):
        low_word = _start_field(tile) + _low_word(b, 0, first_k + 4 * first)
        adds = Int32(accumulate if first == 0 else 1)
        sums = ptx.emit(code, *words[first : first + 4], low_word, adds, updates=sums)
    return sums


def add_columns(acc: cute.Tensor, product: cute.Tensor, width: Uint32) -> None:
    """Adds a slab's `product` to `acc`, as far as the group of 32 columns that `width` ends in."""
    count, lines = cute.size(acc), []
    for index in range(count):
        if index % 16 == 0 and index:
            lines.append(f"setp.le.u32 ends, ${2 * count}, {2 * index}; @ends bra.uni done;")
        lines.append(f"add.f32 ${index}, ${index}, ${count + index};")
    code = f"{{ .reg .pred ends; {' '.join(lines)} done: }}"
    _write(acc, ptx.emit(code, *_read(product), width, updates=_read(acc)))


def wait(acc: cute.Tensor, in_flight: int = 0, is_pinned: bool = False) -> None:
    """Waits for all but the latest commit groups. Naming `acc` keeps any read of it after this.

    ptxas moves a wait up, past the very work that was to overlap the products. One that `is_pinned`
    is in a loop, which it cannot leave, and which runs once.
    """
    code = f"wgmma.wait_group.sync.aligned {in_flight};"
    if is_pinned:
        code = f"""{{
            .reg .pred never;
            .reg .b32 size;
            mov.u32 size, %dynamic_smem_size;
            setp.eq.u32 never, size, 0;
            again: {code} @never bra.uni again;
        }}"""
    _update(code, acc)


def hold(registers: cute.Tensor) -> None:
    """No instruction, but the compiler works these out before it, and reads them only after."""
    _update("", registers)


def clear(acc: cute.Tensor) -> None:
    """Zeros for a rare branch. The compiler would turn `fill` into selects that always run."""
    _update("".join(f"mov.f32 ${index}, 0f00000000;" for index in range(cute.size(acc))), acc)


def _update(code: str, registers: cute.Tensor) -> None:
    """Emits code that reads and writes all of these registers."""
    _write(registers, ptx.emit(code, updates=_read(registers)))


def _read(registers: cute.Tensor) -> list[Float32]:
    return [registers[index] for index in range(cute.size(registers))]


def _write(registers: cute.Tensor, values: list[Float32]) -> None:
    for index, value in enumerate(values):
        registers[index] = value


def from_row(operand: OperandTile, stage: Int32, row: Int32) -> Int32:
    """The address at which a stage seems to begin with this row, known only at run time."""
    return stage + _offset(operand, row, 0)


def _offset(operand: OperandTile, row: int, k: int) -> int:
    """Bytes from the start of a stage to (row, k), before the swizzle. `row` starts a panel."""
    if operand.k_major:
        panel, within = divmod(k * operand.item_bytes, operand.span)
        return panel * operand.panel_bytes + row * operand.span + within
    return row * operand.item_bytes * operand.lines + k * operand.span


def _start_field(address: Int32) -> Int32:
    """A shared-memory address as a matrix descriptor has it, in units of 16 bytes."""
    # In a cluster, the high bits of a shared-memory address hold the CTA's rank.
    return (address & 0x3FFFF) >> 4


def _low_word(operand: OperandTile, row: int, k: int) -> int:
    """A matrix descriptor's start, and its leading offset, which K-major operands ignore."""
    return (_offset(operand, row, k) >> 4) | ((operand.panel_bytes >> 4) << 16)


def _high_word(operand: OperandTile) -> int:
    """A matrix descriptor's stride offset and swizzle mode."""
    return ((CORE_LINES * operand.span) >> 4) | (_SWIZZLE_MODES[operand.span] << 30)
