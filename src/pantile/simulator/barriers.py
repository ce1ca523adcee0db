"""The states of barriers and of transaction barriers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from pantile.ir.core import Op
from pantile.simulator.arrays import Array
from pantile.simulator.clocks import Clock, Clocks, join
from pantile.simulator.errors import SimulationError

_LIMIT = (1 << 20) - 1  # of an mbarrier's arrivals and of its bytes


@dataclass
class Meeting:
    """One use of a barrier."""

    name: str
    ticket: int
    expected: int
    arrived: int = 0
    warps: set[int] = field(default_factory=set)
    clock: Clock = field(default_factory=dict)


class TransactionBarrier:
    """An mbarrier. A phase ends when every arrival has come and the expected bytes have landed."""

    def __init__(self, op: Op, address: int, clocks: Clocks, thread: int, agent: int) -> None:
        self.address, self.agent, self.count = address, agent, op.attrs["count"]
        if not 1 <= self.count <= _LIMIT:
            raise SimulationError("illegal", f"an mbarrier counts 1 to {_LIMIT} arrivals", op.location)
        self.init, self.initialiser, self.initialised = op, thread, clocks.agents.tick(op)
        self.phases = 0  # that have ended
        self.pending = self.count
        self.bytes = 0
        self.loads: list[Op] = []  # in flight
        self.clock: Clock = {}  # what a successful wait acquires
        self.waits: list[tuple[Op, Callable[[Clock], bool]]] = []  # since the last phase, and whether a clock saw each
        self._gathered: Clock = {}
        self._clocks = clocks

    def __str__(self) -> str:
        return (
            f"the mbarrier at {self.address}, whose phase {self.phases} lacks {self.pending} of {self.count} "
            f"arrivals and {self.bytes} bytes"
        )

    def arrive(self, op: Op, threads: Array, release: Callable[[Array], Clock], expect: int = 0) -> None:
        """One arrival from each thread, each after expecting `expect` more bytes."""
        while len(threads):
            if not self.pending:
                raise SimulationError("illegal", f"one arrival too many at {self}", op.location)
            now, threads = threads[: self.pending], threads[self.pending :]
            self._gathered = join(self._gathered, release(now))
            self.bytes += expect * len(now)
            self.pending -= len(now)
            if self.bytes > _LIMIT:
                raise SimulationError("illegal", f"an mbarrier can expect at most {_LIMIT} bytes", op.location)
            self._advance(op)

    def receive(self, op: Op, clock: Clock) -> None:
        """A store is on its way, from a thread that had seen this much."""
        self.loads.append(op)
        self._gathered = join(self._gathered, clock)

    def land(self, load: Op, size: int) -> None:
        self.loads.remove(load)
        self.bytes -= size
        self._advance(load)

    def _advance(self, op: Op) -> None:
        if self.pending or self.bytes:
            return
        if self.loads:
            message = f"phase {self.phases} of the mbarrier at {self.address} ends before a {self.loads[0].name}"
            raise SimulationError(
                "race", f"{message} that signals it: too few bytes were expected", op.location, self.loads[0].location
            )
        for wait, is_seen in self.waits:
            if not is_seen(self._gathered):
                message = f"a wait can miss its phase of the mbarrier at {self.address} and hang"
                raise SimulationError("race", f"{message}: the next may end first", wait.location, op.location)
        self.waits.clear()
        self.clock = join(self._gathered, self._clocks.only(self.agent, self._clocks.agents.now))
        self.phases += 1
        self.pending = self.count
