"""The columns of a table of shapes: how their titles and their cells are spelled."""

import contextlib
import re

from hopper_gemm.plan.layout import MAX_SIZE

SIZES = ("m", "n", "k")
LAYOUTS = ("nn", "nt", "tn", "tt")
_MOST_GROUPS = 1 << 16  # their sizes are drawn, and their results checked, one by one


def _by_spelling(spellings: dict[str, str]) -> dict[str, str]:
    return {word: meaning for meaning, words in spellings.items() for word in words.split()}


# Spellings are as `squeezed` leaves them.
_COLUMNS = _by_spelling(
    {
        **{x: f"{x} size{x} {x}size dim{x} {x}dim gemm{x}" for x in SIZES},
        "batch": "batch b bs bsz batches batchsize batchcount batchdim nbatch numbatches",
        "groups": "groups numgroups ngroups groupcount",
        "layout": "layout layouts trans transpose transab",
        **{
            f"trans_{x}": f"trans{x} transpose{x} transposed{x} {x}trans {x}transpose "
            f"{x}transposed op{x} t{x} layout{x} {x}layout"
            for x in "ab"
        },
        "dtype": "dtype dtypes datatype type precision indtype inputdtype inputtype elementtype",
        "name": "name label layer layername shapename description",
        "suite": "suite",
    }
)
_DTYPES = _by_spelling(
    {
        "bf16": "bf16 bfloat16",
        "fp16": "fp16 f16 float16 half",
        "fp32": "fp32 f32 float32 float single",
        "tf32": "tf32 tfloat32",
        "fp8": "fp8 f8 float8 e4m3 e4m3fn fp8e4m3 fp8e4m3fn float8e4m3 float8e4m3fn",
    }
)
_LAYOUT_LETTERS = _by_spelling(
    {
        "n": "n no false f 0 notrans row rowmajor",
        "t": "t yes y true 1 trans transposed col column colmajor columnmajor",
    }
)


def squeezed(text: str) -> str:
    """Without case, spaces or punctuation: `Batch Size` and `batch_size` are one."""
    return re.sub(r"[\W_]", "", text.lower())


def column_of(title: str) -> str | None:
    """What a title names, if anything. A size may have a remark, as in `M (tokens)`."""
    bare = _COLUMNS.get(squeezed(re.split(r"[(\[]", title)[0]))
    return bare if bare in SIZES else _COLUMNS.get(squeezed(title))


def is_dtype(text: str) -> bool:
    return _dtype_word(text) in _DTYPES


def parse_dtype(text: str) -> str:
    if not is_dtype(text):
        raise ValueError(
            f"dtype is {text!r}. Use one of {', '.join(dict.fromkeys(_DTYPES.values()))}."
        )
    return _DTYPES[_dtype_word(text)]


def parse_layout(text: str) -> str:
    if squeezed(text) not in LAYOUTS:
        raise ValueError(f"layout is {text!r}. Use one of {', '.join(LAYOUTS)}.")
    return squeezed(text)


def parse_transposition(text: str, name: str) -> str:
    """One operand's letter of a layout."""
    letter = _LAYOUT_LETTERS.get(squeezed(re.sub(r"(?<=^[01])[.,]0+$", "", text)))
    if letter is None:
        raise ValueError(f"{name} is {text!r}. Write N for a row-major operand, or else T.")
    return letter


def _dtype_word(text: str) -> str:
    return squeezed(text).removeprefix("torch")


def parse_groups(text: str, name: str) -> int:
    """0 stands for a dense product."""
    with contextlib.suppress(ValueError):
        groups = 0 if re.fullmatch(r"0(?:[.,]0+)?", text.strip()) else parse_size(text, name)
        if groups <= _MOST_GROUPS:
            return groups
    raise ValueError(f"{name} is {text!r}. Write a whole number up to {_MOST_GROUPS}, 0 for none.")


def parse_size(text: str, name: str) -> int:
    # Sizes are whole, so three digits after a point or comma can only be thousands. "8.000" alone
    # is ambiguous, and refused.
    text = text.strip()
    size = 0
    if match := re.fullmatch(r"\+?([0-9]{1,12})(?:[.,]0{1,2})?", text):
        size = int(match[1])
    elif match := re.fullmatch(r"([1-9])[.,]([0-9]{1,12})[eE]\+?([0-9]{1,2})", text):
        # "5.03E+04" has lost digits, and is refused.
        digits, places = match[1] + match[2], int(match[3]) + 1
        size = (
            int(digits[:places]) if len(digits) >= places and not digits[places:].strip("0") else 0
        )
    elif not re.fullmatch(r"[0-9]+[.,]000", text) and (
        match := re.fullmatch(
            r"([1-9][0-9]{0,2}([,._'\s])[0-9]{3}(?:\2[0-9]{3})*)(?:[.,]0{1,2})?", text
        )
    ):
        size = int(match[1].replace(match[2], ""))
    if not 0 < size <= MAX_SIZE:
        raise ValueError(f"{name} is {text!r}. Write a whole number from 1 to {MAX_SIZE}.")
    return size
