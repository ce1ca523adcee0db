"""Lowers whole kernels, their roles and their control flow."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import takewhile

from pantile.compiler import allocation
from pantile.compiler.analysis.footprint import peak_registers
from pantile.compiler.analysis.ownership import owned_by_threads
from pantile.compiler.lower import (  # noqa: F401
    assembly,
    atomics,
    barriers,
    batched,
    functions,
    gathers,
    memory,
    mending,
    mma,
    partials,
    printing,
    reduce,
    rings,
    scans,
    shards,
    sorts,
    stores,
    taps,
    tiles,
)
from pantile.compiler.lower.grid import Position, each_program
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.threads import Threads
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.errors import CompileError
from pantile.ir.ops import OPS
from pantile.ir.program import Launch, Program
from pantile.ir.rewrite import clone_block, substitute
from pantile.ir.schedule import Schedule
from pantile.ir.scheduled import WARPGROUP, Role
from pantile.targets import TARGETS, Feature, Target

_FEW = 4  # accesses of a thread
_CROWDED = 192  # registers that tiles take


def lower_kernel(scheduled: Program, target: Target) -> Program:
    assert scheduled.launch is not None
    b = _builder(scheduled, target)
    b.is_streaming = not any(op.name.endswith("dot") for op in scheduled.body.walk())
    b.is_sharded = any(op.name == "cluster_reduce" for op in scheduled.body.walk())
    Scope(b).block(scheduled.body)
    program = _finish(b)
    for role, block in b.regions.items():
        barriers.insert(program, block, role, owned_by_threads(scheduled, role.threads))
    program.launch = replace(scheduled.launch, tensor_maps=tuple(b.maps))
    return program


def launch_thread_kernel(traced: Program, schedule: Schedule, target: Target) -> Program:
    """A kernel written at the thread level needs only its place in the grid, and its shared memory laid out."""
    assert traced.threads is not None
    _check_instructions(traced, target)
    b = _builder(traced, target)

    def run(position: Position) -> None:
        body = clone_block(traced.body, {})
        places = {op.result: position.indices[op.attrs["axis"]] for op in body.walk() if op.name == "program_index"}
        substitute(body, places)
        for op in (op for op in body.walk() if op.name == "print"):
            op.operands[:0] = [*position.indices, b.special("thread_id")]
            op.attrs["message"] = op.attrs["message"].headed(traced)
        for op in (op for op in body.walk() if "map" in op.attrs):
            op.attrs["map"] = b.map_number(op.attrs["map"])
        b.block.ops += body.ops

    _follow_previous(b)
    each_program(b, run, group=schedule.group or 1)
    program = _finish(b)
    shared_bytes, dependent = allocation.allocate(program.body), target.has(Feature.PDL)
    program.launch = Launch(traced.threads, shared_bytes, tensor_maps=tuple(b.maps), dependent=dependent)
    return program


def _check_instructions(traced: Program, target: Target) -> None:
    """Chips have mbarriers that count bytes, and the proxy fence, where they have TMA."""
    for op in traced.body.walk():
        family = op.name.partition("_")[0]
        needed = "wgmma" if family == "wgmma" else "TMA" if family in ("tma", "mbarrier", "proxy") else None
        if needed and needed not in target.instructions:
            having = ", ".join(name for name, each in TARGETS.items() if needed in each.instructions)
            what = {"mbarrier": "mbarriers of this kind", "proxy": "proxy fence"}.get(family, needed)
            raise CompileError(f"{target} has no {what}: that needs {having}", op.location)


def _builder(program: Program, target: Target) -> Threads:
    return Threads(replace(program, level="thread", body=Block(), launch=None, notes=list(program.notes)), target)


def _follow_previous(b: Threads) -> None:
    """PDL. The wait comes first: the next kernel, if another library's, may read older results before its own wait."""
    if b.target.has(Feature.PDL):
        b.op("pdl_wait")
        b.op("pdl_launch_dependents")


def _finish(b: Threads) -> Program:
    """A kernel's first arithmetic moves above the PDL wait that it starts with, to overlap the previous kernel."""
    remove_dead(b.program.body)
    ops = b.program.body.ops
    if ops and ops[0].name == "pdl_wait":
        early = list(takewhile(lambda op: not OPS[op.name].effects or op.name == "warp_id", ops[2:]))
        late = _held_back(early) if b.is_streaming else []
        ops[0].attrs["pinned"] = True
        ops[: 2 + len(early)] = *(op for op in early if op not in late), *ops[:2], *late
    return b.program


def _held_back(ops: Sequence[Op]) -> list[Op]:
    """The addresses and masks of many accesses, and all that follows from them. They would wait in registers."""
    late: list[Op] = []
    for op in ops:
        if op.blocks or any(x.type.count > _FEW for x in op.results) or any(x.op in late for x in op.operands):
            late.append(op)
    return late


