"""How many steps a loop takes in a call, from the range of its count."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from pantile.ir import integers
from pantile.ir.core import Op, Value
from pantile.ir.program import Program

_UNKNOWN = 8  # steps of a loop that nothing bounds
_UNBOUNDED = 1 << 24

Range = tuple[int, int]


class Trips(NamedTuple):
    """The steps of one loop, in the probe's tiles.

    Attributes:
        mean: Over the programs.
        slope: The grid axis along which they rise or fall, as under a causal mask.
        uneven: Whether they depend on data, or are unbounded.
    """

    mean: float
    slope: int | None
    uneven: bool


def trips(loop: Op, axes: frozenset[int], ends: int, program: Program, sizes: Mapping[str, int]) -> Trips:
    """`axes` are those of the grid that the count depends on, and `ends` the number of loads that it does."""
    if loop.name != "for":
        return Trips(_UNKNOWN, None, True)
    counts = [max(axis.count(sizes), 1) for axis in program.grid]
    middle = [count // 2 for count in counts]

    def steps(position: list[int]) -> Range:
        return _Ranges(program, sizes, position).of(loop.operands[0])

    low, high = steps(middle)
    if high > _UNBOUNDED and high > max(sizes.values(), default=0):
        return Trips(max(low, _UNKNOWN), None, low < high)
    if low < high:  # with both ends read from a table, the programs share the dimension
        groups = max((counts[axis] for axis in axes), default=1) if ends > 1 else 1
        return Trips(max(high / groups, 1), None, True)
    for axis in axes:
        first, last = (steps([*middle[:axis], end, *middle[axis + 1 :]])[1] for end in (0, counts[axis] - 1))
        if min(first, last) < 0.8 * high < high < max(first, last):
            return Trips((first + 2 * high + last) / 4, axis, False)
    return Trips(max(high, 0), None, False)


class _Ranges:
    """Interval arithmetic on a program's scalars, for one program of the grid."""

    def __init__(self, program: Program, sizes: Mapping[str, int], position: list[int]) -> None:
        self._program, self._sizes, self._position = program, sizes, position
        self._known: dict[Value, Range] = {}

    def of(self, value: Value) -> Range:
        if value not in self._known:
            facts = integers.facts(value)
            low, high = (self._derive(value.op) if value.op else self._index(value)) or (facts.low, facts.high)
            self._known[value] = max(low, min(facts.low, high)), min(high, max(facts.high, low))
        return self._known[value]

    def _index(self, value: Value) -> Range | None:
        """An outer loop is taken at its middle step."""
        for op in self._program.body.walk():
            if op.name == "for" and op.blocks[0].params[0] is value:
                low, high = self.of(op.operands[0])
                return low // 2, high // 2
        return None

    def _derive(self, op: Op) -> Range | None:
        match op.name:
            case "constant":
                return int(op.attrs["value"]), int(op.attrs["value"])
            case "size":
                return self._sizes[op.attrs["dim"]], self._sizes[op.attrs["dim"]]
            case "program_index":
                return self._position[op.attrs["axis"]], self._position[op.attrs["axis"]]
            case "cast" if op.operands[0].dtype.is_integer:
                return self.of(op.operands[0])
            case "where":
                return self._choice(*op.operands)
            case "add" | "sub" | "mul" | "floordiv" | "shr" | "minimum" | "maximum":
                left, right = map(self.of, op.operands)
                if op.name in ("floordiv", "shr") and not 0 < right[0] == right[1]:
                    return None
                corners = [_ARITHMETIC[op.name](a, b) for a in left for b in right]
                return min(corners), max(corners)
        return None

    def _choice(self, condition: Value, first: Value, second: Value) -> Range:
        test, (a, b) = condition.op, map(self.of, (first, second))
        if test and test.name in _TESTS and test.operands[0].dtype.is_integer:
            left, right = map(self.of, test.operands)
            if len(outcomes := {_TESTS[test.name](x, y) for x in left for y in right}) == 1:
                return a if outcomes.pop() else b
        return min(a[0], b[0]), max(a[1], b[1])


_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": int.__add__,
    "sub": int.__sub__,
    "mul": int.__mul__,
    "floordiv": int.__floordiv__,
    "shr": lambda a, b: a >> min(b, 64),
    "minimum": min,
    "maximum": max,
}
_TESTS = {"lt": int.__lt__, "le": int.__le__, "gt": int.__gt__, "ge": int.__ge__}
