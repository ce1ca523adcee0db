"""The loading warp's code: the kernel with everything but its ring loads left out."""

from __future__ import annotations

from collections.abc import Mapping

from pantile.compiler.analysis.dependence import TILES, Dependence
from pantile.compiler.lower.grid import Position
from pantile.compiler.lower.ring import RingMemory
from pantile.compiler.lower.threads import Threads
from pantile.compiler.lower.walker import Walker
from pantile.compiler.pipeline.rings import Ring
from pantile.compiler.plan import Plan
from pantile.ir.core import Op, Value


class Loader(Walker):
    def __init__(self, b: Threads, plan: Plan, position: Position, rings: Mapping[Ring, RingMemory]) -> None:
        super().__init__(b, plan, position)
        self.rings = rings
        self.dependence = Dependence(plan.program)

    def keeps(self, value: Value) -> bool:
        return TILES not in self.dependence.of([value])

    def op(self, op: Op) -> None:
        if op in self.plan.rings:
            self.load(op)
        elif op.blocks:
            if TILES not in self.dependence.control([op]):
                self.control_flow(op)
        elif op.results and self.keeps(op.result):
            super().op(op)

    def load(self, op: Op) -> None:
        values, cut = [self.values[value] for value in op.operands], op.attrs["cut"]
        each = len(values) // op.attrs.get("pieces", 1)
        pieces = [values[first : first + each] for first in range(0, len(values), each)]
        places = [(piece, dict(zip(cut, piece[each - len(cut) :], strict=True))) for piece in pieces]
        self.rings[self.plan.rings[op]].fill(self.b, op, places)
