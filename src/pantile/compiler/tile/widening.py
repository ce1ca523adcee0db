"""Widens the 8-bit float operands of each `dot` for which the target has no instruction.

Every 8-bit float is a normal bfloat16, so the result is the same, even on chips that flush subnormal operands. An
operand is widened where it is defined, so one that a loop does not change is widened once.
"""

from __future__ import annotations

from pantile.compiler.options import Options
from pantile.ir.core import Op, Type, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.dtypes import bfloat16
from pantile.ir.ops.tile import DOTS
from pantile.ir.program import Program
from pantile.ir.rewrite import insert_at_definitions
from pantile.targets import Target


def _is_needed(dot: Op, target: Target) -> bool:
    a, b = dot.operands[:2]
    if not (a.dtype.is_float and a.dtype.bytes == 1):
        return False
    return not any(each.dtypes == (a.dtype, b.dtype) and a.shape[-1] % each.shape[2] == 0 for each in target.mma)


def widen_operands(program: Program, options: Options) -> bool:
    made: dict[Value, Op] = {}

    def widened(x: Value, dot: Op) -> Value:
        if x not in made:
            if x.op is not None and x.op.name == "transpose":  # which costs nothing as a dot's operand
                op = Op("transpose", [widened(x.op.operands[0], dot)], dict(x.op.attrs), location=x.op.location)
            else:
                op = Op("cast", [x], {}, location=dot.location)
            op.results = [Value(Type(bfloat16, x.type.axes), op, name=x.name)]
            made[x] = op
        return made[x].result

    for op in program.body.walk():
        if op.name in DOTS and _is_needed(op, options.target):
            op.operands[:2] = [widened(x, op) for x in op.operands[:2]]
    if made:
        insert_at_definitions(program.body, {x: [op] for x, op in made.items()})
        remove_dead(program.body)
    return bool(made)
