"""Which values of a program are computed from which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from pantile.ir.core import Block, Op, Value

T = TypeVar("T")


def closure(roots: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """The roots, and all that can be reached from them."""
    found, pending = set(), list(roots)
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += neighbours(item)
    return found


def controls(*ops: Op) -> list[Value]:
    """What decides whether, and how often, the blocks of these loops and branches run."""
    return [value for op in ops for value in (*op.operands[:1], *op.blocks[0].yields[: op.name == "while"])]


def extents(value: Value) -> list[Value]:
    return [axis.extent for axis in value.type.axes if axis.extent is not None]


def carried(op: Op) -> list[list[Value]]:
    """For each result of a control-flow op, the values that share its place: the result, then parameter and feeds."""
    if op.name not in ("for", "while"):
        return [list(group) for group in zip(op.results, *(block.yields for block in op.blocks), strict=True)]
    (body,) = op.blocks
    params, yields = (body.params[1:], body.yields) if op.name == "for" else (body.params, body.yields[1:])
    return [list(group) for group in zip(op.results, params, op.operands[1:], yields, strict=True)]


def passed_on(ops: Iterable[Op]) -> defaultdict[Value, list[Value]]:
    """For each value that these loops and branches are fed, the results and parameters that it becomes."""
    found: defaultdict[Value, list[Value]] = defaultdict(list)
    for op in (op for op in ops if op.blocks):
        made = 1 if op.name == "if" else 2
        for place in carried(op):
            for feed in place[made:]:
                found[feed] += place[:made]
    return found


class Flow:
    """A value is made from its op's operands and its own extents. A carried one is made from its feeds and controls."""

    def __init__(self, body: Block) -> None:
        self.sources: dict[Value, list[Value]] = defaultdict(list)
        self._users: dict[Value, list[Value]] = defaultdict(list)
        for op in body.walk():
            for value in (*op.results, *(param for block in op.blocks for param in block.params)):
                self.sources[value] += controls(op) if op.blocks else [*op.operands, *extents(value)]
            for result, *rest in carried(op) if op.blocks else ():
                self.sources[result] += rest
                self.sources[rest[0]] += [] if op.name == "if" else rest[1:]
        for value, sources in self.sources.items():
            for source in sources:
                self._users[source].append(value)

    def before(self, values: Iterable[Value]) -> set[Value]:
        """These values, and all that they are computed from."""
        return closure(values, self.sources.__getitem__)

    def after(self, ops: Iterable[Op]) -> set[Value]:
        """The results of these ops, and all that is computed from them."""
        return closure((result for op in ops for result in op.results), self._users.__getitem__)
