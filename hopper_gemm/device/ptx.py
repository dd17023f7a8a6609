"""Inline PTX: how to emit it, and the predicated accesses that several kernels use.

Those keep their condition inside the PTX. The DSL's `if` would be a branch to the compiler, and can
be written only in a `cute.jit` function.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int16, Int32, Int64, Uint32
from cutlass._mlir.dialects import llvm

_CONSTRAINTS = {Int16: "h", Int32: "r", Uint32: "r", Int64: "l", Float32: "f"}


def emit(code: str, *inputs: Any, updates: Sequence[Float32] = ()) -> list[Float32]:
    """Emits `code`, and returns the new values of `updates`.

    Operands are `$0`, `$1` and so on, `updates` first. Unlike `cute.arch.inline_ptx`, this can
    return an operand that is both read and written, as an accumulator is.
    """
    constraints = ["=f"] * len(updates) + [_CONSTRAINTS[type(value)] for value in inputs]
    constraints += [str(index) for index in range(len(updates))] + ["~{memory}"]
    result = llvm.inline_asm(
        llvm.StructType.get_literal([Float32.mlir_type] * len(updates)) if updates else None,
        [value.ir_value() for value in (*inputs, *updates)],
        code,
        ",".join(constraints),
        has_side_effects=True,
    )
    return [
        Float32(llvm.extractvalue(Float32.mlir_type, result, [index]))
        for index in range(len(updates))
    ]


def vector(first: int, count: int) -> str:
    """The operand list `{$first, ...}`."""
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def compute(
    instruction: str,
    *values: Any,
    result: Any = Float32,
    kind: str = "f32",
    last: int | None = None,
) -> Any:
    """The result of one instruction with no side effects. `last` is an operand that is constant."""
    operands = ", ".join(f"${index}" for index in range(len(values) + 1))
    operands += "" if last is None else f", {last}"
    inputs = [value.ir_value() for value in values]
    code, constraints = (
        f"{instruction}.{kind} {operands};",
        "=" + ",".join(_CONSTRAINTS[x] for x in (result, *map(type, values))),
    )
    return result(llvm.inline_asm(result.mlir_type, inputs, code, constraints))


def opaque(word: Uint32) -> Uint32:
    """The same word, but the compiler cannot reuse what it has worked out from it."""
    code, kind = "prmt.b32 $0, $1, 0, 0x3210;", Uint32.mlir_type
    return Uint32(llvm.inline_asm(kind, [word.ir_value()], code, "=r,r", has_side_effects=True))


def load_if(
    index: int, limit: Int32, address: Int64, size: int, space: str = ".global"
) -> list[Uint32]:
    """The words that hold 1 to 16 bytes of memory if `index < limit`, or else zeros.

    The comparison is inside, or the compiler would keep each one's result in a register.
    """
    count = max(1, size // 4)
    zeros = "".join(f"mov.b32 ${word}, 0; " for word in range(count))
    access = f"@p ld{space}.{_destination(size)}, [${count}];"
    code = f"{{ .reg .pred p; setp.gt.s32 p, ${count + 1}, {index}; {zeros} {access} }}"
    return load(code, "=&r," * count + "l,r", count, address, limit)


def load_shared(address: Int32, count: int) -> list[Uint32]:
    """One, two or four words of shared memory."""
    code = f"ld.shared.{_destination(4 * count)}, [${count}];"
    return load(code, "=r," * count + "r", count, address)


def load_shared_item(address: Int32, size: int) -> Uint32:
    """So many bytes of shared memory, as an unsigned number."""
    return load(f"ld.shared.u{8 * size} $0, [$1];", "=r,r", 1, address)[0]


def _destination(size: int) -> str:
    """The type of a load of so many bytes, and its first operands."""
    if size <= 4:
        return "b32 $0" if size == 4 else f"u{8 * size} $0"
    return f"v{size // 4}.b32 {vector(0, size // 4)}"


def load_matrices(address: Int32) -> list[Uint32]:
    """A warp: loads four blocks of 8 lines of 16 bytes. Each eight lanes give one's addresses."""
    code = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {vector(0, 4)}, [$4];"
    return load(code, "=r," * 4 + "r", 4, address)


def store_matrices(address: Int32, words: Sequence[Uint32]) -> None:
    """The reverse of `load_matrices`."""
    emit(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {vector(1, 4)};", address, *words)


def load(code: str, constraints: str, count: int, *inputs: Any) -> list[Uint32]:
    """Emits code whose first operands are the `count` words that it loads."""
    word = Uint32.mlir_type
    result = llvm.inline_asm(
        word if count == 1 else llvm.StructType.get_literal([word] * count),
        [value.ir_value() for value in inputs],
        code,
        constraints + ",~{memory}",
        has_side_effects=True,
    )
    if count == 1:
        return [Uint32(result)]
    return [Uint32(llvm.extractvalue(word, result, [which])) for which in range(count)]


def count_in_cta(condition: Boolean) -> Uint32:
    """All threads: how many of them have the condition."""
    code = "{ .reg .pred p; setp.ne.b32 p, $1, 0; bar.red.popc.u32 $0, 0, p; }"
    return load(code, "=r,r", 1, Int32(condition))[0]


def store_if(condition: Boolean, address: Int64, value: Float32) -> None:
    """Stores one float in global memory, if `condition`."""
    code = "{ .reg .pred p; setp.ne.b32 p, $0, 0; @p st.global.f32 [$1], $2; }"
    emit(code, Int32(condition), address, value)


def store_half_if(condition: Boolean, address: Int64, word: Uint32) -> None:
    """Stores a word's low 16 bits in global memory, if `condition`."""
    code = "{ .reg .pred p; setp.ne.b32 p, $0, 0; @p st.global.u16 [$1], $2; }"
    emit(code, Int32(condition), address, word)


def store_vector_if(
    condition: Boolean, address: Int64, words: Sequence[Uint32], space: str = ".global"
) -> None:
    """Stores four words, if `condition`."""
    store = f"st{space}.v4.b32 [$1], {vector(2, 4)};"
    emit(f"{{ .reg .pred p; setp.ne.b32 p, $0, 0; @p {store} }}", Int32(condition), address, *words)


def wait_if(condition: Boolean, barrier: Int32, phase: Uint32) -> None:
    """Waits for an mbarrier's phase, if `condition`.

    The branch is inside, or the compiler would move earlier work past it, and spill.
    """
    code = """{
        .reg .pred done;
        setp.eq.b32 done, $0, 0;
    again:
        @!done mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2;
        @!done bra again;
    }"""
    emit(code, Int32(condition), barrier, phase)
