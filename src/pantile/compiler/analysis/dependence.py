"""What each value is computed from."""

from __future__ import annotations

from collections.abc import Iterable

from pantile.compiler.rewrite import carried
from pantile.ir.core import Block, Op, Value
from pantile.ir.program import Program

TILES = "tiles"
"""The value needs a tile, or memory that the kernel writes, so only the consumers can know it."""

MEMORY = "memory"
"""The value needs a dot, a reduction, or memory that the kernel writes: it is more than an address."""

Sources = frozenset[object]


class Dependence:
    """A source is TILES, MEMORY, a grid axis (by number), or a loop parameter that the value varies with."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._sources: dict[Value, Sources] = {}
        self._changed = True
        while self._changed:
            self._changed = False
            self._block(program.body)

    def of(self, values: Iterable[Value]) -> Sources:
        return frozenset().union(*(self._sources.get(value, ()) for value in values))

    def control(self, around: Iterable[Op]) -> Sources:
        """The sources that decide whether, and how often, the inside of these control-flow ops runs."""
        deciding = [op.operands[0] for op in around]
        return self.of(deciding + [op.blocks[0].yields[0] for op in around if op.name == "while"])

    def _add(self, value: Value, sources: Sources) -> None:
        old = self._sources.get(value, frozenset())
        new = old | sources | ({TILES} if value.shape else set())
        self._sources[value] = new
        self._changed |= new != old

    def _block(self, block: Block) -> None:
        for op in block.ops:
            if op.blocks:
                self._control_flow(op)
                continue
            sources = self.of(op.operands)
            if op.name == "program_index":
                sources |= {op.attrs["axis"]}
            if op.name in ("dot", "reduce", "scan") or ("tensor" in op.attrs and self._writable(op)):
                sources |= {TILES, MEMORY}
            for result in op.results:
                self._add(result, sources)

    def _writable(self, op: Op) -> bool:
        return self._program.tensors[op.attrs["tensor"]].writable

    def _control_flow(self, op: Op) -> None:
        control = self.control([op])
        for param in op.blocks[0].params:
            self._add(param, frozenset({param}) | (control & {TILES, MEMORY}))
        for block in op.blocks:
            self._block(block)
        for group in carried(op):
            self._add(group[0], self.of(group) | control)
            if op.name != "if":
                self._add(group[1], self.of(group[1:]))
