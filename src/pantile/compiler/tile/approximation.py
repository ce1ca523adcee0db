"""Marks the functions and divisions that may take fewer instructions, since what the kernel writes could not tell.

Nothing is marked that reaches a comparison. Otherwise:

| Op | Is `approximate` if |
|---|---|
| `exp` | It is a softmax's, of a difference from a reduction, or it is only written in 16 bits |
| `log`, `log2`, `tanh`, `erf` | It is only written in 16 bits. Not `log(1 + x)`, nor a logarithm that meets a pole |
| `sqrt`, `div` | It comes from an inexact function or only goes to one, and is by a row or only written in 16 bits |
"""

from __future__ import annotations

from pantile.compiler.analysis.precision import Precision
from pantile.compiler.analysis.softmax import exponential, made_by
from pantile.compiler.options import Options
from pantile.ir.core import Op
from pantile.ir.program import Program

_NAMES = ("exp", "log", "log2", "tanh", "erf", "sqrt", "div")
_MANY = 4  # elements in a thread


def approximate_functions(program: Program, options: Options) -> bool:
    candidates = [op for op in program.body.walk() if op.name in _NAMES]
    if not candidates:
        return False
    precision, changed = Precision(program), False
    for op in (op for op in candidates if op.name == "exp"):
        if (found := exponential(op.result)) and found.row in precision.from_reductions:
            if product := made_by(found.x, "mul"):  # which another loop may have rounded, to take its max
                product.attrs["rounded"] = changed = True
            if op.result not in precision.compared:
                op.attrs["approximate"], op.attrs["flush"], changed = True, op.result not in precision.near_poles, True
    large = [op for op in candidates if op.result.type.count >= _MANY * options.threads]
    refused = {op for op in large if not _may_approximate(op, precision)}
    # A quotient that is made twice, as by two loops, must have the same bits both times.
    divisors = {op.operands[1] for op in refused if op.name == "div"}
    for op in large:
        if op not in refused and not (op.name == "div" and op.operands[1] in divisors):
            op.attrs["approximate"] = changed = True
    return changed


def _may_approximate(op: Op, precision: Precision) -> bool:
    is_coarse = op.result not in precision.fine
    if op.name in ("div", "sqrt"):
        by_row = op.name == "div" and op.operands[1].type.count < op.result.type.count
        follows = not precision.inexact.isdisjoint(op.operands) and (by_row or is_coarse)
        return (follows or (is_coarse and op.result not in precision.exposed)) and op.result not in precision.near_steps
    if op.name in ("log", "log2"):
        shifted = made_by(op.operands[0], "add", "sub")
        if op.result in precision.near_poles or (shifted and any(not x.shape for x in shifted.operands)):
            return False
    return is_coarse and op.result not in precision.compared
