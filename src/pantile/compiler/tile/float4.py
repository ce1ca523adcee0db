"""Widens FP4 straight from the bytes that hold its pairs, without first giving each element a byte.

Two multiplications put a pair's signs and magnitudes where a bfloat16 has its sign and the ends of its exponent and
fraction. That is each number over 2^126, subnormals included. A pair then takes five instructions.
"""

from __future__ import annotations

from pantile.ir.core import Op, Type, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.dtypes import bfloat16, float4_e2m1fn, float32, uint8, uint32
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter

_MAGNITUDES = (1 << 6 | 1 << 18, 0x01C001C0)  # a factor that shifts a byte to both halves of a word, and a mask
_SIGNS = (1 << 12 | 1 << 24, 0x80008000)
_UNPACKING = ("bitcast", "reinterpret", "cast", "and", "or", "cast")  # as the language does it, from the result back


def widen_float4(program: Program, _: object = None) -> bool:
    def inputs(op: Op) -> list[int]:
        widens = op.name in ("dot", "batched_dot") or (op.name == "cast" and op.result.dtype.is_float)
        return [at for at, x in enumerate(op.operands) if x.dtype is float4_e2m1fn] if widens else []

    if not any(map(inputs, program.body.walk())):
        return False
    b = Rewriter(program)
    for op in b.before_each(program.body, ["cast", "dot", "batched_dot"]):
        if inputs(op):
            count = 1 if op.name == "cast" else 2
            op.operands[:count] = [_widened(b, x) for x in op.operands[:count]]
    remove_dead(program.body)
    return True


def _widened(b: Rewriter, x: Value) -> Value:
    """x in bfloat16."""
    op, type_ = x.op, Type(bfloat16, x.type.axes)
    if op is not None and op.name in ("transpose", "broadcast", "reshape") and _is_unpacked(x):
        return b.value(op.name, [_widened(b, op.operands[0])], type_, **op.attrs)
    if (pairs := _pairs(x)) is None:
        return b.cast(x, bfloat16)
    words = b.cast(pairs, uint32)
    parts = [b.apply("and", b.apply("mul", words, factor), mask) for factor, mask in (_MAGNITUDES, _SIGNS)]
    small = b.value("reinterpret", [b.apply("or", *parts)], type_)
    return b.cast(b.apply("mul", b.cast(small, float32), 2.0**126), bfloat16)


def _is_unpacked(x: Value) -> bool:
    while x.op is not None and x.op.name in ("transpose", "broadcast", "reshape"):
        x = x.op.operands[0]
    return _pairs(x) is not None


def _pairs(x: Value) -> Value | None:
    """The bytes that a tile of FP4 was unpacked from. A kernel cannot make such a tile by an equal-width bitcast."""
    if x.dtype is not float4_e2m1fn:
        return None
    for name in _UNPACKING:
        if x.op is None or x.op.name != name:
            return None
        x = x.op.operands[0]
    return x if x.dtype is uint8 else None
