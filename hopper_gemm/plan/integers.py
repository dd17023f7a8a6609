"""Integer arithmetic without branches, which runs on `int` and traces on the DSL's integers."""

from typing import NamedTuple


def select(condition: bool, if_true: int, if_false: int) -> int:
    """One of two integers, chosen by arithmetic."""
    return if_true * condition + if_false * (1 - condition)


def smaller(first: int, second: int) -> int:
    return select(first < second, first, second)


def larger(first: int, second: int) -> int:
    return select(first > second, first, second)


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class Divisor(NamedTuple):
    """Divides by one multiplication. The GPU's own division takes ten times as long."""

    value: int
    multiplier: int
    shift: int

    @staticmethod
    def of(value: int) -> "Divisor":
        shift = 31 + (value - 1).bit_length()
        return Divisor(value, ceil_div(1 << shift, value), shift)

    def divmod(self, numerator: int) -> tuple[int, int]:
        """Quotient and remainder, exact below 2^31. Traced, `type` narrows the 64-bit product."""
        quotient = type(numerator)((numerator * self.multiplier) >> self.shift)
        return quotient, numerator - quotient * self.value

    def floor(self, numerator: int) -> int:
        return self.divmod(numerator)[0]


def log2(power_of_two: int) -> int:
    """The shift that divides by this number. It must be an `int`."""
    return power_of_two.bit_length() - 1
