"""The parts that a softmax is made of: a row max, and the exponential of a difference from it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pantile.ir.core import Op, Value

LOG2_E = 1 / math.log(2)


def made_by(value: Value, *names: str) -> Op | None:
    return value.op if value.op is not None and value.op.name in names else None


def number(value: Value) -> float | None:
    """What every element is, if that is a constant."""
    while op := made_by(value, "broadcast", "reshape"):
        value = op.operands[0]
    constant: float | None = value.constant
    return constant


def keeps_order(op: Op) -> bool:
    """Whether an op is a reshape that only adds or drops axes of one element."""
    if op.name != "reshape":
        return False
    before, after = ([size for size in x.shape if size > 1] for x in (op.operands[0], op.result))
    return before == after


def without_unit_axes(value: Value) -> Value:
    """The value that this one is made from by adding or dropping axes of one element."""
    while value.op is not None and keeps_order(value.op):
        value = value.op.operands[0]
    return value


def guarded(value: Value) -> Value | None:
    """The x in `where(x == -inf, a finite number, x)`, however the test is written."""
    choice = made_by(value, "where")
    test = choice and made_by(choice.operands[0], "eq", "ne", "gt")
    if not choice or not test or number(test.operands[1]) != -math.inf:
        return None
    other, x = choice.operands[1:] if test.name == "eq" else choice.operands[:0:-1]
    stand_in = number(other)
    return x if x is test.operands[0] and stand_in is not None and math.isfinite(stand_in) else None


def is_row_max(row: Value, x: Value, axis: int) -> bool:
    """Whether `row`, which broadcasts along `axis` of x, is at least the greatest of x there, or NaN."""

    def bounds(value: Value) -> bool:
        value = without_unit_axes(value)
        if op := made_by(value, "maximum"):
            return any(bounds(each) for each in op.operands if each.shape == value.shape)
        if op := made_by(value, "reduce"):
            return op.operands[0] is x and op.attrs == {"kind": "maximum", "axis": axis}
        return False

    fits = row.shape == (*x.shape[:axis], 1, *x.shape[axis + 1 :]) or x.type.count == x.shape[axis] > row.type.count
    return fits and bounds(guarded(without_unit_axes(row)) or row)


@dataclass(frozen=True)
class Exponential:
    """`exp2((x - row) * factor)`, with a positive factor. `ops` compute it, from the subtraction on."""

    x: Value
    row: Value
    factor: float
    ops: tuple[Op, ...]


def exponential(value: Value) -> Exponential | None:
    """The value as `exp` or `exp2` of a difference, which may be multiplied by a positive constant."""
    if not (power := made_by(value, "exp", "exp2")):
        return None
    ops, factor, (argument,) = [power], LOG2_E if power.name == "exp" else 1.0, power.operands
    if product := made_by(argument, "mul"):
        scale, argument = sorted(product.operands, key=lambda x: x.constant is None)
        if scale.constant is None or not 2.0**-20 < scale.constant < 2.0**20:
            return None
        ops, factor = [product, power], factor * scale.constant
    if not (difference := made_by(argument, "sub")):
        return None
    return Exponential(difference.operands[0], difference.operands[1], factor, (difference, *ops))
