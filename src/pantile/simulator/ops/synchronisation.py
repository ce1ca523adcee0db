"""Barriers of every kind, and the other ops that make threads wait for each other."""

from __future__ import annotations

from functools import partial

import numpy as np

from pantile.ir.core import Op
from pantile.simulator.arrays import EVERY, Array, distinct, spread
from pantile.simulator.barriers import Meeting, TransactionBarrier
from pantile.simulator.clocks import Clock, join
from pantile.simulator.errors import SimulationError
from pantile.simulator.ops.table import WHOLE_WARPGROUP, WHOLE_WARPS, Action, Gate, Stages, agreed, means
from pantile.simulator.state import Cluster, Run, Strand, ThreadBlock


def _open(cluster: Cluster, name: str, expected: int) -> Meeting:
    cluster.meetings.append(Meeting(name, len(cluster.meetings), expected))
    return cluster.meetings[-1]


def _is_met(strand: Strand, *_: Array) -> bool | Array:
    meetings, tickets = strand.block.cluster.meetings, strand.block.tickets[strand.rows]
    met = [(ticket, meetings[ticket].arrived == meetings[ticket].expected) for ticket, _ in distinct(tickets)]
    return met[0][1] if len(met) == 1 else np.isin(tickets, [ticket for ticket, done in met if done])


def _unmet(strand: Strand, *_: Array) -> str:
    meeting = strand.block.cluster.meetings[strand.block.tickets[strand.threads[0]]]
    return f"{meeting.name}, which {meeting.arrived} of {meeting.expected} threads have reached"


def _depart(strand: Strand, *_: Array) -> None:
    for ticket, rows in distinct(strand.block.tickets[strand.rows]):
        strand.clocks.acquire(strand.ids[rows], strand.block.cluster.meetings[ticket].clock)


_MET = Gate(_is_met, _unmet)


