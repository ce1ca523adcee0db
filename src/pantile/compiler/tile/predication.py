"""Lets a thread skip a large elementwise op whose other operand is, for that thread, the op's neutral element.

That is `x * where(c, y, 1.0)`, `x / where(c, y, 1.0)` or `x - where(c, y, 0.0)`, where a thread has much of x and
little of c. The result has the same bits, which a skipped addition of 0.0 to -0.0 would not have.
"""

from __future__ import annotations

import math

from pantile.compiler.analysis.views import rematerialisable
from pantile.compiler.options import Options
from pantile.ir.core import Op, Value
from pantile.ir.program import Program

_NEUTRAL = {"mul": (1.0, 128), "div": (1.0, 32), "sub": (0.0, 32)}  # and the elements from which a branch pays
_FEW = 4  # conditions in a thread


def predicate_neutral_operands(program: Program, options: Options) -> bool:
    found = {op: condition for op in program.body.walk() if (condition := _condition(op))}
    free = rematerialisable(program) if found else set()
    for op, condition in found.items():
        if op.result not in free:
            op.name, op.operands, op.attrs = "predicated", [*op.operands, condition], {"kind": op.name}
    return bool(found)


def _condition(op: Op) -> Value | None:
    choice = op.operands[1].op if op.name in _NEUTRAL else None
    if choice is None or choice.name != "where" or not choice.result.dtype.is_float:
        return None
    (neutral, least), (condition, _, otherwise), layout = _NEUTRAL[op.name], choice.operands, op.result.type.layout
    is_neutral = otherwise.constant == neutral and math.copysign(1, otherwise.constant) > 0
    few = bool(condition.shape) and layout.collapse(choice.result.shape).count <= _FEW
    whole = op.operands[0].shape == op.result.shape
    return condition if is_neutral and few and whole and layout.count >= least else None
