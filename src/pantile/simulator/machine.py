"""Starts blocks, and takes their warpgroups in a seeded order until all have finished or none can move."""

from __future__ import annotations

import io
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np

from pantile.ir.errors import CheckError, Location
from pantile.ir.program import Arguments, Program
from pantile.simulator import tensors
from pantile.simulator.arrays import Array, name_threads
from pantile.simulator.clocks import Clock, join
from pantile.simulator.code import Code
from pantile.simulator.costs import Costs
from pantile.simulator.errors import SimulationError
from pantile.simulator.races import Access, Shadow
from pantile.simulator.state import MULTIPROCESSORS, Cluster, Run, Strand, ThreadBlock, World
from pantile.targets import Feature, Target

Group = list[Strand]
"""Threads that start together. They split where they diverge and join again when they reach the same place."""

_NEEDS = {
    "load_matrix": Feature.LOAD_MATRIX,
    "store_matrix": Feature.STORE_MATRIX,
    "setmaxnreg": Feature.SETMAXNREG,
    "cluster_barrier": Feature.CLUSTERS,
    "load_cluster": Feature.CLUSTERS,
    "store_async": Feature.CLUSTERS,
    "pdl_wait": Feature.PDL,
    "prefetch_global": Feature.L2_PREFETCH,
}
_INSTRUCTIONS = {"copy_async": "cp.async", "tma_load": "TMA", "tma_store": "TMA", "wgmma": "wgmma"}
_MOST_THREADS = 1024
_IDLE, _STUCK = 2, 1000  # iterations of a spin, with memory unchanged, after which it gives way; and gives up
_LAST_MOMENT = 1 << 60
_SPECIALISED = {"wgmma", "wgmma_wait", "setmaxnreg", "mbarrier_wait", "barrier_arrive"}


def run(
    program: Program,
    target: Target,
    arguments: Arguments,
    *,
    seed: int = 0,
    bank_conflicts: Counter[Location | None] | None = None,
) -> None:
    """Runs a lowered program, writing to the arrays in `arguments`.

    Args:
        seed: Chooses the order in which warpgroups run, copies finish and atomics land.
        bank_conflicts: If given, gains for each line the extra passes that its shared accesses take.

    Raises:
        SimulationError: The program did something undefined, or hung.
        CheckError: It failed a check, and then ran to its end.
    """
    only = Run(program, target, arguments, World(seed))
    only.conflicts = bank_conflicts
    _finish(only.world, [[only]], ())


def run_together(
    streams: Sequence[Sequence[tuple[Program, Arguments]]], target: Target, *, seed: int = 0, late: Collection[int] = ()
) -> None:
    """Runs a stream of launches on each of several GPUs at once, which may share arrays. All have one size of block.

    The GPUs numbered in `late` start each launch only when no other can go on.
    """
    world = World(seed)
    runs = [[Run(program, target, given, world, gpu) for program, given in each] for gpu, each in enumerate(streams)]
    _finish(world, runs, late)


