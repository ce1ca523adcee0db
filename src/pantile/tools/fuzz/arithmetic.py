"""Statements that work element by element."""

from __future__ import annotations

import math

from pantile.ir.dtypes import DType, bfloat16, bool_, float16, float32, int32, int64, uint32, uint64
from pantile.language.promotion import common, promote
from pantile.tools.fuzz.draft import DTYPES, EXACT, GENERAL, Axis, Draft, Value, after, is_small, joined, spelled
from pantile.tools.fuzz.loads import load, operand, subject

APPROXIMATE = {
    "pt.exp": 4,
    "pt.exp2": 4,
    "pt.expm1": 4,
    "pt.log1p": 16,
    "pt.log": 16,
    "pt.log2": 16,
    "pt.rsqrt": 16,
    "pt.reciprocal": 16,
    "pt.sin": 15,
    "pt.cos": 15,
    "pt.tanh": 16,
    "pt.erf": 17,
    "pt.sigmoid": 16,
    "3.0 ** ": 1,
}
"""Functions whose last bits vary, and a factor that keeps their values at 1 to 4 far from any tie of rounding."""


def _number(d: Draft, x: Value) -> Value:
    if x.dtype.is_float:
        number = d.pick(0.0, 1.0, 2.0, -1.0, -3.0, 4.0)
        return Value(f"({number})", float32, (), abs(number))
    whole = d.pick(0, 1, 2, 3, 4, 7, 16, 31, *[-1, -2, -7] * (x.dtype.kind != "uint"))
    return Value(f"({whole})", promote([x.dtype, whole]), (), abs(whole))


def _pair(d: Draft, *, integers: bool = False, numbers: bool = True) -> tuple[Value, Value, DType]:
    """Two operands that broadcast, and the dtype of their arithmetic."""
    x = subject(d)
    x = d.cast(x, d.pick(int32, int32, int64, uint32)) if integers and x.dtype.is_float else x
    if numbers and d.chance(0.3):
        y = _number(d, x)
    elif x.axes and d.chance(0.12):  # an outer one
        y = subject(d, 1)
        axes = (*x.axes, *y.axes)
        if is_small(axes):
            widened = (*x.axes, *[Axis(1)] * len(y.axes))
            x = d.let(f"{x}[..., {', '.join(['None'] * len(y.axes))}]", x.dtype, widened, x.bound, x.settled)
        else:
            y = x
    else:
        y = operand(d, x.axes)
    y = d.cast(y, int32) if integers and y.dtype.is_float else y
    if uint64 in (x.dtype, y.dtype) and "int" in (x.dtype.kind, y.dtype.kind):
        x, y = d.cast(x, uint64), d.cast(y, uint64)
    return (*d.pick((x, y), (x, y), (y, x)), promote([x.dtype, y.dtype]))


def add(d: Draft) -> None:
    (x, y, dtype), sign = _pair(d), d.pick("+", "-")
    bound = math.inf if sign == "-" and dtype.kind == "uint" else x.bound + y.bound
    d.let(f"{x} {sign} {y}", dtype, joined(x, y), bound, x.settled and y.settled and math.isfinite(bound))


def multiply(d: Draft) -> None:
    x, y, dtype = _pair(d)
    if dtype.is_float:
        x, y = d.tamed(x, 2**11), d.tamed(y, 2**11)
    bound = max(x.bound, 1) * max(y.bound, 1)
    d.let(f"{x} * {y}", dtype, joined(x, y), bound, x.settled and y.settled)


def pairs(d: Draft) -> None:
    """16-bit arithmetic that is rounded straight back, which some targets do two at a time."""
    dtype = d.pick(float16, bfloat16)
    x = d.cast(subject(d, 1), dtype)
    y = load(d, x.axes, dtype) if d.chance(0.6) else d.cast(operand(d, x.axes), dtype)
    text = d.pick(f"{x} + {y}", f"{x} - {y}", f"{x} * {y}", f"{x} + 3")
    if d.chance(0.3):
        text = f"{d.tamed(x, 2**8)} * {d.pick(2.0, 0.5, -4.0, 3.0)} + {y}"
    d.let(f"({text}).astype({spelled(dtype)})", dtype, joined(x, y) if str(y) in text else x.axes, math.inf, False)


def divide(d: Draft) -> None:
    x, y, _ = _pair(d, numbers=False)
    x, y = d.tamed(x, EXACT), d.tamed(y, EXACT)
    d.let(f"{x} / {y}" if y.settled else f"{x} / (abs({y}) + 1)", float32, joined(x, y), math.inf, False)


def integer(d: Draft) -> None:
    (x, y, dtype), kind = _pair(d, integers=True), d.pick("//", "//", "%", "%", "&", "|", "^", "<<", ">>", ">>", "cdiv")
    if kind in ("<<", ">>"):
        x, y = (y, x) if x.text[0] == "(" else (x, y)
        text, dtype = f"{x} {kind} {y.text.replace('-', '')}", promote([x.dtype])
    else:
        text = f"pt.cdiv({x}, {y})" if kind == "cdiv" else f"{x} {kind} {y}"
    if kind == "cdiv" and y.text == "(0)":
        text = f"{x} // 0"
    logical = kind in "&|^" and x.dtype is y.dtype is bool_
    bound = {"//": x.bound, "%": y.bound, ">>": x.bound}.get(kind, math.inf)
    d.let(text, bool_ if logical else dtype, joined(x, y), bound)


