"""Checks a program at any point between the tile level and lowering."""

from __future__ import annotations

from pantile.ir.core import Block, Op, Type
from pantile.ir.program import Program
from pantile.ir.scheduled import ops, protocols  # noqa: F401  # importing `ops` declares them
from pantile.ir.scheduled.layout_rules import operand_layouts
from pantile.ir.verifier import Verifier

_READ_SHARED = ("read_shared", "matrix_view", "dot", "batched_dot", "async_dot", "mend_dot")


def verify(program: Program) -> None:
    """Layouts and protocols are checked once the program is "scheduled"."""
    verifier = _Verifier(program) if program.level == "scheduled" else Verifier(program)
    verifier.run()
    if program.level == "scheduled":
        protocols.check(program.body, verifier.require)


class _Verifier(Verifier):
    threads = 0  # that may hold tiles in the role that is being checked

    def block(self, block: Block, owner: Op | None) -> None:
        if owner and owner.name == "roles":
            role = owner.attrs["roles"][owner.blocks.index(block)]
            self.threads = 0 if role.elected else role.threads - role.idle
        super().block(block, owner)
        for group in (block.params, block.yields) if owner else ():
            carried = zip(reversed(group), reversed(owner.results if owner else ()), strict=False)
            self.require(owner, all(x.type.layout == y.type.layout for x, y in carried), "changes a carried layout")

    def type(self, op: Op | None, type_: Type) -> None:
        super().type(op, type_)
        if type_.storage:
            self.require(op, type_.storage.tile.shape == type_.shape, "has a storage of another shape")
        else:
            self.require(op, type_.layout.shape == type_.shape, "has no layout of its shape")
            self.require(op, type_.layout.holders <= self.threads, "has a layout for more threads than its role has")

    def tiles(self, op: Op) -> None:
        for value, wanted in zip(op.operands, operand_layouts(op), strict=True):
            if value.type.storage:
                self.require(op, op.name in _READ_SHARED and not wanted, "takes from shared memory what it cannot")
            elif wanted is not None and value.type.layout != wanted:
                self.require(op, False, f"takes {value.name or 'an operand'} in the wrong layout")
