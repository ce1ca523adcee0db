"""What the indices of a loop's steps are known to do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pantile.ir import integers
from pantile.ir.core import Op, Value
from pantile.ir.dead_code import lasts
from pantile.ir.rewrite import blocks


def are_disjoint(loop: Op, accesses: Sequence[Op]) -> bool:
    """Whether along some dimension each step has a range of its own, which all these accesses keep to."""
    slopes = _slopes(loop)

    def ranges(op: Op) -> set[tuple[int, Value, int]]:
        index, found = op.attrs["index"], set()
        shape = (op.results[0] if op.results else op.operands[len(index)]).shape
        for position, (entry, start) in enumerate(zip(index, op.operands)):
            length = (shape[entry.axis] - 1) * entry.step + 1 if entry.kind == "span" else 1
            if entry.kind != "gather" and abs(slopes.get(start) or 0) >= length:
                found.add((position, start, entry.step))
        return found

    return bool(set.intersection(*map(ranges, accesses)))


def _slopes(loop: Op) -> Mapping[Value, int | None]:
    """How much each value of a loop grows in a step, or None if that is not a constant. It lacks those from outside."""
    (body,) = loop.blocks
    slopes: dict[Value, int | None] = dict.fromkeys(x for block in blocks(body) for x in block.params)
    slopes[body.params[0]] = 1
    for op in body.walk():
        own = [slopes.get(x, 0) for x in op.operands]
        known = [slope for slope in own if slope is not None]
        slope = None
        if len(known) == len(own) and not op.blocks and not lasts(op.name):
            slope = _slope(op, known) if any(known) else 0
        slopes.update(dict.fromkeys(op.results, slope))
    return slopes


def _slope(op: Op, slopes: Sequence[int]) -> int | None:
    if len(op.results) != 1 or op.result.shape or not op.result.dtype.is_integer or op.result.dtype.is_narrow:
        return None
    left, right = op.operands[0].constant, op.operands[-1].constant
    match op.name:
        case "cast":
            return slopes[0]
        case "add":
            return slopes[0] + slopes[1]
        case "sub":
            return slopes[0] - slopes[1]
        case "mul" if left or right:
            return int(slopes[0] * right if right else slopes[1] * left)
        case "floordiv" if right and slopes[0] % right == 0:
            return int(slopes[0] // right)
    return None


def _operands(value: Value, name: str) -> list[Value]:
    return value.op.operands if value.op is not None and value.op.name == name else []


def _less_one(value: Value) -> Value | None:
    """What a value is one less than."""
    for name, number in (("add", -1), ("sub", 1)):
        if (operands := _operands(value, name)) and operands[1].constant == number:
            return operands[0]
    return None


def is_positive(loop: Op, extent: Value) -> bool:
    """Whether an extent is at least 1 in every step, as that of the step's own tile is."""
    if integers.facts(extent).low > 0:
        return True
    for name, join in (("minimum", all), ("maximum", any), ("cast", all)):
        if operands := _operands(extent, name):
            return join(is_positive(loop, x) for x in operands)
    # `length - number * size`, where the loop has `cdiv(length, size)` steps and takes them in either order.
    count, index = loop.operands[0], loop.blocks[0].params[0]
    match _operands(extent, "sub"), _operands(count, "floordiv"):
        case [length, offset], [rounded, size] if size.constant:
            number, factor = _operands(offset, "mul") or (offset, None)
            last, back = _operands(number, "sub") or (number, None)
            total, extra = _operands(rounded, "add") or (rounded, None)
            is_step = number is index or (back is index and _less_one(last) is count)
            is_count = total is length and extra is not None and extra.constant == size.constant - 1
            return is_step and is_count and factor is not None and factor.constant == size.constant
    return False


def last_along(loop: Op, condition: Value) -> int | None:
    """The axis along which a condition holds at the last live position alone, as in `x[-1]`, if there always is one."""
    positions, place = _operands(condition, "eq") or (condition, condition)
    (iota,) = _operands(positions, "reshape") or (positions,)
    if iota.op is None or iota.op.name != "iota" or (extent := iota.type.axes[0].extent) is None:
        return None
    is_last = _less_one(place) is extent and is_positive(loop, extent) and iota.shape[0] > 1
    return positions.shape.index(iota.shape[0]) if is_last and iota.shape[0] in positions.shape else None
