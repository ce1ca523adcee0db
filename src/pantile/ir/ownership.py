"""Finds a store that several programs make to the same elements, each with a value of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from pantile.ir.core import Block, Op, Value
from pantile.ir.program import Program


def contested(program: Program) -> list[tuple[Op, int]]:
    """Each store whose value depends on an axis of the grid, with that axis, though nothing else about it does.

    Its place, its extents and the conditions that it runs under may each give one program the last word.
    """
    flow = _Flow()
    flow.block(program.body)
    found = []
    for op, guards in _stores(program.body, []):
        *indices, value = op.operands
        shared = flow.of([value]) & ~flow.of([*indices, *guards, *_extents(value)])
        found += [(op, axis) for axis in range(len(program.grid)) if shared >> axis & 1]
    return found


def _extents(value: Value) -> list[Value]:
    return [axis.extent for axis in value.type.axes if axis.extent is not None]


def controls(op: Op) -> list[Value]:
    """What decides whether a loop's or a branch's blocks run."""
    return [op.operands[0], *op.blocks[0].yields[: op.name == "while"]]


def _stores(block: Block, guards: list[Value]) -> Iterator[tuple[Op, list[Value]]]:
    for op in block.ops:
        if op.name == "store":
            yield op, guards
        for inner in op.blocks:
            yield from _stores(inner, guards + controls(op))


class _Flow:
    """The axes of the grid that each value depends on, as bits. What an atomic gives back may differ in all."""

    def __init__(self) -> None:
        self.axes: defaultdict[Value, int] = defaultdict(int)

    def of(self, values: Iterable[Value]) -> int:
        bits = 0
        for value in values:
            bits |= self.axes[value]
        return bits

    def block(self, block: Block) -> None:
        for op in block.ops:
            if op.blocks:
                self._nested(op)
            elif op.name == "program_index":
                self.axes[op.result] = 1 << op.attrs["axis"]
            elif op.results:
                self.axes[op.result] = -1 if op.name == "atomic" else self.of([*op.operands, *_extents(op.result)])

    def _nested(self, op: Op) -> None:
        while True:
            before = [self.axes[result] for result in op.results]
            for back, result in enumerate(reversed(op.results), 1):
                if op.name != "if":
                    self.axes[op.blocks[0].params[-back]] = self.of([result, op.operands[-back]])
            for block in op.blocks:
                self.block(block)
            for back, result in enumerate(reversed(op.results), 1):
                sources = [block.yields[-back] for block in op.blocks] + op.blocks[0].params[-back:][:1]
                self.axes[result] |= self.of([*sources, *controls(op)])
            if op.name == "if" or before == [self.axes[result] for result in op.results]:
                return
