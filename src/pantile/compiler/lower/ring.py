"""The protocol of a ring buffer.

Each slot has two transaction barriers. `full` completes when the slot's bytes have landed, and `empty` when every
reader, in every block that receives the copy, has let it go. Each role counts its own way round the ring, and keeps
counting from one program to the next. A ring with a lead has only its slots, and goes by the lead's barriers and count.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pantile.compiler.lower.shared import Home
from pantile.compiler.lower.threads import Threads
from pantile.compiler.mma.selection import GROUP
from pantile.compiler.pipeline.rings import Ring
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import int32
from pantile.ir.program import RAGGED, Buffer, TensorMap


def coordinates(
    b: Threads,
    op: Op,
    tensor_map: TensorMap,
    starts: Sequence[Value],
    extents: dict[int, Value],
    within: Sequence[Value],
) -> list[Value]:
    """The engine's coordinates of the box that lies `within` a memory op's tile."""
    found, extra = [], []
    for position, dim in enumerate(tensor_map.axes):
        axis, start = op.attrs["index"][dim].axis, b.cast(starts[dim], int32)
        if position == tensor_map.ragged:
            extra = [b.add(start, extents[axis]), b.constant(RAGGED)]
            start = b.sub(RAGGED, extents[axis])
        found.append(start if axis is None else b.add(start, b.mul(within[axis], op.attrs["index"][dim].step)))
    return found + extra


def release(b: Threads, slots: Sequence[tuple[RingMemory, Value]]) -> None:
    """Lets go of these slots, each given by its ring and number."""
    if any(memory.ring.read_by_threads for memory, _ in slots):
        b.op("proxy_fence")  # or the engine can overwrite a slot while this thread's reads are still queued
        b.op("warp_barrier")
    for memory, number in slots:
        memory.arrive(b, number)


@dataclass(eq=False)
class Slot:
    memory: RingMemory
    number: Value
    phase: Value
    filled: bool = False  # whether the readers have waited for it


class RingMemory:
    def __init__(self, ring: Ring, cluster: int, lead: RingMemory | None) -> None:
        self.ring, self.lead = ring, lead or self
        self.filled_bytes = 0  # of a slot and those that go with it
        self.lead.filled_bytes += ring.tile.bytes
        self.ranks = cluster if ring.boxes.rank_step else 1
        name = ring.boxes.map.tensor
        self.slots = Buffer(f"{name}_ring", ring.stages * ring.tile.slot_bytes, ring.tile.align)
        self.barriers = Buffer(f"{name}_barriers", 16 * ring.stages + 8, 8)
        self.counters: tuple[Value, Value]
        self.current: Slot

    def _readers(self, b: Threads) -> int:
        """How many threads let a slot go as one."""
        return b.target.warp_size if self.ring.read_by_threads else GROUP

    def _barrier(self, b: Threads, number: Value | int, empty: bool) -> Value:
        return b.add(b.address(self.barriers), b.mul(number, 8), 8 * self.ring.stages * empty)

    def _idle(self, b: Threads) -> Value:
        """A barrier at which nothing ever arrives."""
        return self._barrier(b, self.ring.stages, True)

    def initialise(self, b: Threads) -> None:
        b.op("tma_prefetch", map=b.map_number(self.ring.boxes.map))
        for number in range(self.ring.stages if self.lead is self else 0):
            for empty, count in ((False, 1), (True, b.count // self._readers(b) * self.ranks)):
                b.op("mbarrier_init", [self._barrier(b, number, empty)], count=count, buffer=self.barriers)
        if self.lead is self:
            b.op("mbarrier_init", [self._idle(b)], count=1, buffer=self.barriers)

    def start(self, b: Threads) -> None:
        """Begins a role at the first slot."""
        if self.lead is self:
            self.counters = b.variable(0, self.ring.stages - 1), b.variable(0, 1)

    def advance(self, b: Threads) -> Slot:
        if self.lead is not self:
            return self.lead.current
        number, phase = (b.read(counter) for counter in self.counters)
        wraps = b.apply("eq", number, self.ring.stages - 1)
        b.op("write", [self.counters[0], b.apply("where", wraps, b.constant(0), b.add(number, 1))])
        b.op("write", [self.counters[1], b.apply("xor", phase, b.cast(wraps, int32))])
        self.current = Slot(self, number, phase)
        return self.current

    def home(self, b: Threads, slot: Slot) -> Home:
        return Home(
            self.ring.tile, self.slots, b.add(b.address(self.slots), b.mul(slot.number, self.ring.tile.slot_bytes))
        )

    def fill(self, b: Threads, op: Op, pieces: Sequence[tuple[Sequence[Value], dict[int, Value]]]) -> None:
        """Each piece has its starts and its extents, and lies below the one before."""
        slot, tile, boxes = self.advance(b), self.ring.tile, self.ring.boxes
        full = self.lead._barrier(b, slot.number, False)
        if self.lead is self:
            waits = [self._barrier(b, slot.number, True), b.apply("xor", slot.phase, 1)]
            b.op("mbarrier_wait", waits, buffer=self.barriers)
            b.op("mbarrier_expect", [full], bytes=self.filled_bytes, buffer=self.barriers)
        rank, step = b.mod(b.special("block_id"), self.ranks), boxes.rank_step or (0,) * len(tile.shape)
        address = b.add(self.home(b, slot).address, b.mul(rank, int(tile.linear(np.array(step)))))
        for (number, (starts, extents)), origin in itertools.product(enumerate(pieces), boxes.origins):
            corner = (origin[0] + number * tile.shape[0] // len(pieces), *origin[1:])
            within = [b.add(b.mul(rank, move), start) for move, start in zip(step, origin, strict=True)]
            place = coordinates(b, op, boxes.map, starts, extents, within)
            b.op(
                "tma_load",
                [b.add(address, int(tile.linear(np.array(corner)))), full, *place],
                map=b.map_number(boxes.map),
                buffer=self.slots,
                multicast=(1 << self.ranks) - 1 if self.ranks > 1 else 0,
                cache=op.attrs.get("cache"),
            )

    def wait(self, b: Threads, slot: Slot) -> None:
        if not slot.filled:
            b.op("mbarrier_wait", [self._barrier(b, slot.number, False), slot.phase], buffer=self.barriers)
            slot.filled = True

    def pass_through(self, b: Threads) -> None:
        """A wait that never blocks. A slot's own barrier cannot serve: it may be filled again before a warp looks."""
        b.op("mbarrier_wait", [self._idle(b), b.constant(1)], buffer=self.barriers)

    def arrive(self, b: Threads, number: Value) -> None:
        member, empty = b.mod(b.thread, self._readers(b)), self._barrier(b, number, True)
        with b.when(b.apply("lt", member, self.ranks)):
            b.op("mbarrier_arrive", [empty, member] if self.ranks > 1 else [empty], buffer=self.barriers)
