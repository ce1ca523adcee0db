"""The record of who last touched each cell of a memory, and the check that accesses are ordered."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from pantile.ir.core import Op
from pantile.simulator.arrays import Array
from pantile.simulator.clocks import Clocks
from pantile.simulator.errors import SimulationError

_ADVICE = {
    "tma_load": "a wait on its mbarrier must come between them",
    "copy_async": "its thread must wait for the copy, and then synchronise with this one",
    "tma_store": "its thread must wait for the store, and then synchronise with this one",
    "wgmma": "its warpgroup must wait for the wgmma, and then synchronise with this thread",
}


@dataclass(slots=True)
class Access:
    """Who runs `op`. Both arrays are columns, with an entry for each row of cells or one for all."""

    op: Op
    clocks: Clocks
    threads: Array  # must have seen the earlier accesses
    agents: Array  # must be seen by the later ones


@dataclass(slots=True)
class _Entry:
    cells: Array
    agents: Array
    time: int
    low: int
    high: int


_Log = dict[Hashable, _Entry]


class Shadow:
    """The last write to each cell, and a log of the reads and atomics since, of which a cell may have many.

    Cells come as rows, one for each access. A `private` memory is only ever touched by one cluster.
    """

    def __init__(self, count: int, private: bool) -> None:
        self.time = np.zeros(count, np.int32)
        self._agent = np.zeros(count, np.intp)
        self._marks = np.zeros(count, np.int32)
        self._private = private
        self._reads: _Log = {}
        self._atomics: _Log = {}

    def read(self, access: Access, cells: Array, name: str, asynchronous: bool = False) -> None:
        """An `asynchronous` reader only sees the writes that have passed a proxy fence."""
        if not asynchronous:
            self._after_writes(access, cells, name)
        else:
            clocks, times = access.clocks, self.time[cells]
            late = clocks.unseen(access.threads, clocks.agents.fenced[self._agent[cells]], times)
            if late.any():
                self._after_writes(access, cells, name)
                write = clocks.agents.history[times[late][0]]
                message = f"{access.op.name} reads what {write.name} wrote to {name}, with no proxy fence between them"
                raise SimulationError("fence", message, access.op.location, write.location)
        self._after_log(self._atomics, access, cells, name)
        self._log(self._reads, access, cells)

    def update(self, access: Access, cells: Array, name: str) -> None:
        """An atomic, which does not race with other atomics."""
        self._after_writes(access, cells, name)
        self._after_log(self._reads, access, cells, name)
        self._log(self._atomics, access, cells)

    def write(self, access: Access, cells: Array, name: str, memory: Array, places: Array, data: Array) -> None:
        """Does `memory[places] = data`. Threads that write the same bytes with the same op do not race."""

        def differs() -> Array:
            return np.asarray(memory[places] != data).reshape(-1, 1)

        self._after_writes(access, cells, name, differs)
        self._after_log(self._reads, access, cells, name, replace=True)
        self._after_log(self._atomics, access, cells, name, replace=True)
        memory[places] = data
        agents, time = self._named(access), access.clocks.agents.tick(access.op)
        self.time[cells] = time
        self._agent[cells] = agents
        if len(agents) > 1:
            beaten = self._agent[cells[:, :1]] != agents
            if beaten.any() and (clash := beaten & differs()).any():
                row = int(clash.argmax())
                raise self._race(access, access.threads.item(row), self._agent.item(cells[row, 0]), time, name)

    def forget_before(self, agent: int) -> None:
        """Drops the reads and atomics of agents below `agent`, once every thread has seen them."""
        self._reads, self._atomics = (
            {key: entry for key, entry in log.items() if entry.agents.item(0) >= agent}
            for log in (self._reads, self._atomics)
        )

    def _named(self, access: Access) -> Array:
        return access.agents if self._private else access.agents + access.clocks.cluster * access.clocks.agents.count

    def _unseen(self, clocks: Clocks, threads: Array, agents: Array, times: Array) -> Array:
        if self._private:
            return clocks.unseen(threads, agents, times)
        threads, agents, times = np.broadcast_arrays(threads, agents, times)
        clusters, agents = np.divmod(agents, clocks.agents.count)
        late = np.zeros(agents.shape, bool)
        for cluster in np.flatnonzero(np.bincount(clusters[times > 0])).tolist():
            here = clusters == cluster
            late[here] = clocks.unseen(threads[here], agents[here], times[here], cluster)
        return late

    def _after_writes(
        self, access: Access, cells: Array, name: str, differs: Callable[[], Array] | None = None
    ) -> None:
        times = self.time[cells]
        if not times.any():
            return
        agents = self._agent[cells]
        late = self._unseen(access.clocks, access.threads, agents, times)
        if not late.any():
            return
        if differs is not None:
            history = access.clocks.agents.history
            replicas = [time for time in np.unique(times[late]).tolist() if history[time] is access.op]
            late &= differs() | ~np.isin(times, replicas)
        if late.any():
            thread = np.broadcast_to(access.threads, late.shape)[late][0]
            raise self._race(access, thread, agents[late][0], times[late][0], name)

    def _after_log(self, log: _Log, access: Access, cells: Array, name: str, replace: bool = False) -> None:
        """With `replace`, entries give up these cells: whoever sees this write has seen them too."""
        if not log:
            return
        low, high = int(cells.min()), int(cells.max())
        near = [(key, entry) for key, entry in log.items() if entry.low <= high and low <= entry.high]
        if not near:
            return
        self._marks[cells] = access.threads + 1
        for key, entry in near:
            marks = self._marks[entry.cells]
            hit = marks > 0
            if not hit.any():
                continue
            agents = np.broadcast_to(entry.agents, hit.shape)
            threads = marks[hit] - 1
            late = self._unseen(access.clocks, threads, agents[hit], np.array(entry.time))
            if late.any():
                raise self._race(access, threads[late][0], agents[hit][late][0], entry.time, name)
            if replace and len(threads) == hit.size:
                del log[key]
            elif replace:
                entry.cells, entry.agents = entry.cells[~hit], agents[~hit]
        self._marks[cells] = 0

    def _log(self, log: _Log, access: Access, cells: Array) -> None:
        agents, time = self._named(access), access.clocks.agents.tick(access.op)
        low, high = int(cells.min()), int(cells.max())
        key: Hashable = (access.op, low, high, agents.item(0))
        twin = log.get(key)
        if twin and not (np.array_equal(twin.cells, cells) and np.array_equal(twin.agents, agents)):
            key = time
        log[key] = _Entry(cells, agents, time, low, high)

    def _race(self, access: Access, thread: int, agent: int, time: int, name: str) -> SimulationError:
        agents = access.clocks.agents
        cluster, agent = (access.clocks.cluster, agent) if self._private else divmod(agent, agents.count)
        earlier, owner = agents.history[time], agents.owner[agent]
        blocks = agents.threads // agents.block_threads
        who = f" by thread {thread % agents.block_threads}" if thread < agents.threads else ""
        whose = ""
        if owner >= 0:
            rank, owner = divmod(owner, agents.block_threads)
            index, device = agents.places[cluster]
            whose = f" by thread {owner} of block {index * blocks + rank}" + f" on GPU {device}" * (device is not None)
        advice = _ADVICE.get(earlier.name, "no barrier or acquire orders them")
        if agent == agents.unseen:
            advice = "only the end of the kernel completes that store"
        message = f"{access.op.name}{who} races on {name} with {earlier.name}{whose}: {advice}"
        return SimulationError("race", message, access.op.location, earlier.location)
