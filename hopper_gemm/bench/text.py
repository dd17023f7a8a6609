"""Text from files, made safe to show."""

import re
import sys

_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*m")  # a peer's compiler puts these in its errors
# XML or UTF-8 cannot hold some of these, and the others steer a terminal or reverse their line.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """One line of visible characters. Escaping it is the job of whatever writes the markup."""
    line = re.sub(r"[\t\r\n]+", " ", _TERMINAL_COLOUR.sub("", text))
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", line)


def print_line(text: str) -> None:
    print(printable(text))


def print_message(text: str) -> None:
    """An error or a note from the command, on stderr."""
    print(f"hopper-gemm: {printable(text)}", file=sys.stderr)
