"""The dtypes that kernels take, by PyTorch's names: their sizes, ranges and short names."""

FLOAT8_MAX = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "tfloat32": 4}
ITEM_BYTES |= dict.fromkeys([*FLOAT8_MAX, "uint8"], 1)
SHORT_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "tfloat32": "tf32"}
SHORT_NAMES |= {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "uint8": "u8"}
SPLIT_TERMS = 3  # bf16 values that add up to an fp32 one
SPLIT_PRODUCTS = 6  # that matter, of the nine between the terms of two values


def dtype_name(a: str, b: str) -> str:
    """The short name of two operands' dtypes: one name, unless they differ."""
    return SHORT_NAMES[a] + (SHORT_NAMES[b] if b != a else "")