@rule("roles")
def _roles(s: Scope, op: Op) -> None:
    b, roles = s.b, op.attrs["roles"]
    used = dict.fromkeys(ring for block in op.blocks for ring in rings.filled(block))
    syncs = [each for each in op.blocks[0].walk() if each.name == "cluster_sync"]
    reductions = [each for each in op.blocks[0].walk() if each.name == "cluster_reduce"]
    clustered = bool(syncs) or any(ring.storage.buffer.space == "cluster" for ring in used)

    def run(first: int) -> None:
        role, is_last = roles[first], first + 1 == len(roles)
        shares = not is_last and roles[first + 1].first % WARPGROUP  # all of a warpgroup runs the same setmaxnreg

        def own() -> None:
            if not shares:
                _set_registers(b, role, roles)
            _role(s, role, op.blocks[first])

        if shares:
            _set_registers(b, role, roles)
        if is_last:
            own()
        else:
            mine = b.apply("lt", b.special("warp_id"), roles[first + 1].first // b.target.warp_size)
            b.branch(mine, own, lambda: run(first + 1))

    if used or reductions or (syncs and len(roles) > 1):
        with b.when(b.apply("eq", b.special("thread_id"), roles[-1].first)):
            for ring in used:
                rings.initialise(b, ring)
            for buffer in stores.handovers(op.blocks[0]):
                stores.initialise(b, buffer)
            for sync in syncs:
                partials.initialise(b, sync)
            for each in reductions:
                shards.initialise(b, each)
            b.op("mbarrier_init_fence")
        if clustered or reductions:
            b.op("cluster_barrier", orders="nothing")
        else:
            b.op("barrier")
    _follow_previous(b)
    run(0)
    if clustered:  # a block must outlive its peers' arrivals and reads
        b.op("cluster_barrier", orders="reads" if syncs else "all")


def _set_registers(b: Threads, role: Role, roles: Sequence[Role]) -> None:
    if role.registers and role.first % WARPGROUP == 0:
        at_entry = b.target.registers // sum(each.threads for each in roles) // 8 * 8
        b.op("setmaxnreg", count=role.registers, more=role.registers >= at_entry)


def _role(s: Scope, role: Role, region: Block) -> None:
    b, lanes = s.b, s.b.target.warp_size
    runs = b.elected(b.apply("eq", b.special("warp_id"), role.first // lanes)) if role.elected else b.constant(True)
    if role.idle:
        role = replace(role, threads=role.threads - role.idle, idle=0)
        runs = b.apply("lt", b.special("warp_id"), (role.first + role.threads) // lanes)
    with b.when(runs):
        if not role.elected:
            b.enter(role)
        advanced = dict.fromkeys(op.attrs["ring"] for op in region.walk() if op.name == "advance")
        cursors = {ring: (b.variable(0, ring.stages - 1), b.variable(0, 1)) for ring in advanced}
        leader = b.constant(True) if role.elected else b.apply("eq", b.thread, 0)
        repeated = (op for op in region.walk() if op.name == "cluster_reduce" and op.attrs["slots"] > 1)
        turns = {op: b.variable(0, 3) for op in repeated}
        doubled = (x for op in region.walk() for x in allocation.buffers_of(op) if x.doubled)
        toggles = {buffer: b.variable(0, 1) for buffer in dict.fromkeys(doubled)}
        toggles |= {buffer: b.variable(0, 3) for buffer in stores.handovers(region)}
        replace(s, cursors=cursors, turns=turns, toggles=toggles, leader=leader).block(region)
        rings.drain(b, region)


@rule("programs")
def _programs(s: Scope, op: Op) -> None:
    each_program(s.b, lambda position: replace(s, position=position).block(op.blocks[0]), **op.attrs)


@rule("program_index")
def _program_index(s: Scope, op: Op) -> Value:
    return s.position.indices[int(op.attrs["axis"])]


@rule("constant")
def _constant(s: Scope, op: Op) -> Value:
    return s.b.constant(op.attrs["value"], op.result.dtype)


@rule("size", "argument")
def _parameter(s: Scope, op: Op) -> Value:
    return s.b.value(op.name, (), op.result.type, **op.attrs)


@rule("if")
def _if(s: Scope, op: Op, condition: Value) -> list[Value]:
    return s.b.branch(condition, lambda: s.block(op.blocks[0]), lambda: s.block(op.blocks[1]))


@rule("for")
def _for(s: Scope, op: Op, count: Value, *initial: Value) -> list[Value]:
    def step(*params: Value) -> list[Value]:
        with s.b.renumbered() if _is_crowded(s.b, op) else nullcontext():
            return s.block(op.blocks[0], *params)

    return s.b.loop(count, initial, step)


def _is_crowded(b: Threads, loop: Op) -> bool:
    """Whether it is the outer of two pipelined loops, with no registers to hold its masks and addresses throughout."""
    (body,) = loop.blocks
    nests = loop.attrs.get("pipelined") and any(op.attrs.get("pipelined") for op in body.walk())
    return bool(nests) and peak_registers(body) > _CROWDED


@rule("while")
def _while(s: Scope, op: Op, condition: Value, *initial: Value) -> list[Value]:
    with s.b.inside(Block([Value(value.type) for value in initial])) as block:
        block.yields = s.block(op.blocks[0], *block.params)
    return s.b.op("while", [condition, *initial], [value.type for value in initial], [block]).results
