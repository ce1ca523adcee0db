"""Finds the loops and branches that run twice on the same values. Made once, their gradients' terms meet first."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from pantile.ir.core import Block, Op, Type, Value
from pantile.language.autodiff.activity import WRITES


class Repeats:
    """Numbers a program's values, equal ones alike. Nothing that it loads may be written."""

    def __init__(self) -> None:
        self._numbers: dict[Value, int] = {}
        self._known: dict[Hashable, int] = {}

    def find(self, body: Block) -> dict[Value, Value]:
        """For each floating result of an outermost loop or branch that repeats another, the first one's."""
        self._block(body, 0)
        firsts: dict[int, Value] = {}
        results = (x for op in body.ops if op.blocks for x in op.results if x.dtype.is_float)
        return {x: first for x in results if (first := firsts.setdefault(self._numbers[x], x)) is not x}

    def _assign(self, values: Iterable[Value], key: Hashable) -> None:
        for place, value in enumerate(values):
            self._numbers[value] = self._known.setdefault((key, place, self._type(value.type)), len(self._known))

    def _type(self, type_: Type) -> Hashable:
        return type_.dtype, *((x.size, x.extent and self._numbers[x.extent]) for x in type_.axes)

    def _block(self, block: Block, depth: int) -> Hashable:
        self._assign(block.params, depth)
        for op in block.ops:
            self._assign(op.results, self._op(op, depth))
        return tuple(self._numbers[x] for x in block.yields)

    def _op(self, op: Op, depth: int) -> Hashable:
        blocks = tuple(self._block(block, depth + 1) for block in op.blocks)
        if any(each.name in WRITES or not each.results for each in Block(ops=[op]).walk()):
            return op
        attrs = {key: value for key, value in op.attrs.items() if key not in ("site", "index")}
        index = tuple((each.kind, each.axis, each.step) for each in op.attrs.get("index", ()))
        return op.name, tuple(self._numbers[x] for x in op.operands), repr(attrs), index, blocks
