"""Marks the functions and divisions that may take fewer instructions, since what the kernel writes could not tell.

| Op | Is `approximate` if |
|---|---|
| `exp` | It is a softmax's, of a difference from a reduction, or it is only written in 16 bits |
| `log`, `log2`, `tanh` | It is only written in 16 bits. Not `log(1 + x)`, nor a logarithm that meets a pole |
| `sqrt`, `div` | An operand's last bits are uncertain already, and nothing compares the result |
"""

from __future__ import annotations

from pantile.compiler.analysis.precision import Precision
from pantile.compiler.analysis.softmax import exponential, made_by
from pantile.compiler.options import Options
from pantile.ir.core import Op
from pantile.ir.program import Program

_NAMES = ("exp", "log", "log2", "tanh", "sqrt", "div")
_MANY = 4  # elements in a thread


def approximate_functions(program: Program, options: Options) -> bool:
    candidates = [op for op in program.body.walk() if op.name in _NAMES]
    if not candidates:
        return False
    precision = Precision(program)
    chosen = [op for op in candidates if _may_approximate(op, precision, options)]
    for op in chosen:
        op.attrs["approximate"] = True
        if op.name == "exp":
            op.attrs["flush"] = _is_weight(op, precision) and op.result not in precision.near_poles
    return bool(chosen)


def _is_weight(op: Op, precision: Precision) -> bool:
    found = exponential(op.result)
    return found is not None and found.row in precision.from_reductions


def _may_approximate(op: Op, precision: Precision, options: Options) -> bool:
    if op.name == "exp" and _is_weight(op, precision) and op.result not in precision.near_poles:
        return True
    if op.result.type.count < _MANY * options.threads:
        return False
    if op.name in ("div", "sqrt"):
        if precision.inexact.isdisjoint(op.operands) or op.result in precision.near_steps:
            return False
        by_row = op.name == "div" and op.operands[1].type.count < op.result.type.count
        return by_row or op.result not in precision.fine
    if op.name in ("log", "log2"):
        shifted = made_by(op.operands[0], "add", "sub")
        if op.result in precision.near_poles or (shifted and any(not x.shape for x in shifted.operands)):
            return False
    return op.result not in precision.fine