@means("barrier", "barrier_arrive", waits=True)
def _barrier(run: Run, op: Op) -> Stages:
    warp = run.warp
    expected = op.attrs["threads"] if op.operands else -(-run.launch.threads // warp) * warp
    if expected % warp:
        raise SimulationError("illegal", f"a barrier counts whole warps, not {expected} threads", op.location)

    def attend(block: ThreadBlock, number: int, threads: Array, ids: Array) -> None:
        while len(threads):
            if number not in block.barriers:
                block.barriers[number] = _open(block.cluster, f"barrier {number}", expected)
            meeting = block.barriers[number]
            room = meeting.expected - meeting.arrived
            warps = set((threads[:room:warp] // warp).tolist())
            if meeting.expected != expected:
                message = f"barrier {number} is given both {meeting.expected} and {expected} threads"
                raise SimulationError("illegal", message, op.location)
            if twice := warps & meeting.warps:
                message = f"warp {min(twice)} comes to barrier {number} again before it has opened"
                raise SimulationError("illegal", message, op.location)
            meeting.warps |= warps
            meeting.arrived += warp * len(warps)
            meeting.clock = join(meeting.clock, block.clocks.release(ids[:room]))
            block.tickets[threads[:room]] = meeting.ticket
            threads, ids = threads[room:], ids[room:]
            if meeting.arrived == expected:
                del block.barriers[number]
                if number == 0 and run.launch.cluster == 1:
                    block.shared.shadow.forget_before(run.agents.threads)

    def arrive(strand: Strand, numbers: Array | None = None) -> None:
        for number, rows in [(0, EVERY)] if numbers is None else distinct(numbers):
            if numbers is not None and not 1 <= number <= 15:
                raise SimulationError("illegal", f"barriers are numbered 1 to 15, got {number}", op.location)
            if numbers is not None and rows is not EVERY:
                for first in range(0, strand.count, warp):
                    agreed(op, numbers[first : first + warp], "the barrier's number within a warp")
            attend(strand.block, number, strand.threads[rows], strand.ids[rows])

    return [WHOLE_WARPS, arrive, _MET, _depart] if op.name == "barrier" else [WHOLE_WARPS, arrive]


@means("cluster_barrier", waits=True)
def _cluster_barrier(run: Run, op: Op) -> Stages:
    def arrive(strand: Strand) -> None:
        cluster = strand.block.cluster
        meeting = cluster.meeting or _open(cluster, "the cluster's barrier", run.agents.threads)
        meeting.arrived += strand.count
        meeting.clock = join(meeting.clock, strand.clocks.release(strand.ids))
        strand.block.tickets[strand.rows] = meeting.ticket
        cluster.meeting = meeting if meeting.arrived < meeting.expected else None

    return [arrive, _MET, _depart]


@means("warp_barrier", waits=True)
def _warp_barrier(run: Run, op: Op) -> Stages:
    def synchronise(strand: Strand) -> None:
        for first in range(0, strand.count, run.warp):
            strand.clocks.synchronise(strand.ids[first : first + run.warp])

    return [WHOLE_WARPS, synchronise]


def peer(op: Op, block: ThreadBlock, rank: int) -> ThreadBlock:
    """A block of the same cluster, which must still be running."""
    blocks = block.cluster.blocks
    if not 0 <= rank < len(blocks):
        raise SimulationError("bounds", f"{op.name} names rank {rank} of a cluster of {len(blocks)}", op.location)
    if not blocks[rank].running:
        raise SimulationError("exit", f"{op.name} reaches block {blocks[rank].index}, which has exited", op.location)
    return blocks[rank]


def mbarrier(op: Op, block: ThreadBlock, address: int, ids: Array) -> TransactionBarrier:
    """The block's mbarrier at that address, whose initialisation the threads must have seen."""
    found = block.mbarriers.get(address)
    if found is None:
        message = f"{op.name} uses address {address} of block {block.index}, where no mbarrier has been initialised"
        raise SimulationError("unwritten", message, op.location)
    if not block.clocks.all_saw(ids, found.initialiser, found.initialised):
        message = f"{op.name} races with the initialisation of the mbarrier at {address} of block {block.index}"
        raise SimulationError("race", message, op.location, found.init.location)
    return found


@means("mbarrier_init")
def _mbarrier_init(run: Run, op: Op) -> Action:
    def initialise(strand: Strand, addresses: Array) -> None:
        block = strand.block
        for address, rows in distinct(addresses):
            if address in block.mbarriers:
                message = f"the mbarrier at {address} is initialised twice"
                raise SimulationError("illegal", message, op.location, block.mbarriers[address].init.location)
            block.shared.reserve(op, address)
            thread, agent = strand.ids[rows].item(0), block.cluster.new_agent(op)
            block.mbarriers[address] = TransactionBarrier(op, address, block.clocks, thread, agent)

    return initialise


@means("mbarrier_arrive", "cluster_arrive", "mbarrier_expect")
def _mbarrier_arrive(run: Run, op: Op) -> Action:
    expect = op.attrs["bytes"] if op.name == "mbarrier_expect" else 0

    def arrive(strand: Strand, addresses: Array, ranks: Array | None = None) -> None:
        here = strand.block
        for rank, some in [(here.rank, EVERY)] if ranks is None else distinct(ranks):
            block, ids = peer(op, here, rank), strand.ids[some]
            if block is not here:
                block.owed[ids] = run.agents.tick(op)
            for address, rows in distinct(addresses if len(addresses) == 1 else addresses[some]):
                mbarrier(op, block, address, ids[rows]).arrive(op, ids[rows], strand.clocks.release, expect)

    return arrive


@means("mbarrier_wait", "cluster_wait", waits=True)
def _mbarrier_wait(run: Run, op: Op) -> Stages:
    def ready(strand: Strand, addresses: Array, parity: Array) -> bool | Array:
        if np.count_nonzero(parity >> 1):
            raise SimulationError("illegal", "an mbarrier's parity must be 0 or 1", op.location)
        passed = np.empty(strand.count, bool)
        for address, rows in distinct(addresses):
            found = strand.block.mbarriers.get(address) or mbarrier(op, strand.block, address, strand.ids[rows])
            if len(parity) == 1 and rows is EVERY:
                return bool(found.phases & 1 != parity.item())
            passed[rows] = spread(parity, strand.count)[rows, 0] != found.phases & 1
        return passed

    def awaited(strand: Strand, addresses: Array, parity: Array) -> str:
        return str(strand.block.mbarriers[addresses.item(0)])

    def acquire(strand: Strand, addresses: Array, parity: Array) -> None:
        for address, rows in distinct(addresses):
            ids = strand.ids[rows]
            found = mbarrier(op, strand.block, address, ids)
            strand.clocks.acquire(ids, found.clock)
            found.waits.append((op, partial(is_seen, strand.block, ids, strand.threads[rows], run.agents.tick(op))))

    def is_seen(block: ThreadBlock, ids: Array, threads: Array, time: int, clock: Clock) -> bool:
        """A wgmma that began after the wait and has finished also shows that its whole warpgroup got past."""
        seen = clock[block.clocks.cluster]
        late = set((threads[seen[ids] < time] // run.warpgroup).tolist())
        return all(group in block.wgmmas and seen[block.wgmmas[group].agent] > time for group in late)

    return [Gate(ready, awaited), acquire]


@means("setmaxnreg", waits=True)
def _setmaxnreg(run: Run, op: Op) -> Stages:
    count = op.attrs["count"]

    def growth(strand: Strand) -> int:
        held = strand.block.registers[strand.threads.item(0) // run.warpgroup]
        if count < held if op.attrs["more"] else count > held:
            way = "raise" if op.attrs["more"] else "lower"
            raise SimulationError(
                "illegal", f"a thread with {held} registers cannot {way} that to {count}", op.location
            )
        return int(count - held) * run.warpgroup

    def trade(strand: Strand) -> None:
        strand.block.free_registers -= growth(strand)
        strand.block.registers[strand.threads.item(0) // run.warpgroup] = count

    available = Gate(
        lambda strand: growth(strand) <= strand.block.free_registers,
        lambda strand: f"{growth(strand)} registers, of which the block has {strand.block.free_registers} free",
    )
    return [WHOLE_WARPGROUP, available, trade]


@means("pdl_wait")
def _pdl_wait(run: Run, op: Op) -> Action:
    return lambda strand: strand.clocks.acquire(strand.ids, strand.clocks.only(run.agents.previous, 1))


@means("proxy_fence")
def _proxy_fence(run: Run, op: Op) -> Action:
    return lambda strand: strand.clocks.fence_proxy(strand.ids)


@means("pdl_launch_dependents", "mbarrier_init_fence", "tma_prefetch")
def _hint(run: Run, op: Op) -> Action:
    """These change when things happen, or order what the barrier that must follow them orders anyway."""
    return lambda strand, *_: None
