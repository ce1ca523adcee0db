"""Exponentials, logarithms and divisions, in the fewest instructions that their marks and layouts allow."""

from __future__ import annotations

import math

from pantile.compiler.analysis.softmax import LOG2_E
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.threads import Threads, vector
from pantile.compiler.lower.tiles import elementwise
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import float32, uint32

_NEAR = 256.0  # in powers of two: the rounding of such an exponent changes a weight by at most 2^-17
_SHARED = 4  # elements of a thread for each of its rows, from which it pays to prepare a row
_BRANCH_FROM = 16  # elements in a thread
_LINEAR = 0.006  # below which tanh and erf are straight lines, to 2^-16
_LOG_ERFC = (
    -0.00258207973,
    0.0282543861,
    -0.147290129,
    -0.918878169,
    -1.62788602,
)  # a minimax fit of log2(erfc(x)) / x


def _fma(b: Threads, *operands: Value) -> Value:
    return b.value("fma", operands, vector(float32, max(x.type.count for x in operands)))


def _marked(b: Threads, name: str, *operands: Value, **marks: bool) -> Value:
    return b.value(name, operands, vector(float32, max(x.type.count for x in operands)), **marks)


def _each(b: Threads, conditions: Value) -> Value:
    return b.all(*(b.take([conditions], [i]) for i in range(conditions.type.count)))


@rule("mul")
def _mul(s: Scope, op: Op, *_: Value) -> Value:
    if not op.attrs.get("rounded"):
        return elementwise(s, op)
    return _marked(s.b, "mul", *s.onto(op.operands, op.result.type.layout), rounded=True)


@rule("exponent")
def _exponent(s: Scope, op: Op, x: Value, unit: Value, row: Value) -> Value:
    """One FMA. A row that is so far from 0 that its rounding would matter is first subtracted, in a branch."""
    b, layout, factor = s.b, op.result.type.layout, s.b.constant(op.attrs["factor"])

    def spread(rows: Value) -> Value:
        return s.spread(rows, op.operands[2], layout)

    def difference(scale: Value, rows: Value) -> Value:
        return b.sub(x if scale.constant == 1 else _marked(b, "mul", x, scale, rounded=True), spread(rows))

    if row.type.count * _SHARED > layout.count:
        return b.mul(difference(unit, row) if op.attrs["rounded"] else b.sub(b.mul(x, unit), spread(row)), factor)
    offset = b.mul(row, -op.attrs["factor"])
    near = b.apply("le", b.apply("abs", row), _NEAR / op.attrs["factor"])

    def far() -> list[Value]:
        scale = unit if unit.constant == 1 else spread(b.apply("where", near, 1.0, unit))
        return [difference(scale, b.apply("where", near, 0.0, row))]

    (moved,) = b.branch(_each(b, near), lambda: [x], far)
    slope = factor if unit.constant == 1 else spread(b.apply("where", near, b.mul(unit, factor), factor))
    return _fma(b, moved, slope, spread(b.apply("where", near, offset, 0.0)))


@rule("exp")
def _exp(s: Scope, op: Op, x: Value) -> Value:
    """`exp2` gives 0 for a subnormal result. The square of half the power does not."""
    b = s.b
    if not op.attrs.get("approximate"):
        return elementwise(s, op)
    if op.attrs.get("flush"):
        return b.apply("exp2", b.mul(x, LOG2_E))
    root = b.apply("exp2", b.mul(x, LOG2_E / 2))
    return b.mul(root, root)


@rule("log", "log2", "sqrt")
def _one_instruction(s: Scope, op: Op, x: Value) -> Value:
    if not op.attrs.get("approximate"):
        return elementwise(s, op)
    result = _marked(s.b, "sqrt" if op.name == "sqrt" else "log2", x, approximate=True)
    return s.b.mul(result, math.log(2)) if op.name == "log" else result


@rule("tanh")
def _tanh(s: Scope, op: Op, x: Value) -> Value:
    b = s.b
    if not op.attrs.get("approximate"):
        return elementwise(s, op)
    share = b.apply("reciprocal", b.add(b.apply("exp2", b.mul(x, 2 * LOG2_E)), 1.0))
    large = _fma(b, share, b.constant(-2.0), b.constant(1.0))
    return b.apply("where", b.apply("lt", b.apply("abs", x), _LINEAR), x, large)


@rule("erf")
def _erf(s: Scope, op: Op, x: Value) -> Value:
    b = s.b
    if not op.attrs.get("approximate"):
        return elementwise(s, op)
    size, slope = b.apply("abs", x), b.constant(_LOG_ERFC[0])
    for coefficient in _LOG_ERFC[1:]:
        slope = _fma(b, slope, size, b.constant(coefficient))
    large = b.apply("bitcast", b.sub(1.0, b.apply("exp2", b.mul(slope, size))), dtype=uint32)
    sign = b.apply("and", b.apply("bitcast", x, dtype=uint32), 1 << 31)
    signed = b.apply("bitcast", b.apply("or", large, sign), dtype=float32)
    return b.apply("where", b.apply("lt", size, _LINEAR), b.mul(x, 2 / math.sqrt(math.pi)), signed)


@rule("div")
def _div(s: Scope, op: Op, _: Value, divisor: Value) -> Value:
    """Elements that share a divisor share its reciprocal. One Newton step then gives the correctly rounded quotient."""
    b, layout = s.b, op.result.type.layout
    x, y = s.onto(op.operands, layout)
    is_power_of_two = divisor.constant is not None and not divisor.shape and abs(math.frexp(divisor.constant)[0]) == 0.5
    if divisor.type.count * _SHARED > layout.count or x.type.count < layout.count or is_power_of_two:
        if op.attrs.get("approximate") and not is_power_of_two:
            return b.splat(_marked(b, "div", x, y, approximate=True), layout.count)
        return elementwise(s, op)

    def spread(rows: Value) -> Value:
        return s.spread(rows, op.operands[1], layout)

    # Both sides are scaled, exactly, where the reciprocal would overflow or be subnormal.
    size = b.apply("abs", divisor)
    shrink = b.apply("where", b.apply("gt", size, 2.0**100), 2.0**-32, 1.0)
    scale = b.apply("where", b.apply("lt", size, 2.0**-64), 2.0**64, shrink)
    if layout.count < _BRANCH_FROM:
        x = b.mul(x, spread(scale))
    else:
        given = x
        (x,) = b.branch(_each(b, b.apply("eq", scale, 1.0)), lambda: [given], lambda: [b.mul(given, spread(scale))])
    divisor = b.mul(divisor, scale)
    inverse = spread(b.apply("div", 1.0, divisor))
    quotient = _marked(b, "mul", x, inverse, rounded=True)
    if op.attrs.get("approximate"):
        return quotient
    refined = _fma(b, _fma(b, spread(b.apply("neg", divisor)), quotient, x), inverse, quotient)
    # The step makes NaN of an infinity, and loses the sign of a zero.
    return b.apply("where", b.apply("gt", b.apply("abs", refined), 0.0), refined, quotient)
