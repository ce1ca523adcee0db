"""Turns a planned tile program into the code of each warp role."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from pantile.compiler.lower import allocation, barriers
from pantile.compiler.lower.flight import turn_barrier
from pantile.compiler.lower.grid import Position, each_program
from pantile.compiler.lower.loader import Loader
from pantile.compiler.lower.printing import Printing
from pantile.compiler.lower.ring import RingMemory
from pantile.compiler.lower.staging import Staging
from pantile.compiler.lower.threads import Threads
from pantile.compiler.mma.selection import GROUP
from pantile.compiler.pipeline.rings import Ring
from pantile.compiler.plan import Plan
from pantile.compiler.rewrite import clone_block, remove_dead, substitute
from pantile.ir.core import Block, Value
from pantile.ir.ops import OPS
from pantile.ir.program import Launch, Program
from pantile.ir.schedule import Schedule
from pantile.targets import Feature, Target


def _blank(program: Program) -> Program:
    return replace(program, level="thread", body=Block(), notes=list(program.notes))


def _follow_previous(b: Threads) -> None:
    """PDL. The wait comes first: the next kernel, if another library's, may read older results before its own wait."""
    if b.target.has(Feature.PDL):
        b.op("pdl_wait")
        b.op("pdl_launch_dependents")


def _sink_wait(program: Program) -> None:
    """Moves a kernel's first arithmetic above the wait that it starts with, to overlap the previous kernel."""
    ops = program.body.ops
    if ops and ops[0].name == "pdl_wait":
        early = list(takewhile(lambda op: not OPS[op.name].effects or op.name == "warp_id", ops[2:]))
        ops[0].attrs["pinned"] = True
        ops[: 2 + len(early)] = *early, *ops[:2]


def tile_program(plan: Plan) -> Program:
    rings = sum(ring.stages * (ring.tile.slot_bytes + 16) + 8 for ring in set(plan.rings.values()))
    room = plan.target.shared_bytes - rings
    while True:
        staging = Staging(plan, max(room, 0))
        program = _roles(plan, staging)
        assert program.launch is not None
        excess = program.launch.shared_bytes - plan.target.shared_bytes
        if excess <= 0 or room <= 0:
            return program
        room = staging.buffer.size - excess


def _roles(plan: Plan, staging: Staging) -> Program:
    program, target, schedule = _blank(plan.program), plan.target, plan.schedule
    b = Threads(program, target, plan.threads, alone=not plan.rings)
    rings: dict[Ring, RingMemory] = {}
    for ring in dict.fromkeys(plan.rings.values()):
        rings[ring] = RingMemory(ring, plan.cluster, rings[ring.lead] if ring.lead else None)
    split = plan.register_split
    groups = plan.threads // GROUP
    turns = schedule.turns and 2 <= groups <= 4 and any(p.kind == "warpgroup" for p in plan.products.values())

    def compute() -> None:
        if split:
            b.op("setmaxnreg", count=split[1], more=True)
        b.enter()
        for memory in rings.values():
            memory.start(b)
        if turns:  # the last warpgroup gives the first its turn
            with b.when(b.apply("eq", b.div(b.warp, 4), groups - 1)):
                b.op("barrier_arrive", [turn_barrier(b, 1)], threads=2 * GROUP)
        each_program(b, schedule, lambda at: _run(Printing(b, plan, at, rings, staging, turns)))
        if turns:
            with b.when(b.apply("lt", b.warp, 4)):
                b.op("barrier", [turn_barrier(b, 0)], threads=2 * GROUP)
        staging.finish(b)

    def load() -> None:
        if split:
            b.op("setmaxnreg", count=split[0], more=False)
        with b.when(b.apply("eq", b.special("thread_id"), plan.threads)):
            for memory in rings.values():
                memory.start(b)
            each_program(b, schedule, lambda at: _run(Loader(b, plan, at, rings)))

    if rings:
        with b.when(b.apply("eq", b.special("thread_id"), plan.threads)):
            for memory in rings.values():
                memory.initialise(b)
            b.op("mbarrier_init_fence")
        b.op("cluster_barrier" if plan.cluster > 1 else "barrier")
        _follow_previous(b)
        b.branch(b.apply("lt", b.special("warp_id"), plan.threads // target.warp_size), compute, load)
        if plan.cluster > 1:
            b.op("cluster_barrier")  # a block must outlive the arrivals that its neighbours send it
    else:
        _follow_previous(b)
        compute()
    remove_dead(program.body)
    _sink_wait(program)
    shared_bytes = allocation.allocate(program.body, b.scratch)
    barriers.insert(program, b.scratch, b.self_ordered, b.barrier_ops)
    # Unless told, ptxas spills to make room for blocks that shared memory rules out. wgmma's kernels are tuned untold.
    alone = 2 * shared_bytes > target.shared_bytes and not target.has_async_mma
    program.launch = Launch(
        threads=plan.threads + (GROUP if split else target.warp_size if rings else 0),
        shared_bytes=shared_bytes,
        cluster=plan.cluster,
        persistent=bool(schedule.persistent),
        min_blocks=1 if split or alone else 0,
        tensor_maps=tuple(b.maps),
        dependent=target.has(Feature.PDL),
    )
    return program


def _run(role: Printing | Loader) -> None:
    role.block(role.plan.program.body, ())


def thread_program(traced: Program, schedule: Schedule, target: Target) -> Program:
    """A kernel written at the thread level needs only its place in the grid, and its shared memory laid out."""
    assert traced.threads is not None
    program = _blank(traced)
    b = Threads(program, target, traced.threads)

    def run(position: Position) -> None:
        body = clone_block(traced.body, {})
        places: dict[Value, Value] = {
            op.result: position.indices[op.attrs["axis"]] for op in body.walk() if op.name == "program_index"
        }
        substitute(body, places)
        for op in (op for op in body.walk() if op.name == "print"):
            op.operands[:0] = [*position.indices, b.special("thread_id")]
            op.attrs["message"] = op.attrs["message"].headed(traced)
        b.block.ops += body.ops

    _follow_previous(b)
    each_program(b, replace(schedule, persistent=False), run)
    remove_dead(program.body)
    _sink_wait(program)
    shared_bytes = allocation.allocate(program.body, ())
    program.launch = Launch(traced.threads, shared_bytes, dependent=target.has(Feature.PDL))
    return program
