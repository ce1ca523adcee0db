"""Elementwise arithmetic with NumPy's meanings, in the cheapest C++ that the operands' facts allow."""

from __future__ import annotations

from collections.abc import Callable

from pantile.backends.codegen.emitter import Emitter, Handler, ctype
from pantile.backends.codegen.packing import spread
from pantile.backends.codegen.writer import Terms
from pantile.ir import integers
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import DType, bool_, float32, int32, uint64

Expression = Callable[..., str]

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", **_COMPARISONS}
"""The same in C++ and in Python."""

_FLOAT_HELPERS = {
    "minimum": "least_or_nan",
    "maximum": "greatest_or_nan",
    "exp2": "fast_exp2",
    "rsqrt": "fast_rsqrt",
    "reciprocal": "fast_reciprocal",
    "fast_tanh": "fast_tanh",
    "round_tf32": "round_tf32",
    "sin": "sine",
    "cos": "cosine",
}
_FLOAT_FUNCTIONS = {
    "abs": "fabsf",
    "round_even": "rintf",
    "fma": "fmaf",
    **{name: f"{name}f" for name in ("exp", "log", "log2", "sqrt", "pow", "tanh", "erf", "floor", "ceil")},
    "log1p": "log1pf",
    "expm1": "expm1f",
}


def _unsigned(dtype: DType) -> str:
    return f"u{dtype.bits}"


def _float_expression(e: Emitter, op: Op) -> Expression:
    name = op.name
    if op.attrs.get("approximate") and f"approximate_{name}" in e.dialect.library:
        return e.caller(f"approximate_{name}")
    if name in _FLOAT_HELPERS:
        return e.caller(_FLOAT_HELPERS[name])
    if f"own_{name}" in e.dialect.library:
        return e.caller(f"own_{name}")
    if name in _FLOAT_FUNCTIONS:
        return lambda *operands: f"{_FLOAT_FUNCTIONS[name]}({', '.join(operands)})"
    return "-{}".format if name == "neg" else f"{{}} {OPERATORS[name]} {{}}".format


def _wrapping(op: Op, dtype: DType) -> Expression:
    """Signed overflow is undefined in C++, so what might overflow is done unsigned."""
    plain = dtype.kind == "uint" or integers.fits(integers.unwrapped(op.name, op.operands), dtype)
    operand = "{}" if plain else f"({_unsigned(dtype)}){{}}"
    text = f"-{operand}" if op.name == "neg" else f"{operand} {OPERATORS[op.name]} {operand}"
    return (text if plain else f"({ctype(dtype)})({text})").format


def _division(e: Emitter, op: Op, dtype: DType) -> Expression:
    a, b = map(integers.facts, op.operands)
    quotient = op.name == "floordiv"
    if b.low == b.high > 0 and b.low & (b.low - 1) == 0:
        return lambda x, y: f"{x} >> {b.low.bit_length() - 1}" if quotient else f"{x} & {b.low - 1}"
    if a.low < 0 or b.low < 0:
        return e.caller("floor_divide" if quotient else "floor_modulo")
    narrowest = "u32" if max(a.high, b.high) < 1 << 32 else "u64"
    operand = "{}" if narrowest == ctype(dtype) else f"({narrowest}){{}}"
    if b.low > 0:
        return f"{operand} {'/' if quotient else '%'} {operand}".format
    return e.caller("divide_or_zero" if quotient else "modulo_or_zero")(operand, operand).format


def _shift(op: Op, dtype: DType) -> Expression:
    known = integers.facts(op.operands[1])
    count = "{}" if known.low >= 0 and known.high < dtype.bits else f"({{}} & {dtype.bits - 1})"
    if op.name == "shr":
        return f"{{}} >> {count}".format
    return (
        f"{{}} << {count}" if dtype.kind == "uint" else f"({ctype(dtype)})(({_unsigned(dtype)}){{}} << {count})"
    ).format


def _fits_a_word(x: Value) -> bool:
    return integers.facts(x).high < 1 << 32


def _integer_expression(e: Emitter, op: Op, dtype: DType) -> Expression:
    match op.name:
        case "mul" if "wide_product" in e.dialect.library and dtype is uint64 and all(map(_fits_a_word, op.operands)):
            return e.caller("wide_product")("(u32){}", "(u32){}").format
        case "add" | "sub" | "mul" | "neg":
            return _wrapping(op, dtype)
        case "floordiv" | "mod":
            return _division(e, op, dtype)
        case "shl" | "shr":
            return _shift(op, dtype)
        case "minimum" | "maximum":
            return e.caller("least" if op.name == "minimum" else "greatest")
        case "abs":
            return str if dtype.kind == "uint" else e.caller("magnitude")
        case "not":
            return ("!{}" if dtype is bool_ else "~{}").format
        case "mul_high":
            if dtype.bits != 32:
                raise e.error(f"mul_high needs uint32 operands, got {dtype}")
            return "(u32)((u64){} * {} >> 32)".format
    return f"{{}} {OPERATORS[op.name]} {{}}".format


def _counted(x: Value) -> Value | None:
    """The tile of conditions that is converted to make x."""
    source = x.op.operands[0] if x.op is not None and x.op.name == "cast" else None
    return source if source is not None and source.dtype is bool_ and source.shape else None


def _elementwise(e: Emitter, op: Op) -> Terms:
    dtype, result = op.operands[0].dtype, op.result
    if op.name == "add" and dtype is int32 and "count_if" in e.dialect.library and (flag := _counted(op.operands[1])):
        terms = (spread(e, x, result.type.count) for x in (op.operands[0], flag))
        return e.define(result.name, ctype(dtype), e.caller("count_if"), *terms)
    expression = _float_expression(e, op) if dtype.is_float else _integer_expression(e, op, dtype)
    return e.define(
        result.name, ctype(result.dtype), expression, *(spread(e, x, result.type.count) for x in op.operands)
    )


def _outer_add(e: Emitter, op: Op) -> Terms:
    a, b, acc = (e[value] for value in op.operands)
    dtype = op.result.dtype
    if dtype.is_narrow or dtype is bool_:
        raise e.error(f"outer_add needs numbers of 32 or 64 bits, got {dtype}")
    wide = _unsigned(dtype)
    text = "fmaf({}, {}, {})" if dtype is float32 else f"({ctype(dtype)})(({wide}){{}} * ({wide}){{}} + ({wide}){{}})"
    return e.define(op.result.name, ctype(dtype), text.format, [x for x in a for _ in b], list(b) * len(a), acc)


_NAMES = (*OPERATORS, *_FLOAT_HELPERS, *_FLOAT_FUNCTIONS, "neg", "not", "floordiv", "mod", "shl", "shr", "mul_high")
HANDLERS: dict[str, Handler] = {**dict.fromkeys(_NAMES, _elementwise), "outer_add": _outer_add}