def sample(
    program: Program,
    target: Target,
    arguments: Arguments,
    costs: defaultdict[Location | None, Costs],
    patience: float,
    clusters: Sequence[int] = (),
) -> tuple[int, bool]:
    """Runs some clusters of a launch of any size, by default the first and the middle one, and counts their `costs`.

    A persistent block runs its loop once, nothing is printed, and races in global memory are not looked for.
    It gives how many blocks ran, and whether they finished within `patience` seconds of CPU time.
    """
    run = Run(program, target, arguments, World(0))
    run.costs, run.blocks = costs, program.blocks(arguments.sizes)
    for tensor in run.tensors.values():
        tensor.shadow = _Unwatched(0, private=False) if tensor.written else None
    chosen = clusters or sorted({0, run.blocks // run.launch.cluster // 2})
    with np.errstate(all="ignore"), redirect_stdout(io.StringIO()):
        machine = _Machine(run, {}, chosen)
        deadline = time.thread_time() + patience
        while not machine.is_done and time.thread_time() < deadline:
            if not (machine.advance() or machine.insist()):
                raise machine.deadlock()
    return len(chosen) * run.launch.cluster, machine.is_done


class _Unwatched(Shadow):
    """Keeps no record, which for a large tensor would take many times its memory."""

    def read(self, *_: Any, **__: Any) -> None:
        pass

    def update(self, *_: Any) -> None:
        pass

    def write(self, access: Access, cells: Array, name: str, memory: Array, places: Array, data: Array) -> None:
        memory[places] = data


def _finish(world: World, streams: list[list[Run]], late: Collection[int]) -> None:
    tensors.watch(tensor for stream in streams for each in stream for tensor in each.tensors.values())
    waiting = [[each for each in stream if each.blocks] for stream in streams]
    running: dict[int, _Machine] = {}
    seen: list[Clock] = [{} for _ in streams]  # by all that each stream has finished

    def start(chosen: Iterable[int]) -> bool:
        ready = [gpu for gpu in chosen if gpu not in running and waiting[gpu]]
        running.update({gpu: _Machine(waiting[gpu].pop(0), seen[gpu]) for gpu in ready})
        return bool(ready)

    with np.errstate(all="ignore"):
        while running or any(waiting):
            start(gpu for gpu in range(len(streams)) if gpu not in late)
            order = [*running.values()]
            if len(order) > 1:
                world.random.shuffle(order)
            if not (any(each.advance() for each in order) or start(late) or any(each.insist() for each in order)):
                raise order[0].deadlock()
            for gpu in [gpu for gpu, machine in running.items() if machine.is_done]:
                seen[gpu] = running.pop(gpu).seen
    if world.failed is not None:
        raise CheckError(world.failed.attrs["message"], world.failed.location)


def _check_launch(run: Run) -> None:
    launch, most = run.launch, run.target.shared_bytes
    for wrong, message in (
        (not 0 < launch.threads <= _MOST_THREADS, f"a block has 1 to {_MOST_THREADS} threads, not {launch.threads}"),
        (launch.shared_bytes > most, f"a block has at most {most} bytes of shared memory, not {launch.shared_bytes}"),
        (run.blocks % launch.cluster, f"{run.blocks} blocks do not make whole clusters of {launch.cluster}"),
    ):
        if wrong:
            raise SimulationError("illegal", message, run.program.location)
    instructions = {None, *run.target.instructions}
    for op in run.ops:
        instruction = op.attrs.get("instruction", _INSTRUCTIONS.get(op.name))
        if instruction not in instructions or not run.target.has(_NEEDS.get(op.name, Feature.NONE)):
            raise SimulationError("illegal", f"{run.target} has no {op.attrs.get('instruction', op.name)}", op.location)


class _Machine:
    """One launch as it runs. Its threads start having seen `before`."""

    def __init__(self, run: Run, before: Clock, clusters: Iterable[int] | None = None) -> None:
        self.run, self._before, self.seen = run, before, before
        with self._naming():
            _check_launch(run)
            self._code = Code(run)
        self._groups: list[Group] = []
        self._unstarted = iter(clusters or range(run.blocks // run.launch.cluster))
        # Where warpgroups have no roles of their own, a whole block takes a step for the price of one of them.
        self._width = run.warpgroup if run.names & _SPECIALISED else run.launch.threads
        for _ in range(MULTIPROCESSORS):
            self._start_cluster()

    @property
    def is_done(self) -> bool:
        return not self._groups

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except SimulationError as error:
            raise self._named(error) from None

    def _named(self, error: SimulationError) -> SimulationError:
        name = self.run.program.name + f" on GPU {self.run.device}" * (self.run.device is not None)
        return SimulationError(error.kind, f"{name}: {error.message}", error.location, error.other)

    def advance(self) -> bool:
        """Says whether anything could be done."""
        run, random = self.run, self.run.random
        order = random.sample(self._groups, len(self._groups))
        early = run.late and random.random() < 0.1
        with self._naming():
            if not early and any(self._turn(group, _IDLE) for group in order):
                return True
            if not run.late:
                return False
            run.late.pop(random.randrange(len(run.late)))()
        return True

    def insist(self) -> bool:
        """When nothing else can be done, time passes for those that watch it, and spins go on for a while."""
        world = self.run.world
        if "clock" in self.run.names and world.nanoseconds < _LAST_MOMENT:
            world.nanoseconds, world.changes = 4 * world.nanoseconds + 10**6, world.changes + 1
            return True
        with self._naming():
            return any(self._turn(group, _STUCK) for group in self.run.random.sample(self._groups, len(self._groups)))

    def _start_cluster(self) -> None:
        index = next(self._unstarted, None)
        if index is not None:
            threads, cluster = np.arange(self.run.launch.threads), Cluster(self.run, index)
            if self._before:
                cluster.clocks.acquire(np.arange(self.run.agents.threads), self._before)
            for block in cluster.blocks:
                for first in range(0, len(threads), self._width):
                    self._groups.append([Strand(block, threads[first : first + self._width], self._code.values.copy())])

    def _turn(self, group: Group, patience: int) -> bool:
        """Runs some segments, and says whether any could be run."""
        block = group[0].block
        try:
            for moves in range(self.run.random.randint(1, 16)):
                if not self._move(group, patience):
                    return moves > 0
                if not group:
                    self._groups.remove(group)
                    if not block.running:
                        self._retire(block)
                    break
        except SimulationError as error:
            error.message = f"block {block.index}: {error.message}"
            raise
        return True

    def _move(self, group: Group, patience: int) -> bool:
        """Runs a segment of the strand that is furthest behind, so that strands meet again after a branch."""
        for strand in group:
            if strand.polls >= patience and strand.changes == self.run.world.changes:
                continue
            segment = self._code.segments[strand.place]
            ready = segment.gate is None or segment.gate.ready(strand, *[strand.values[s] for s in segment.operands])
            if ready is False or not (ready is True or ready.any()):
                continue
            group.remove(strand)
            if ready is not True and not ready.all():
                live = self._code.live(strand.place)
                group.append(strand.part(~ready, live, strand.place))
                strand = strand.part(ready, live, strand.place)
            self._step(group, strand)
            group.sort(key=lambda each: each.place)
            return True
        return False

    def _step(self, group: Group, strand: Strand) -> None:
        segment = self._code.segments[strand.place]
        for step in segment.steps:
            step(strand)
        strand.place = segment.target
        parts = [strand]
        if segment.condition is not None:
            taken = strand.values[segment.condition]
            count = np.count_nonzero(taken)
            if not count:
                strand.place = segment.otherwise
            elif count < len(taken):
                ways = (taken, segment.target), (~taken, segment.otherwise)
                parts = [strand.part(rows, self._code.live(place), place) for rows, place in ways]
        for part in parts:
            if segment.spin is not None:
                in_vain = part.place == segment.target and part.changes == self.run.world.changes
                part.polls, part.changes = part.polls + 1 if in_vain else 0, self.run.world.changes
            if part.place == len(self._code.segments):
                part.block.running -= part.count
                continue
            twin = next((other for other in group if other.place == part.place), None)
            if twin is not None:
                group.remove(twin)
                part = twin.joined(part, self._code.live(part.place))
            group.append(part)

    def _retire(self, block: ThreadBlock) -> None:
        if block.owed.any():
            threads = self.run.launch.threads
            seen = block.clocks.release(np.arange(threads) + block.rank * threads)[block.clocks.cluster]
            if (late := block.owed > seen).any():
                op = self.run.agents.history[block.owed[late].min()]
                why = "nothing has waited for it"
                if op.name in ("mbarrier_arrive", "cluster_arrive") or op.attrs.get("multicast"):
                    why = "a block must outlive what its cluster sends it"
                elif op.name == "load_cluster":
                    why = "a block must outlive its cluster's reads of its shared memory"
                raise SimulationError("exit", f"the block can exit before this {op.name} is done: {why}", op.location)
        if not any(peer.running for peer in block.cluster.blocks):
            if self.run.device is not None:
                self.seen = join(self.seen, block.clocks.release(np.arange(self.run.agents.threads)))
            self._start_cluster()

    def deadlock(self) -> SimulationError:
        lines, locations = [], []
        strands = [strand for group in self._groups for strand in group]
        for strand in strands:
            segment = self._code.segments[strand.place]
            if strand.polls >= _STUCK and strand.changes == self.run.world.changes:
                op = next(later.spin for later in self._code.segments[strand.place :] if later.spin)
                why = "spinning on memory that no running block changes"
            else:
                assert segment.gate is not None and segment.op is not None
                op, operands = segment.op, [strand.values[slot] for slot in segment.operands]
                why = f"{op.name} waits for {segment.gate.awaited(strand, *operands)}"
            lines.append(f"  block {strand.block.index}, {name_threads(strand.threads)} at {op.location}: {why}")
            locations.append(op.location)
        return self._named(SimulationError("deadlock", "no thread can go on\n" + "\n".join(lines), locations[0]))