def compare(d: Draft) -> None:
    x, y, _ = _pair(d)
    d.let(f"{x} {d.pick('<', '<=', '>', '>=', '==', '!=')} {y}", bool_, joined(x, y), 1)


def extreme(d: Draft) -> None:
    x, y, dtype = _pair(d)
    d.let(f"pt.{d.pick('minimum', 'maximum')}({x}, {y})", dtype, joined(x, y), max(x.bound, y.bound), False)


def where(d: Draft) -> None:
    x, y, _ = _pair(d, numbers=False)
    y = d.cast(y, x.dtype) if d.chance(0.5) else y
    test, dtype = operand(d, joined(x, y)), common([x.dtype, y.dtype])
    condition = f"{test} > {d.between(0, 1)}" if test.dtype is not bool_ else test.text
    settled = after(x, dtype)[1] and after(y, dtype)[1]
    d.let(f"pt.where({condition}, {x}, {y})", dtype, joined(x, y, test), max(x.bound, y.bound), settled)


def unary(d: Draft) -> None:
    x = subject(d)
    dtype, settled = promote([x.dtype]), x.settled and math.isfinite(x.bound)
    match d.between(0, 8):
        case 0 | 1:
            d.let(f"-{x}", dtype, x.axes, math.inf if dtype.kind == "uint" else x.bound, settled)
        case 2:
            d.let(f"abs({x})", dtype, x.axes, x.bound, settled)
        case 3 if not dtype.is_float:
            d.let(f"~{x}", bool_ if x.dtype is bool_ else dtype, x.axes, math.inf)
        case 3 | 4:
            d.let(f"pt.{d.pick('floor', 'ceil', 'round_even')}({x})", dtype, x.axes, x.bound, settled)
        case 5:
            d.let(f"pt.isnan({x})", bool_, x.axes, 1)
        case 6:
            d.let(f"pt.sqrt({x})", float32, x.axes, math.inf, False)
        case 7:
            x, power = d.tamed(x, 40), d.between(0, 3)
            d.let(f"{x} ** {power}", dtype, x.axes, max(x.bound, 1) ** power, x.settled)
        case _:
            d.let(f"pt.clamp({x}, 1, {d.between(1, 9)})", dtype, x.axes, math.inf if math.isinf(x.bound) else 9, False)


def approximate(d: Draft) -> None:
    x, name = subject(d), d.pick(*APPROXIMATE)
    text = f"pt.round_even({name}({x}.astype(pt.int32) % 4 + 1) * {APPROXIMATE[name]})"
    d.let(text, float32, x.axes, 256, False)


def random_bits(d: Draft) -> None:
    x = d.cast(subject(d), int32)
    if d.chance(0.5):
        d.let(f"pt.mul_high({x}.astype(pt.uint32), {d.pick(3, 0x9E3779B9)})", uint32, x.axes, math.inf)
    elif math.prod(x.shape) <= 256:
        d.let(f"pt.random_bits4(shift, {x})[{d.between(0, 3)}]", uint32, x.axes, math.inf)


def cast(d: Draft) -> None:
    d.cast(subject(d), d.pick(*DTYPES))


def bitcast(d: Draft) -> None:
    x = subject(d)
    if x.dtype.is_float and x.settled and math.isfinite(x.bound) and d.chance(0.5):  # zeros then have either sign
        x = d.let(d.pick(f"-{x}", f"{x} * -1.0"), float32, x.axes, x.bound)
    if x.dtype is bool_ or not x.settled:
        x = d.cast(x, d.pick(*(dtype for dtype in DTYPES if dtype.is_integer)))
    others = [dtype for dtype in GENERAL if dtype is not bool_]
    dtype, axes, text = d.pick(*others), x.axes, x.text
    row = x.shape[-1] * x.dtype.bytes if axes else 0
    if row and not row % dtype.bytes and dtype.bytes != x.dtype.bytes:
        axes, text = (*axes[:-1], Axis(row // dtype.bytes)), f"{x}.pad(0, -1)"
    if axes is x.axes or not is_small(axes):
        dtype, axes, text = d.pick(*(each for each in others if each.bytes == x.dtype.bytes)), x.axes, x.text
    d.let(f"{text}.bitcast({spelled(dtype)})", dtype, axes, math.inf)


STATEMENTS = {
    add: 5,
    multiply: 3,
    pairs: 1.5,
    divide: 0.7,
    integer: 4,
    compare: 1,
    extreme: 1.5,
    where: 3,
    unary: 3,
    approximate: 0.6,
    random_bits: 0.3,
    cast: 3,
    bitcast: 2.5,
}
