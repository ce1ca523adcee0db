"""Ranges and divisibility of integer values."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pantile.ir.core import Facts, Value
from pantile.ir.dtypes import DType, limits

_ZERO_DIVISOR = 1 << 62  # stands for "every number", which divides 0


def facts(value: Value) -> Facts:
    """What is known of an integer value; at least its dtype's range."""
    return value.facts or Facts(*limits(value.dtype))


def of_numbers(numbers: Sequence[int]) -> Facts:
    return Facts(min(numbers), max(numbers), math.gcd(*numbers) or _ZERO_DIVISOR)


def is_multiple(value: Value, number: int) -> bool:
    known = facts(value)
    return known.divisor % number == 0 or known.low == known.high == 0


def assume(value: Value, low: int | None = None, high: int | None = None, divisor: int = 1) -> Value:
    """Records something that holds wherever `value` is defined, and that the rules cannot derive."""
    known = facts(value)
    value.facts = Facts(
        known.low if low is None else max(low, known.low),
        known.high if high is None else min(high, known.high),
        math.lcm(divisor, known.divisor),
    )
    return value


def unwrapped(name: str, operands: Sequence[Value]) -> Facts | None:
    """Facts of an op's mathematical result, before it wraps into its dtype; None when there is no rule."""
    if name == "where":
        operands = operands[1:]
    if not operands or any(value.dtype.is_float for value in operands):
        return None
    known = [facts(value) for value in operands]
    a, b = known[0], known[-1]
    common = math.gcd(*(each.divisor for each in known))
    fixed = b.low if b.low == b.high else None
    match name:
        case "cast" | "broadcast" | "reshape" | "transpose" | "slice" | "take" | "concatenate" | "where":
            return Facts(min(each.low for each in known), max(each.high for each in known), common)
        case "add":
            return Facts(a.low + b.low, a.high + b.high, common)
        case "sub":
            return Facts(a.low - b.high, a.high - b.low, common)
        case "neg":
            return Facts(-a.high, -a.low, a.divisor)
        case "mul":
            corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
            return Facts(min(corners), max(corners), a.divisor * b.divisor)
        case "minimum":
            return Facts(min(a.low, b.low), min(a.high, b.high), common)
        case "maximum":
            return Facts(max(a.low, b.low), max(a.high, b.high), common)
        case "floordiv" if fixed is not None and fixed > 0:
            return Facts(a.low // fixed, a.high // fixed, a.divisor // fixed if a.divisor % fixed == 0 else 1)
        case "floordiv" if a.low >= 0 and b.low >= 0:
            return Facts(0, a.high // max(b.low, 1))
        case "mod" if b.low >= 0:
            return Facts(0, max(min(b.high - 1, a.high) if a.low >= 0 else b.high - 1, 0), common)
        case "and" if a.low >= 0 or b.low >= 0:
            return Facts(0, min(each.high for each in known if each.low >= 0), max(_twos(a), _twos(b)))
        case "or" | "xor" if a.low >= 0 and b.low >= 0:
            return Facts(0, (1 << max(a.high, b.high).bit_length()) - 1, min(_twos(a), _twos(b)))
        case "shl" if fixed is not None and 0 <= fixed < operands[0].dtype.bits:
            return Facts(a.low << fixed, a.high << fixed, a.divisor << fixed)
        case "shr" if fixed is not None and 0 <= fixed < operands[0].dtype.bits:
            return Facts(a.low >> fixed, a.high >> fixed)
    return None


def fits(known: Facts | None, dtype: DType) -> bool:
    low, high = limits(dtype)
    return known is not None and low <= known.low and known.high <= high


def derive(name: str, operands: Sequence[Value], dtype: DType) -> Facts | None:
    """Facts of an op's integer result. Wrapping keeps only divisibility by powers of two."""
    known = unwrapped(name, operands)
    if known is None or fits(known, dtype):
        return known
    return Facts(*limits(dtype), _twos(known))


def decide(name: str, left: Value, right: Value) -> bool | None:
    """The outcome of a comparison of integers, if their ranges settle it."""
    a, b = facts(left), facts(right)
    if name in ("gt", "ge"):
        a, b = b, a
    if name in ("lt", "gt"):
        return True if a.high < b.low else False if a.low >= b.high else None
    if name in ("le", "ge"):
        return True if a.high <= b.low else False if a.low > b.high else None
    return name == "ne" if a.high < b.low or b.high < a.low else None


def _twos(known: Facts) -> int:
    return known.divisor & -known.divisor
