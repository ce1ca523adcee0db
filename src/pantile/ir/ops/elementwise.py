"""Ops that work element by element, at both levels.

An operand is a scalar, or has the result's rank with each axis either UNIT or of the result's size. Operands
share one dtype, which is not narrow. Integers wrap.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pantile.ir.core import UNIT, Op, Value
from pantile.ir.dtypes import bool_, convert
from pantile.ir.ops.registry import OPS, Declaration, Effect, require

Array = NDArray[Any]
FLOAT, INTEGER = ("float",), ("int", "uint")
NUMBER, BITS = FLOAT + INTEGER, (*INTEGER, "bool")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def broadcasts(value: Value, onto: Value) -> bool:
    axes, target = value.type.axes, onto.type.axes
    if not axes:
        return True
    return len(axes) == len(target) and all(a == UNIT or a.size == b.size for a, b in zip(axes, target, strict=True))


def _declare(name: str, rule: Callable[[Op], None], numpy: Callable[..., Any], doc: str) -> None:
    def checked(op: Op) -> None:
        require(op, all(broadcasts(x, op.result) for x in op.operands if x.type.axes), "shapes that broadcast")
        rule(op)

    OPS[name] = Declaration(name, "both", Effect.NONE, checked, doc, numpy, elementwise=True)


def _arithmetic(name: str, arity: int, kinds: tuple[str, ...], function: Callable[..., Any], doc: str) -> None:
    count, kind = f"{arity} operands", f"{' or '.join(kinds)} operands"

    def rule(op: Op) -> None:
        require(op, len(op.operands) == arity, count)
        dtype = op.operands[0].dtype
        require(op, op.operands[-1].dtype is dtype, "operands of one dtype")
        require(op, dtype.kind in kinds and not dtype.is_narrow, kind)
        require(op, op.result.dtype is (bool_ if name in COMPARISONS else dtype), "another result dtype")

    _declare(name, rule, lambda op, *values: function(*values), doc)


def _erf(x: Array) -> Array:
    """A Taylor series of erf(x) exp(x^2), whose terms have one sign. Past 4 the result rounds to 1."""
    wide = np.clip(np.asarray(x, np.float64), -4, 4)
    square = 2 * wide * wide
    total = np.ones_like(wide)
    for n in range(52, 0, -1):
        total = 1 + total * square / (2 * n + 1)
    return np.asarray(2 / math.sqrt(math.pi) * wide * np.exp(-wide * wide) * total, np.float32)


def _shift(function: Callable[..., Any]) -> Callable[[Array, Array], Any]:
    return lambda x, count: function(x, count & x.dtype.type(8 * x.dtype.itemsize - 1))


def _mul_high(a: Array, b: Array) -> Array:
    return np.asarray((a.astype(np.uint64) * b.astype(np.uint64)) >> np.uint64(32), np.uint32)


def round_tf32(x: Array) -> Array:
    bits = np.asarray(x, np.float32).view(np.uint32)
    rounded = (bits + (bits >> 13 & 1) + np.uint32(0xFFF)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(x), np.float32(np.nan), np.asarray(rounded).view(np.float32))


_ONE = np.float32(1)
_arithmetic("add", 2, NUMBER, np.add, "a + b")
_arithmetic("sub", 2, NUMBER, np.subtract, "a - b")
_arithmetic("mul", 2, NUMBER, np.multiply, "a * b. On a GPU, a product that only additions use becomes FMAs.")
_arithmetic("div", 2, FLOAT, np.divide, "a / b, correctly rounded")
_arithmetic("floordiv", 2, INTEGER, np.floor_divide, "a // b, rounded down. Division by 0 gives 0.")
_arithmetic("mod", 2, INTEGER, np.mod, "a % b, with the sign of b. Division by 0 gives 0.")
_arithmetic("mul_high", 2, ("uint",), _mul_high, "The upper half of the product of two uint32")
_arithmetic("neg", 1, NUMBER, np.negative, "-x")
_arithmetic("abs", 1, NUMBER, np.abs, "|x|")
_arithmetic("minimum", 2, NUMBER, np.minimum, "The lesser, or NaN if either is")
_arithmetic("maximum", 2, NUMBER, np.maximum, "The greater, or NaN if either is")
_arithmetic("and", 2, BITS, np.bitwise_and, "a & b")
_arithmetic("or", 2, BITS, np.bitwise_or, "a | b")
_arithmetic("xor", 2, BITS, np.bitwise_xor, "a ^ b")
_arithmetic("not", 1, BITS, np.invert, "~x")
_arithmetic("shl", 2, INTEGER, _shift(np.left_shift), "a << b, with b taken modulo the width")
_arithmetic("shr", 2, INTEGER, _shift(np.right_shift), "a >> b, with b taken modulo the width; a sign is kept")
_arithmetic("eq", 2, (*NUMBER, "bool"), np.equal, "a == b")
_arithmetic("ne", 2, (*NUMBER, "bool"), np.not_equal, "a != b")
_arithmetic("lt", 2, NUMBER, np.less, "a < b")
_arithmetic("le", 2, NUMBER, np.less_equal, "a <= b")
_arithmetic("gt", 2, NUMBER, np.greater, "a > b")
_arithmetic("ge", 2, NUMBER, np.greater_equal, "a >= b")
_arithmetic("exp", 1, FLOAT, np.exp, "e^x")
_arithmetic("exp2", 1, FLOAT, np.exp2, "2^x in one instruction: 2 ulp, and subnormal results may be 0")
_arithmetic("expm1", 1, FLOAT, np.expm1, "e^x - 1, accurate near 0")
_arithmetic("log1p", 1, FLOAT, np.log1p, "The natural logarithm of 1 + x, accurate near 0")
_arithmetic("log", 1, FLOAT, np.log, "The natural logarithm")
_arithmetic("log2", 1, FLOAT, np.log2, "The logarithm to base 2")
_arithmetic("sqrt", 1, FLOAT, np.sqrt, "The square root, correctly rounded")
_arithmetic("rsqrt", 1, FLOAT, lambda x: _ONE / np.sqrt(x), "1 / sqrt(x) in one instruction: 2 ulp")
_arithmetic("reciprocal", 1, FLOAT, lambda x: _ONE / x, "1 / x in one instruction: 1 ulp, and subnormals may be 0")
_arithmetic("pow", 2, FLOAT, np.power, "a to the power b")
_arithmetic("sin", 1, FLOAT, np.sin, "The sine")
_arithmetic("cos", 1, FLOAT, np.cos, "The cosine")
_arithmetic("tanh", 1, FLOAT, np.tanh, "The hyperbolic tangent")
_arithmetic("fast_tanh", 1, FLOAT, np.tanh, "The hyperbolic tangent in one instruction, to about 11 bits")
_arithmetic("erf", 1, FLOAT, _erf, "The error function")
_arithmetic("floor", 1, FLOAT, np.floor, "Rounds down")
_arithmetic("ceil", 1, FLOAT, np.ceil, "Rounds up")
_arithmetic("round_even", 1, FLOAT, np.rint, "Rounds to the nearest integer, and halves to even")
_arithmetic("round_tf32", 1, FLOAT, round_tf32, "Rounds to 11 bits, and halves to even. Only the compiler makes it.")

# Marks that only the compiler sets. A `rounded` product is not fused. What is `approximate` may be a few ulp off, and
# with `flush` it may be 0 in place of a subnormal.
OPS["mul"].attributes["rounded"] = OPS["exp"].attributes["flush"] = bool | None
for _name in ("exp", "log", "log2", "tanh", "erf", "sqrt", "div"):
    OPS[_name].attributes["approximate"] = bool | None


def _where(op: Op) -> None:
    condition, a, b = op.operands
    require(op, condition.dtype is bool_, "a bool condition")
    require(op, a.dtype is b.dtype is op.result.dtype, "choices of one dtype")


def _cast(op: Op) -> None:
    require(op, len(op.operands) == 1, "one operand")


def _bitcast(op: Op) -> None:
    source, target = op.operands[0].dtype, op.result.dtype
    require(op, source.bits == target.bits and bool_ not in (source, target), f"a dtype as wide as {target}")


_declare("where", _where, lambda op, *values: np.where(*values), "a where the condition holds, else b; any dtype")
_declare("cast", _cast, lambda op, x: convert(x, op.result.dtype), "Converts between any dtypes: `dtypes.convert`")
_declare("bitcast", _bitcast, lambda op, x: np.asarray(x).view(op.result.dtype.numpy), "The same bits, retyped")
