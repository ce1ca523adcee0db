"""Lowers `print` and `check`. Each thread gives the elements that it holds, and a print gains its position."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pantile.compiler.lower.computing import Computing
from pantile.ir.core import Op
from pantile.ir.messages import Field, Message


class Printing(Computing):
    """The computing warps print. The loading warp leaves out whatever has no result, so nothing is printed twice."""

    def op(self, op: Op) -> None:
        if op.name not in ("print", "check"):
            super().op(op)
            return
        if any(value.shape for value in op.operands):
            self.flight.pass_turn()
        (self._print if op.name == "print" else self._check)(op)

    def _check(self, op: Op) -> None:
        b, (condition,) = self.b, op.operands
        holds = self.get(condition, self.plan.layouts[condition])
        b.op("check", [b.apply("or", holds, b.apply("not", self.position.live))], **op.attrs)

    def _print(self, op: Op) -> None:
        b, message = self.b, op.attrs["message"]
        layouts = [self.plan.layouts[value] for value in op.operands if value.shape]
        operands = [self.get(value, self.plan.layouts[value]) for value in op.operands]
        # Threads past the last that holds anything new would only repeat what others give.
        firsts = [np.unique(layout.origins(b.count), axis=0, return_index=True)[1] for layout in layouts]
        writers, unplaced = 1 + max((int(each.max()) for each in firsts), default=0), iter(layouts)
        parts = [replace(x, layout=next(unplaced)) if isinstance(x, Field) and x.shape else x for x in message.parts]
        message = Message(tuple(parts), writers=writers).headed(b.program)
        with b.when(b.all(self.position.live, b.apply("lt", b.thread, writers))):
            b.op("print", [*self.position.indices, *operands], message=message)
