"""Happens-before, by vector clocks.

An access is stamped with an agent and a time. Time counts the accesses of the whole launch. A thread has seen an
access if its clock has reached that time for that agent. Each thread is several agents, since its copies finish
apart from its plain accesses; each mbarrier is the agent of the loads that signal it, and each warpgroup of its
wgmmas. Clocks are immutable and shared by the threads that synchronised together, so a barrier costs one vector.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from functools import reduce

import numpy as np

from pantile.ir.core import Op
from pantile.simulator.arrays import Array, as_rows, distinct, is_uniform

Clock = dict[int, Array]
"""For each cluster that has been heard from, a time for each of its agents."""

_SPARE_AGENTS = 256  # of a block, for its mbarriers and warpgroups


class Role(IntEnum):
    """The agents of one thread."""

    PLAIN = 0
    COPY = 1  # its `copy_async`s
    FENCED_PLAIN = 2  # the same two, as TMA and the tensor cores see them
    FENCED_COPY = 3
    STORE = 4  # the shared reads of its `tma_store`s


def join(a: Clock, b: Clock) -> Clock:
    joined = a | b
    for cluster in a.keys() & b.keys():
        if a[cluster] is not b[cluster]:
            joined[cluster] = np.maximum(a[cluster], b[cluster])
    return joined


class Agents:
    """How the agents of a cluster are numbered, and the op that ran at each time."""

    def __init__(self, threads: int, blocks: int, asynchronous: bool) -> None:
        self.block_threads = threads
        self.threads = threads * blocks
        self.roles = len(Role) if asynchronous else 1
        self.unseen = self.roles * self.threads  # of writes that nothing in a kernel can wait for
        self.previous = self.unseen + 1  # the kernel before this one
        self.count = self.previous + 1 + (_SPARE_AGENTS * blocks if asynchronous else 0)
        self.owner = np.full(self.count, -1)
        self.owner[: self.unseen] = np.arange(self.unseen) % self.threads
        self.fenced = np.arange(self.count)
        if asynchronous:
            self.fenced[: Role.FENCED_PLAIN * self.threads] += Role.FENCED_PLAIN * self.threads
        self.nothing = np.zeros(self.count, np.int32)
        self.places: list[tuple[int, int | None]] = []  # each cluster's number in its launch, and its GPU
        self.history: list[Op] = [Op("launch", [], {})]

    def of(self, role: Role, threads: Array) -> Array:
        return threads + role * self.threads

    def tick(self, op: Op) -> int:
        self.history.append(op)
        return len(self.history) - 1

    @property
    def now(self) -> int:
        return len(self.history) - 1


class Clocks:
    """What each thread of one cluster has seen. Threads are numbered across the cluster."""

    def __init__(self, agents: Agents, cluster: int) -> None:
        self.agents = agents
        self.cluster = cluster
        self._own = agents.nothing.copy()  # how far each thread has seen its own agents
        self.own = self._own[: agents.unseen].reshape(agents.roles, -1)
        self.own[Role.PLAIN] = np.iinfo(np.int32).max
        self._held = np.zeros(agents.threads + 1, np.intp)  # the last stands for a group, in `together`
        self._clocks: dict[int, Clock] = {0: {cluster: agents.nothing}}
        self._made = 0
        self._spare = iter(range(agents.previous + 1, agents.count))

    def new_agent(self) -> int | None:
        return next(self._spare, None)

    def only(self, agents: Array | int, time: int) -> Clock:
        """A clock that has seen nothing but those agents."""
        vector = self.agents.nothing.copy()
        vector[agents] = time
        return {self.cluster: vector}

    def release(self, threads: Array) -> Clock:
        """Everything that any of the threads has done or seen."""
        clock = reduce(join, self._clocks_of(threads))
        vector = clock[self.cluster].copy()
        roles = vector[: self.agents.unseen].reshape(self.own.shape)
        rows = as_rows(threads)
        roles[:, rows] = np.maximum(roles[:, rows], np.minimum(self.own[:, rows], self.agents.now))
        return clock | {self.cluster: vector}

    def acquire(self, threads: Array, clock: Clock) -> None:
        for held, rows in distinct(self._held[threads]):
            self._hold(threads[rows], join(self._clocks[held], clock))

    def synchronise(self, threads: Array) -> None:
        self._hold(threads, self.release(threads))

    def fence_proxy(self, threads: Array) -> None:
        """The writes that the threads have made or seen become visible to asynchronous readers."""
        self.own[Role.FENCED_PLAIN, threads] = self.agents.now
        self.own[Role.FENCED_COPY, threads] = self.own[Role.COPY, threads]
        count = Role.FENCED_PLAIN * self.agents.threads
        for held, rows in distinct(self._held[threads]):
            vector = self._clocks[held][self.cluster].copy()
            vector[count : 2 * count] = vector[:count]
            self._hold(threads[rows], self._clocks[held] | {self.cluster: vector})

    def together(self, threads: Array) -> Array:
        """A stand-in thread that has seen, of this cluster, what all of them have. It lasts until the next call."""
        stand_in = np.array([self.agents.threads])
        self._hold(stand_in, {self.cluster: reduce(np.minimum, (c[self.cluster] for c in self._clocks_of(threads)))})
        return stand_in

    def all_saw(self, threads: Array, agent: int, time: int) -> bool:
        if all(clock[self.cluster][agent] >= time for clock in self._clocks_of(threads)):
            return True
        return not self.unseen(threads, np.full(len(threads), agent), np.array(time)).any()

    def unseen(self, threads: Array, agents: Array, times: Array, cluster: int | None = None) -> Array:
        """Which accesses, made in `cluster` or else this one, their threads have not seen."""
        cluster = self.cluster if cluster is None else cluster
        held, nothing = self._held[threads], self.agents.nothing
        if is_uniform(held):
            known = self._clocks[held.item(0)].get(cluster, nothing)[agents]
        else:
            keys = np.unique(held)
            table = np.stack([self._clocks[key].get(cluster, nothing) for key in keys.tolist()])
            known = table[np.searchsorted(keys, held), agents]
        late: Array = known < times
        if cluster == self.cluster and late.any():
            late &= (self.agents.owner[agents] != threads) | (self._own[agents] < times)
        return late

    def _clocks_of(self, threads: Array) -> Iterable[Clock]:
        held = self._held[threads]
        return [self._clocks[key] for key in ([held.item(0)] if is_uniform(held) else set(held.tolist()))]

    def _hold(self, threads: Array, clock: Clock) -> None:
        self._made += 1
        self._clocks[self._made] = clock
        self._held[threads] = self._made
        if self._made % 128 == 0:
            self._clocks = {key: self._clocks[key] for key in set(self._held.tolist())}
