"""Stores through shared memory and TMA.

Each warpgroup stages its own part of the tile in its own part of one buffer. Its first thread issues the copies, and
waits for TMA to have read the buffer before the warpgroup writes it again.

Where a writer role does that instead, each slot has two mbarriers: `full`, at which the warpgroup's warps arrive, and
`empty`, at which the writer does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from pantile.compiler.lower import shared
from pantile.compiler.lower.memory import lowered_extents
from pantile.compiler.lower.rings import coordinates
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.threads import STAGING_BARRIERS, Threads
from pantile.ir.core import Block, Op, Value
from pantile.ir.program import Buffer
from pantile.ir.scheduled import WARPGROUP, Staging

_FULL, _EMPTY, _PAIR = 0, 8, 16  # bytes


def handovers(region: Block) -> list[Buffer]:
    """The mbarriers by which a role hands staged tiles to a writer, or takes them as one."""
    ops = (op for op in region.walk() if op.name in ("async_store", "issue_store"))
    return [*dict.fromkeys(buffer for op in ops for buffer in op.attrs.get("buffers", ()))]


def initialise(b: Threads, mbarriers: Buffer) -> None:
    arrivals = (_FULL, WARPGROUP // b.target.warp_size), (_EMPTY, 1)
    for pair, (at, count) in product(range(0, mbarriers.size, _PAIR), arrivals):
        b.op("mbarrier_init", [b.add(b.address(mbarriers), pair + at)], count=count, buffer=mbarriers)


class _Part:
    """One warpgroup's part of a store."""

    def __init__(self, s: Scope, op: Op, group: Value) -> None:
        self.s, self.b, self.op, self.group = s, s.b, op, group
        self.staging: Staging = op.attrs["staging"]
        self.groups = math.prod(factor.size for _, factor in self.staging.groups)

    def pieces(self) -> Iterator[tuple[int, int, tuple[int, ...]]]:
        """The number of each, its slot, and where it starts in the part."""
        sizes = zip(self.staging.part.shape, self.staging.piece.shape, strict=True)
        for number, shift in enumerate(product(*(range(0, size, step) for size, step in sizes))):
            yield number, number % self.staging.slots, shift

    def home(self, slot: int) -> shared.Home:
        b, tile, buffer = self.b, self.staging.tile, self.op.attrs["buffer"]
        mine = b.mul(self.group, buffer.size // self.groups)
        return shared.Home(tile, buffer, b.add(b.address(buffer), mine, slot * tile.bytes))

    def write(self, data: Value, slot: int, shift: Sequence[int]) -> None:
        b, piece = self.b, self.staging.piece
        picks = self.staging.part.registers_at(piece.offsets + np.array(shift))
        shared.write(b, self.home(slot), b.take([data], picks or ()), piece, among=WARPGROUP)
        b.op("proxy_fence")

    def is_live(self, starts: Sequence[Value]) -> Value:
        """TMA clips a store at the far edges only."""
        unsure = (x for x, entry in zip(starts, self.op.attrs["index"], strict=True) if not entry.inside)
        return self.b.all(self.s.live, *(self.b.apply("ge", x, 0) for x in unsure))

    def copy(self, starts: Sequence[Value], slot: int, shift: Sequence[int]) -> None:
        b, op, staging, home = self.b, self.op, self.staging, self.home(slot)
        corner = [b.constant(at) for at in shift]
        for axis, factor in staging.groups:
            digit = b.mod(b.div(self.group, factor.stride // WARPGROUP), factor.size)
            corner[axis] = b.add(corner[axis], b.mul(digit, staging.part.shape[axis]))
        for origin in staging.boxes.origins:
            within = [b.add(at, origin[axis]) for axis, at in enumerate(corner)]
            address = b.add(home.address, int(home.tile.linear(np.array(origin))))
            place = [address, *coordinates(b, op, staging.boxes.map, starts, lowered_extents(self.s, op), within)]
            b.op("tma_store", place, map=b.map_number(staging.boxes.map), buffer=home.buffer, add=op.attrs["add"])
        b.op("tma_commit")

    def mbarrier(self, slot: int, which: int) -> tuple[Value, Buffer]:
        b, (mbarriers,) = self.b, self.op.attrs["buffers"]
        mine = b.mul(self.group, mbarriers.size // self.groups)
        return b.add(b.address(mbarriers), mine, slot * _PAIR + which), mbarriers

    def wait(self, slot: int, which: int) -> None:
        b, (address, mbarriers) = self.b, self.mbarrier(slot, which)
        phase = b.apply("and", b.apply("shr", b.read(self.s.toggles[mbarriers]), slot), 1)
        b.op("mbarrier_wait", [address, b.apply("xor", phase, int(which == _EMPTY))], buffer=mbarriers)

    def pass_on(self, slot: int, which: int) -> None:
        """One thread of each warp arrives. In the writer only one runs."""
        b, (address, mbarriers) = self.b, self.mbarrier(slot, which)
        phases = self.s.toggles[mbarriers]
        b.op("write", [phases, b.apply("xor", b.read(phases), 1 << slot)])
        with b.when(b.apply("eq", b.lane, 0) if which == _FULL else b.constant(True)):
            b.op("mbarrier_arrive", [address], buffer=mbarriers)


def _leads(b: Threads) -> Value:
    return b.elected(b.apply("eq", b.mod(b.warp, 4), 0))


@rule("async_store")
def _async_store(s: Scope, op: Op, *operands: Value) -> None:
    b, count, buffer = s.b, len(op.attrs["index"]), op.attrs["buffer"]
    starts, data, part = operands[:count], operands[count], _Part(s, op, b.div(b.warp, 4))
    if any(ring.overlaps(buffer) for ring in buffer.reuses):
        b.barrier()  # other warpgroups may still be reading the ring
    if "buffers" in op.attrs:
        _hand_over(part, data)
        return
    leader, live, slots = _leads(b), part.is_live(starts), part.staging.slots
    for number, slot, shift in part.pieces():
        if number == 0 or number >= slots:
            with b.when(leader):
                b.op("tma_wait", pending=slots - 1 if number else 0)
            b.op("barrier", [b.add(part.group, STAGING_BARRIERS)], threads=WARPGROUP)
        part.write(data, slot, shift)
        b.op("barrier", [b.add(part.group, STAGING_BARRIERS)], threads=WARPGROUP)
        with b.when(b.all(leader, live)):
            part.copy(starts, slot, shift)


def _hand_over(part: _Part, data: Value) -> None:
    """The store before may have had slots of another size, so the first piece waits for them all."""
    (mbarriers,) = part.op.attrs["buffers"]
    for slot in range(mbarriers.size // part.groups // _PAIR):
        part.wait(slot, _EMPTY)
    for number, slot, shift in part.pieces():
        if number >= part.staging.slots:
            part.wait(slot, _EMPTY)
        part.write(data, slot, shift)
        part.b.op("warp_barrier")
        part.pass_on(slot, _FULL)


@rule("issue_store")
def _issue_store(s: Scope, op: Op, *operands: Value) -> None:
    b, starts, part = s.b, operands[: len(op.attrs["index"])], _Part(s, op, s.b.warp)
    with b.when(b.elected(b.apply("lt", part.group, part.groups))):
        for _, slot, shift in part.pieces():
            part.wait(slot, _FULL)
            with b.when(part.is_live(starts)):
                part.copy(starts, slot, shift)
                b.op("tma_wait", pending=0)
            part.pass_on(slot, _EMPTY)


@rule("store_wait")
def _store_wait(s: Scope, op: Op) -> None:
    with s.b.when(_leads(s.b)):
        s.b.op("tma_wait", pending=0)
