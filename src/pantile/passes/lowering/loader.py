"""The loading warp's code: the kernel with everything but its ring loads left out."""

from __future__ import annotations

from collections.abc import Mapping

from pantile.ir.core import Op, Value
from pantile.passes.dependence import LOADED, TILES, Dependence
from pantile.passes.lowering.grid import Position
from pantile.passes.lowering.ring import RingMemory
from pantile.passes.lowering.threads import Threads
from pantile.passes.lowering.walker import Walker
from pantile.passes.masks import extents
from pantile.passes.plan import Plan
from pantile.passes.rings import Ring


class Loader(Walker):
    unknown = frozenset({TILES})  # sources of the values that this role cannot have

    def __init__(self, b: Threads, plan: Plan, position: Position, rings: Mapping[Ring, RingMemory]) -> None:
        super().__init__(b, plan, position)
        self.rings = rings
        self.dependence = Dependence(plan.program)

    def keeps(self, value: Value) -> bool:
        return not self.unknown & self.dependence.of([value])

    def op(self, op: Op) -> None:
        if op in self.plan.rings:
            self.load(op)
        elif op.blocks:
            if not self.unknown & self.dependence.control([op]):
                self.control_flow(op)
        elif op.results and self.keeps(op.result):
            super().op(op)

    def place(self, op: Op) -> tuple[list[Value], dict[int, Value]]:
        starts = [self.values[value] for value in op.operands]
        return starts, {axis: self.values[value] for axis, value in extents(op).items()}

    def load(self, op: Op) -> None:
        self.rings[self.plan.rings[op]].fill(self.b, op, *self.place(op))


class HeadStart(Loader):
    """The loading warp's first steps, made into the cache alone. The kernel before may still be writing any tensor,
    so a load is left out if anything that decides it comes from memory."""

    unknown = frozenset({TILES, LOADED})

    def load(self, op: Op) -> None:
        if all(map(self.keeps, (*op.operands, *extents(op).values()))):
            self.rings[self.plan.rings[op]].warm(self.b, op, *self.place(op))

    def loop(self, op: Op, first: Value, initial: list[Value], groups: list[list[Value]]) -> list[Value]:
        if op.name == "for":
            first = self.b.apply("minimum", first, (op.attrs["pipelined"] and self.plan.schedule.head_start) or 1)
        return super().loop(op, first, initial, groups)
