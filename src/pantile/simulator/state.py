"""What exists while a launch runs: clusters, blocks, and the strands that their threads run in."""

from __future__ import annotations

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pantile.ir.core import Op
from pantile.ir.errors import Location
from pantile.ir.messages import Assembler
from pantile.ir.ops import OPS, Effect
from pantile.ir.program import Arguments, Program
from pantile.simulator import tensors
from pantile.simulator.arrays import Array, Rows, as_rows, spread
from pantile.simulator.barriers import Meeting, TransactionBarrier
from pantile.simulator.clocks import Agents, Clock, Clocks
from pantile.simulator.costs import Costs
from pantile.simulator.errors import SimulationError
from pantile.simulator.shared import SharedMemory, cell_bytes
from pantile.targets import Target

MULTIPROCESSORS = 2


class World:
    """What launches that run together share. Their clusters are numbered in one series."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.changes = 0  # counts the writes that could end a spin
        self.published: dict[Hashable, Clock] = {}  # what atomics have released, by address and scope
        self.nanoseconds = 0
        self.agents: Agents | None = None
        self.failed: Op | None = None  # the first check to fail


class Run:
    """One launch, on the GPU numbered `device`."""

    def __init__(
        self, program: Program, target: Target, arguments: Arguments, world: World, device: int | None = None
    ) -> None:
        if program.launch is None:
            raise ValueError(f"program must be lowered, but {program.name} has no launch")
        self.program, self.launch, self.target, self.arguments = program, program.launch, target, arguments
        self.world, self.random, self.device = world, world.random, device
        self.conflicts: Counter[Location | None] | None = None  # gathered if the caller asks
        self.costs: defaultdict[Location | None, Costs] | None = None  # gathered when blocks are sampled
        self.ops = list(program.body.walk())
        self.names = {op.name for op in self.ops}
        self.tensors = tensors.bind(program, arguments, self.ops)
        self.warp = target.warp_size
        self.warpgroup = 4 * target.warp_size
        self.blocks = program.blocks(arguments.sizes)
        if self.launch.persistent:
            self.blocks = min(self.blocks, max(MULTIPROCESSORS, self.launch.cluster))
        copies = [
            op.attrs["width"] * self.tensors[op.attrs["tensor"]].itemsize for op in self.ops if op.name == "copy_async"
        ]
        self.cell_bytes = min([cell_bytes(self.ops), *copies])
        asynchronous = any(Effect.ASYNC in OPS[name].effects or name.startswith(_ASYNC) for name in self.names)
        agents = Agents(self.launch.threads, self.launch.cluster, asynchronous)
        self.agents = world.agents = world.agents or agents
        if (agents.block_threads, agents.count) != (self.agents.block_threads, self.agents.count):
            raise ValueError(f"launches that run together must have blocks of one kind, unlike {program.name}")
        self.late: list[Callable[[], None]] = []  # completions that have yet to signal their mbarriers
        self.assembler = Assembler()  # of what it prints

    @property
    def registers(self) -> int:
        """The most that a thread can start with under the launch bounds, which is what it gets if it trades them."""
        share = self.target.registers // (self.launch.threads * max(self.launch.min_blocks, 1))
        return min(share // 8 * 8, 256)


_ASYNC = ("mbarrier_", "copy_", "tma_", "proxy_", "wgmma_")


class Cluster:
    def __init__(self, run: Run, index: int) -> None:
        self.clocks = Clocks(run.agents, len(run.agents.places))
        run.agents.places.append((index, run.device))
        self.meetings: list[Meeting] = []
        self.meeting: Meeting | None = None  # the cluster barrier that is filling
        self.blocks = [ThreadBlock(run, self, index, rank) for rank in range(run.launch.cluster)]

    def new_agent(self, op: Op) -> int:
        agent = self.clocks.new_agent()
        if agent is None:
            raise SimulationError("unsupported", "the block has more mbarriers than can be tracked", op.location)
        return agent


@dataclass
class Wgmmas:
    """The `wgmma` groups of one warpgroup, by time of issue."""

    agent: int
    issued: list[int] = field(default_factory=list)
    finished: int = 0


class ThreadBlock:
    def __init__(self, run: Run, cluster: Cluster, cluster_index: int, rank: int) -> None:
        threads = run.launch.threads
        self.run, self.cluster, self.clocks, self.rank = run, cluster, cluster.clocks, rank
        self.index = cluster_index * run.launch.cluster + rank
        self.running = threads
        self.shared = SharedMemory(run.launch.shared_bytes, run.cell_bytes, threads)
        self.barriers: dict[int, Meeting] = {}  # those that are filling, by number
        self.tickets = np.zeros(threads, np.intp)  # the last of the cluster's meetings that each thread came to
        self.mbarriers: dict[int, TransactionBarrier] = {}
        self.wgmmas: dict[int, Wgmmas] = {}
        self.commits: dict[int, Array] = {}  # by role: the times of each thread's last commits, latest first
        self.owed = run.agents.nothing.copy()  # accesses that some thread here must see before the block exits
        self.registers: dict[int, int] = defaultdict(lambda: run.registers)
        self.free_registers = 0
        self.cycles = itertools.count(1)  # there is no time, so the counter counts how often it has been read
        self.fenced: dict[tuple[int, str], Clock] = {}  # by thread and scope: what its last fence released
        self.observed: dict[tuple[int, str], Clock] = {}  # and what its next will acquire


@dataclass(slots=True)
class InFlight:
    """The result of a `wgmma` that has not been waited for."""

    data: Array
    time: int
    op: Op


def rows_of(value: Any, rows: Rows) -> Any:
    if isinstance(value, InFlight):
        return InFlight(value.data[rows], value.time, value.op)
    return value if len(value) == 1 else value[rows]


def interleave(parts: list[Any], counts: list[int], order: Array) -> Any:
    """One value from those of several sets of threads. `order` sorts the threads, laid end to end."""
    first = parts[0]
    if flying := [part for part in parts if isinstance(part, InFlight)]:
        data = [part.data if isinstance(part, InFlight) else part for part in parts]
        return InFlight(interleave(data, counts, order), max(part.time for part in flying), flying[0].op)
    if all(len(part) == 1 and (part is first or part.tobytes() == first.tobytes()) for part in parts):
        return first
    return np.concatenate([spread(part, count) for part, count in zip(parts, counts)])[order]


class Strand:
    """Threads of a block that stand at the same place in the code, with a row of each value for each of them."""

    __slots__ = ("block", "changes", "clocks", "count", "ids", "place", "polls", "rows", "threads", "values", "whole")

    def __init__(self, block: ThreadBlock, threads: Array, values: list[Any], place: int = 0) -> None:
        self.block, self.clocks, self.threads, self.values, self.place = block, block.clocks, threads, values, place
        self.count = len(threads)
        self.ids = threads + block.rank * block.run.launch.threads  # numbered across the cluster
        self.rows = as_rows(threads)
        self.whole: bool | Array | None = None  # which threads have their whole warp here, once that was asked
        self.polls = 0  # iterations of a spin since memory last changed
        self.changes = -1

    def part(self, rows: Array, live: list[int], place: int) -> Strand:
        """Some of these threads, with the values in the slots `live`."""
        chosen = as_rows(np.flatnonzero(rows))
        values = self.values.copy()
        for slot in live:
            values[slot] = rows_of(values[slot], chosen)
        part = Strand(self.block, self.threads[chosen], values, place)
        part.polls, part.changes = self.polls, self.changes
        return part

    def joined(self, other: Strand, live: list[int]) -> Strand:
        threads = np.concatenate([self.threads, other.threads])
        order = threads.argsort()
        for slot in live:
            self.values[slot] = interleave([self.values[slot], other.values[slot]], [self.count, other.count], order)
        both = Strand(self.block, threads[order], self.values, self.place)
        both.changes, both.polls = max((self.changes, self.polls), (other.changes, other.polls))
        return both
