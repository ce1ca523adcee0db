"""Does arithmetic on 16-bit floats two at a time, where that gives the same bits.

The language widens such operands to float32. A sum, difference or product of two that is rounded straight back equals
the one rounded directly, because float32 has more than twice their digits. So does a sum in which one is first
multiplied by a power of two. Each then takes half an instruction.
"""

from __future__ import annotations

import math

import numpy as np

from pantile.ir.core import Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.dtypes import DType, convert, float32
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, users


def apply(program: Program) -> None:
    """The program is lowered."""
    used, around, b = users(program.body), dict(program.body.nested()), Rewriter(program)
    alone = {op for op in around if len(op.results) == 1 and len(used[op.result]) == 1}
    alone = {op for op in alone if isinstance(user := used[op.result][0], Op) and around[user] == around[op]}
    for op in b.before_each(program.body, ["cast"]):
        kind, operands = _match(op, alone)
        if operands and all(_is_exact(x, op.result.dtype) for x in operands):
            op.operands = [_narrowed(b, x, op.result.dtype) for x in operands]
            op.name, op.attrs = "paired", {"kind": kind}
    remove_dead(program.body)


def _match(op: Op, alone: set[Op]) -> tuple[str, list[Value]]:
    """The arithmetic that a cast rounds to 16 bits, and its operands. `alone` are the ops with one use, nearby."""
    if not (op.result.dtype.is_float and op.result.dtype.bytes == 2 and op.result.type.count > 1):
        return "", []
    wide = op.operands[0].op
    if wide is None or wide not in alone or wide.name not in ("add", "sub", "mul") or wide.result.dtype is not float32:
        return "", []
    first = wide.operands[0].op
    if wide.name == "add" and first is not None and first in alone and first.name == "mul":
        factors = first.operands[1].constant
        if factors is not None and all(abs(math.frexp(each)[0]) == 0.5 for each in np.ravel(factors)):
            return "fma", [*first.operands, wide.operands[1]]
    return wide.name, wide.operands


def _is_exact(x: Value, dtype: DType) -> bool:
    """Whether every element is known to be a value of `dtype`."""
    if x.constant is not None:
        return np.array_equal(convert(np.array(x.constant), dtype).astype(np.float64), x.constant)
    if x.op is not None and x.op.name == "take":
        return all(_is_exact(each, dtype) for each in x.op.operands)
    return x.op is not None and x.op.name == "cast" and x.op.operands[0].dtype is dtype


def _narrowed(b: Rewriter, x: Value, dtype: DType) -> Value:
    assert x.op is not None
    if x.op.name == "take":
        return b.take([_narrowed(b, each, dtype) for each in x.op.operands], x.op.attrs["indices"])
    return x.op.operands[0] if x.op.name == "cast" else b.constant(x.constant, dtype)
