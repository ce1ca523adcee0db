"""Which values a gradient passes through, and which of a loop's carried values are plain sums."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from pantile.ir.core import Block, Op, Value
from pantile.ir.errors import CompileError
from pantile.ir.flow import carried, closure, extents
from pantile.ir.rewrite import blocks
from pantile.language.derivatives import FLAT, reads_of

THROUGH = "through"
"""`through(x, *others)` is x, and hands its gradient to each of the others. No finished program has one.

`through(x, x, slope, rounded=dtype)` first moves the gradient so that its product with the slope is of that dtype.
"""

DOTS = ("dot", "batched_dot")
WRITES = ("store", "atomic")


class NotDerivable(CompileError):
    """A gradient reaches something that has no rule. The message says what, and the caller adds the way out."""


def written(op: Op) -> Value:
    """The tile that a store or an atomic writes."""
    return op.operands[len(op.attrs["index"])]


def defined_in(block: Block) -> set[Value]:
    """The values that a block makes, at any depth."""
    return {value for each in blocks(block) for value in (*each.params, *(x for op in each.ops for x in op.results))}


def needs(op: Op) -> list[Value]:
    """The values from outside that an op uses, with the extents of its tiles."""
    if not op.blocks:
        return [*op.operands, *(extent for value in op.results for extent in extents(value))]
    made = defined_in(Block(ops=[op]))
    return [*reads_of(op), *(extent for value in made for extent in extents(value) if extent not in made)]


def _receivers(op: Op, result: Value) -> Sequence[Value]:
    """The operands that a result's gradient goes to. A float's bits are followed, so that using them is refused."""
    if op.name == THROUGH:
        return op.operands[1:]
    if op.name in ("load", "atomic", *FLAT) or result.dtype.kind == "bool":
        return ()
    if op.name in ("bitcast", "reinterpret"):
        return op.operands
    operands = op.operands[:1] if op.name == "asm" else op.operands
    return [x for x in operands if x.dtype.is_float == result.dtype.is_float and x.dtype.kind != "bool"]


class Paths:
    """The ways that gradients can take through some ops."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._receivers: dict[Value, list[Value]] = defaultdict(list)
        self._givers: dict[Value, list[Value]] = defaultdict(list)
        for op in Block(ops=list(ops)).walk():
            for result in () if op.blocks else op.results:
                self._receivers[result] += _receivers(op, result)
            for result, *rest in carried(op) if op.blocks else ():
                self._receivers[result] += rest
                self._receivers[rest[0]] += [] if op.name == "if" else rest[1:]
        for giver, receivers in self._receivers.items():
            for receiver in receivers:
                self._givers[receiver].append(giver)

    def receivers(self, value: Value) -> Sequence[Value]:
        """The values that its gradient goes to next."""
        return self._receivers[value]

    def varying(self, sources: Iterable[Value]) -> set[Value]:
        """The sources, and the values that change with them."""
        return closure(sources, self._givers.__getitem__)

    def reached(self, results: Iterable[Value]) -> set[Value]:
        """The values that the gradients of these arrive at."""
        return closure(results, self.receivers)

    def active(self, sources: Iterable[Value], results: Iterable[Value]) -> set[Value]:
        return self.varying(sources) & self.reached(results)


class RunningSum:
    """Follows one carried value of a loop through a step, to see whether the step only adds to it.

    Attributes:
        values: Those that are the carried value plus something that does not change with it.
        terms: The values that are added, and the dots that add their products.
        is_read: Whether the step also looks at it, as by a comparison.
        fault: The first op that does anything else with it, or None for a sum.
    """

    def __init__(self, loop: Op, position: int, active: Container[Value]) -> None:
        (body,), places = loop.blocks, carried(loop)
        self._active = active
        self.values = {places[position][1]}
        self.terms: list[Value] = []
        self.is_read = False
        self.fault = self._follow(body)
        if self.fault is None and [i for i, place in enumerate(places) if place[-1] in self.values] != [position]:
            self.fault = places[position][-1].op or loop

    def _follow(self, block: Block) -> Op | None:
        for op in block.ops:
            if self.values.isdisjoint(reads_of(op)):
                continue
            if op.blocks:
                if fault := self._nested(op):
                    return fault
            elif self._adds(op):
                self.values.add(op.result)
            elif op.name in WRITES or any(result in self._active for result in op.results):
                return op
            else:
                self.is_read = True
        return None

    def _adds(self, op: Op) -> bool:
        places = [i for i, operand in enumerate(op.operands) if operand in self.values]
        if len(op.results) != 1 or op.result.shape != op.operands[places[0]].shape:
            return False
        if (op.name, places) in (("add", [0]), ("add", [1]), ("sub", [0])):
            self.terms.append(op.operands[1 - places[0]])
            return True
        if op.name in DOTS and places == [2]:
            self.terms.append(op.result)
            return True
        if op.name in ("cast", "broadcast"):
            return op.result.dtype.is_float
        return (op.name, places) in (("pad", [0, 1]), ("where", [1, 2]))

    def _nested(self, op: Op) -> Op | None:
        places = carried(op)
        if op.name != "if":
            self.values.update(param for _, param, initial, _ in places if initial in self.values)
        if fault := next(filter(None, map(self._follow, op.blocks)), None):
            return fault
        for result, *feeds in places:
            inside = [feed in self.values for feed in feeds]
            if all(inside):
                self.values.add(result)
            elif any(inside):
                return feeds[-1].op or op
        return None


def require_sums(loop: Op, active: Container[Value]) -> None:
    """Raises unless every carried value that a gradient passes through is a sum."""
    for position, (result, param, *_) in enumerate(carried(loop)):
        if (result in active or param in active) and (fault := RunningSum(loop, position, active).fault):
            raise NotDerivable(
                f"a gradient can be followed through a run-time loop only if that accumulates, "
                f"and this does more with {param.name or 'a carried value'} than add to it",
                fault.location or loop.location,
            )
