"""Removes what a trace made but did not need: dead ops, and carried values and branch results that nothing reads."""

from __future__ import annotations

from collections.abc import Mapping

from pantile.ir.core import Block, Op, Value
from pantile.ir.ops import OPS, Effect
from pantile.ir.program import Program


def tidy(program: Program, aliases: Mapping[Value, Value]) -> None:
    """`aliases` maps values to equal ones that take their place."""
    if aliases:
        for op in program.body.walk():
            for values in (op.operands, *(block.yields for block in op.blocks)):
                for i in range(len(values)):
                    while values[i] in aliases:
                        values[i] = aliases[values[i]]
    _sweep(program.body, _mark(program.body))


def _control(op: Op) -> list[Value]:
    """What an op needs whichever of its results are read."""
    if not op.blocks:
        return [*op.operands, *op.results]
    return [op.operands[0], *op.blocks[0].yields[: op.name == "while"]]


def _slots(op: Op) -> list[list[list[Value]]]:
    """The lists whose last entries stand for the results of a loop or a branch, as [kept by result, feeding it]."""
    yields = [block.yields for block in op.blocks]
    return [[op.results], yields] if op.name == "if" else [[op.results, op.blocks[0].params], [op.operands, *yields]]


def _mark(body: Block) -> set[Op | Value]:
    needs: dict[Op | Value, list[Op | Value]] = {}
    pending: list[Op | Value] = []

    def visit(block: Block, parent: list[Op]) -> None:
        for op in block.ops:
            needs[op] = [*parent, *_control(op)]
            if not op.blocks:
                if OPS[op.name].effects != Effect.NONE and op.name != "load":
                    pending.append(op)
                continue
            defined, feeding = _slots(op)
            for back in range(1, len(op.results) + 1):
                for values in defined:
                    needs[values[-back]] = [op, *(each[-back] for each in defined + feeding)]
            for inner in op.blocks:
                visit(inner, [op])

    visit(body, [])
    live: set[Op | Value] = set()
    while pending:
        item = pending.pop()
        if item in live:
            continue
        live.add(item)
        pending += needs.get(item, ())
        if isinstance(item, Value):
            pending += [axis.extent for axis in item.type.axes if axis.extent is not None]
            pending += [item.op] if item.op is not None else []
    return live


def _sweep(block: Block, live: set[Op | Value]) -> None:
    block.ops = [op for op in block.ops if op in live]
    for op in block.ops:
        if op.blocks:
            kept = [result in live for result in op.results]
            for values in (each for group in _slots(op) for each in group):
                first = len(values) - len(kept)
                values[first:] = [value for value, keep in zip(values[first:], kept, strict=True) if keep]
            for inner in op.blocks:
                _sweep(inner, live)
