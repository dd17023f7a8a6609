"""Inline PTX, for the instructions that the DSL does not wrap for every type and shape."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int16, Int32, Int64, Uint32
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
