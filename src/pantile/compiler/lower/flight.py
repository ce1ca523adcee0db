"""Keeps track of warpgroup products that have started and may not have finished.

Products finish in order. One is waited for at the first use of its result, and the ring slots that it reads are let
go then. With turns, a warpgroup starts products only while it holds the turn, and passes it on before doing anything
that could wait for another warpgroup.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from pantile.compiler.lower.ring import RingMemory, Slot, release
from pantile.compiler.lower.threads import TURN_BARRIERS, Threads
from pantile.compiler.mma.selection import GROUP
from pantile.ir.core import Value
from pantile.ir.program import Buffer


@dataclass
class Started:
    result: Value | None  # None once a later product has taken it as its accumulator
    buffers: list[Buffer]
    reads: list[Slot]
    from_registers: bool
    releases: list[Slot] = field(default_factory=list)


class Flight:
    def __init__(self, b: Threads, values: dict[Value, Value], turns: bool) -> None:
        self.b, self.values, self.turns = b, values, turns
        self.started: list[Started] = []
        self.read: list[Slot] = []  # finished with, and let go together by `flush` since that takes a fence
        self.has_turn = False
        self.busy = False  # whether other work has been built since the last product or wait

    def holds(self, value: Value) -> bool:
        return any(product.result is value for product in self.started)

    def finish(self, count: int | None = None) -> None:
        """Waits for the first `count` products, or all."""
        done = self.started[:count]
        if not done:
            return
        self.pass_turn()
        del self.started[:count]
        slot = next((slot for product in done for slot in product.reads), None)
        if self.busy and slot is not None:
            # The vendor's compiler lifts a wait to the top of its basic block, above the work that it should follow.
            # The loop round a barrier's wait starts a new block.
            slot.memory.pass_through(self.b)
        self.busy = False
        results = [product.result for product in done if product.result is not None]
        registers = [self.values[result] for result in results]
        buffers = tuple(dict.fromkeys(buffer for product in done for buffer in product.buffers))
        wait = self.b.op(
            "wgmma_wait", registers, [r.type for r in registers], pending=len(self.started), buffers=buffers
        )
        for result, finished in zip(results, wait.results, strict=True):
            finished.name = result.name
            self.values[result] = finished
        self._release([slot for product in done for slot in product.releases])

    def _release(self, slots: list[Slot]) -> None:
        release(self.b, [(slot.memory, slot.number) for slot in slots])

    def flush(self) -> None:
        slots, self.read = self.read, []
        self._release(slots)

    def need(self, *values: Value) -> None:
        self.finish(max((i + 1 for i, product in enumerate(self.started) if product.result in values), default=0))

    def release(self, slot: Slot) -> None:
        readers = [product for product in self.started if slot in product.reads]
        if readers:
            readers[-1].releases.append(slot)
        else:
            self.read.append(slot)

    def held(self, memory: RingMemory) -> int:
        return sum(slot.memory is memory for product in self.started for slot in product.releases)

    def make_room(self, memory: RingMemory) -> None:
        """Makes sure that the loading warp has a free slot for the load that comes now."""
        if any(slot.memory is memory for slot in self.read):
            self.flush()
        while self.held(memory) >= memory.ring.stages:
            self.finish(1)

    def take_turn(self) -> None:
        if self.turns and not self.has_turn:
            self.b.op("barrier", [turn_barrier(self.b, 0)], threads=2 * GROUP)
            self.has_turn = True

    def pass_turn(self) -> None:
        if self.has_turn:
            self.b.op("barrier_arrive", [turn_barrier(self.b, 1)], threads=2 * GROUP)
            self.has_turn = False


def turn_barrier(b: Threads, ahead: int) -> Value:
    """The barrier at which this warpgroup, or one that is `ahead` of it, waits for its turn."""
    return b.add(b.mod(b.add(b.div(b.warp, 4), ahead), b.count // GROUP), TURN_BARRIERS)
