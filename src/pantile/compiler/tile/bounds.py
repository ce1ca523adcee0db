"""Scalar tests that a condition on tiles of indices holds everywhere, or nowhere, from those tiles' bounds."""

from __future__ import annotations

from dataclasses import dataclass

from pantile.ir import integers
from pantile.ir.builder import Builder
from pantile.ir.core import Facts, Value
from pantile.ir.dtypes import bool_, limits

_SAME_ELEMENTS = ("reshape", "broadcast", "transpose", "slice")
_OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_WIDEST = 1 << 30


@dataclass(frozen=True)
class _Range:
    """If `valid`, every element is reached by counting up from `low` to `high`, in at most `width` steps.

    The count may wrap, as the tile's own arithmetic does. It does not if `low <= high`, or if `ordered` says so.
    """

    low: Value
    high: Value
    width: int
    valid: Value
    ordered: bool


class Bounds:
    """Builds its scalars with `b`. A test that cannot be made is the constant False."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self._ranges: dict[Value, _Range | None] = {}
        self._tests: dict[tuple[Value, bool], Value] = {}

    def all_are(self, condition: Value, truth: bool) -> Value:
        """True only if every element of a bool tile is `truth`."""
        if (condition, truth) not in self._tests:
            self._tests[condition, truth] = self._test(condition, truth)
        return self._tests[condition, truth]

    def _test(self, condition: Value, truth: bool) -> Value:
        b, op = self.b, condition.op
        if not condition.shape:
            return condition if truth else b.apply("not", condition)
        if op is None or any(x.dtype.is_float for x in op.operands):
            return b.constant(False)
        if op.name in (*_SAME_ELEMENTS, "not"):
            return self.all_are(op.operands[0], truth != (op.name == "not"))
        if op.name in ("and", "or"):
            both = (op.name == "and") == truth
            return b.apply("and" if both else "or", *(self.all_are(x, truth) for x in op.operands))
        if op.name not in _OPPOSITE or op.operands[0].dtype is bool_:
            return b.constant(False)
        x, y = map(self._ordered, op.operands)
        if x is None or y is None:
            return b.constant(False)
        match op.name if truth else _OPPOSITE[op.name]:
            case "lt" | "le" as name:
                holds = b.apply(name, x.high, y.low)
            case "gt" | "ge" as name:
                holds = b.apply(name, x.low, y.high)
            case "eq":
                holds = b.apply("and", b.apply("le", x.high, y.low), b.apply("le", y.high, x.low))
            case _:
                holds = b.apply("or", b.apply("lt", x.high, y.low), b.apply("lt", y.high, x.low))
        return b.apply("and", b.apply("and", x.valid, y.valid), holds)

    def _ordered(self, x: Value) -> _Range | None:
        """A range that is valid only where it does not wrap."""
        known = self._range(x)
        if known is None or known.ordered:
            return known
        valid = self.b.apply("and", known.valid, self.b.apply("le", known.low, known.high))
        return _Range(known.low, known.high, known.width, valid, True)

    def _range(self, x: Value) -> _Range | None:
        if x not in self._ranges:
            found = self._derive(x) if x.dtype.kind == "int" and not x.dtype.is_narrow else None
            self._ranges[x] = found if found and found.width < _WIDEST else None
        return self._ranges[x]

    def _derive(self, value: Value) -> _Range | None:
        b, op = self.b, value.op
        if not value.shape:
            return _Range(value, value, 0, b.constant(True), True)
        if op is None:
            return None
        if op.name == "iota":
            return _Range(b.constant(0), b.constant(value.shape[0] - 1), value.shape[0] - 1, b.constant(True), True)
        if op.name in _SAME_ELEMENTS:
            return self._range(op.operands[0])
        wraps = op.name in ("add", "sub", "neg", "mul")
        if not wraps and op.name not in ("cast", "minimum", "maximum", "abs", "floordiv", "shr"):
            return None
        x, y = (self._range(each) if wraps else self._ordered(each) for each in (op.operands[0], op.operands[-1]))
        if x is None or y is None:
            return None
        valid, width = b.apply("and", x.valid, y.valid), max(x.width, y.width)
        match op.name:
            case "add":
                low, high, width = b.apply("add", x.low, y.low), b.apply("add", x.high, y.high), x.width + y.width
            case "sub":
                low, high, width = b.apply("sub", x.low, y.high), b.apply("sub", x.high, y.low), x.width + y.width
            case "neg":
                low, high = b.apply("neg", x.high), b.apply("neg", x.low)
            case "mul" if any(each.constant is not None for each in op.operands):
                factor, other = (op.operands[0], y) if op.operands[0].constant is not None else (op.operands[1], x)
                low, high = (b.apply("mul", end, factor) for end in (other.low, other.high))
                low, high = (high, low) if factor.constant < 0 else (low, high)
                width = other.width * abs(factor.constant)
            case "cast" if value.dtype.bytes >= x.low.dtype.bytes:
                low, high = b.cast(x.low, value.dtype), b.cast(x.high, value.dtype)
            case "minimum" | "maximum":
                low, high = b.apply(op.name, x.low, y.low), b.apply(op.name, x.high, y.high)
            case "abs":
                valid = b.apply("and", valid, b.apply("gt", x.low, limits(value.dtype)[0]))
                low = b.apply("maximum", b.apply("maximum", x.low, b.apply("neg", x.high)), 0)
                high = b.apply("maximum", x.high, b.apply("neg", x.low))
            case "floordiv" | "shr" if not op.operands[1].shape:
                valid = b.apply("and", valid, b.apply("ge", y.low, 0))
                low, high = b.apply(op.name, x.low, y.low), b.apply(op.name, x.high, y.low)
            case _:
                return None
        fits = integers.fits(integers.unwrapped(op.name, [_spanning(x), _spanning(y)]), value.dtype)
        return _Range(low, high, width, valid, not wraps or (x.ordered and y.ordered and fits))


def _spanning(known: _Range) -> Value:
    """A value whose facts cover both ends."""
    low, high = integers.facts(known.low), integers.facts(known.high)
    return Value(known.low.type, facts=Facts(min(low.low, high.low), max(low.high, high.high)))
