"""Adds the barriers that make a program's memory accesses take effect in the order written.

Two accesses conflict when they touch the same tensor or overlapping scratch buffers and one of them writes. A barrier
goes in front of an access that conflicts with one made since the last barrier, on any path. Lowering makes these
accesses only where all of a role's threads go together. Rings and staged stores have protocols of their own.
"""

from __future__ import annotations

import functools

from pantile.compiler.allocation import buffers_of
from pantile.compiler.lower.threads import barrier_ops
from pantile.ir.core import Block, Op
from pantile.ir.ops import OPS, Effect
from pantile.ir.program import Buffer, Program
from pantile.ir.scheduled import Role

Access = tuple[Buffer | str, str]
"""A place, and "read", "write", "own" (either, by a ring's own protocol) or the kind of an atomic."""

Pending = frozenset[Access]

_ASYNC_READS = {name for name, declaration in OPS.items() if Effect.ASYNC | Effect.READ_SHARED in declaration.effects}


def insert(program: Program, region: Block, role: Role, owned: set[str]) -> None:
    """Accesses to a cp.async ring conflict only with those to other buffers that overlap it.

    Those to the tensors that are `owned` by threads conflict with none.
    """
    _Inserter(program, region, role, owned).block(region, frozenset())


def _conflict(old: Access, new: Access) -> bool:
    (a, first), (b, second) = old, new
    if isinstance(a, Buffer) and isinstance(b, Buffer):
        # Writes to one buffer with no read between them are parts of one tile.
        if a is b and a.doubled and second == "write":
            return False
        return a.overlaps(b) and (first, second) != ("read", "read") and not (a is b and first == second)
    return a == b and (first != second or first in ("write", "exchange", "compare_exchange"))


class _Inserter:
    def __init__(self, program: Program, region: Block, role: Role, owned: set[str]) -> None:
        self.program, self.role, self.owned = program, role, owned
        self.accesses = functools.cache(self._accesses)
        readers = [op for op in region.walk() if op.name in _ASYNC_READS]
        self.read_async = {buffer for op in readers for buffer in buffers_of(op) if buffer.lifetime == "scratch"}

    def _accesses(self, op: Op) -> set[Access]:
        effects = OPS[op.name].effects
        found: set[Access] = set()
        if op.name != "shared_address":
            kind = "write" if Effect.WRITE_SHARED in effects else "read"
            found = {(b, "own" if b.lifetime == "loop" else kind) for b in buffers_of(op) if b.lifetime != "kernel"}
        if "tensor" in op.attrs and effects and op.attrs["tensor"] not in self.owned:
            kind = op.attrs.get("kind", "write" if Effect.WRITE_GLOBAL in effects else "read")
            if self.program.tensors[op.attrs["tensor"]].writable:
                found.add((op.attrs["tensor"], kind))
        return found

    def block(self, block: Block, pending: Pending) -> Pending:
        ops: list[Op] = []
        for op in block.ops:
            if op.blocks:
                # A write made before a loop is published once, outside it.
                inside = {a for inner in op.blocks for each in inner.walk() for a in self.accesses(each)}
                needed = any(old[1] == "write" and (old[0], "read") in inside for old in pending)
            else:
                needed = any(_conflict(old, new) for new in self.accesses(op) for old in pending)
            if needed or op.attrs.get("whole_role"):
                *number, barrier = barrier_ops(self.role, op.location) if needed else [op]
                ops += number
                fence = any(kind == "write" and place in self.read_async for place, kind in pending)
                if fence and not (ops and ops[-1].name == "proxy_fence"):
                    ops.append(Op("proxy_fence", [], {}, location=op.location))
                if needed:
                    ops.append(barrier)
                pending = frozenset()
            ops.append(op)
            pending = self.control_flow(op, pending) if op.blocks else pending | self.accesses(op)
        block.ops = ops
        return pending

    def control_flow(self, op: Op, pending: Pending) -> Pending:
        if op.name == "if":
            return frozenset().union(*(self.block(block, pending) for block in op.blocks))
        while True:
            after = self.block(op.blocks[0], pending)
            if op.attrs.get("programs"):  # programs are not ordered among themselves
                after = frozenset(access for access in after if isinstance(access[0], Buffer))
            if after <= pending:
                return pending
            pending |= after
