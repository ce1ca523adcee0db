"""The producer's pipeline: a producer role fills the rings, and the consumers wait for each slot and release it.

The producer is the kernel with all but its scalar code and its ring loads left out, so both roles meet the same loads
in the same order. It is one thread, unless it copies gathered rows: it is then a warpgroup, and keeps their indices.
Riders have a warp of their own, made in the same way.
"""

from __future__ import annotations

from dataclasses import replace

from pantile.compiler.analysis.dependence import Dependence
from pantile.compiler.analysis.views import Users, views
from pantile.compiler.options import Options
from pantile.compiler.pipeline import gathers
from pantile.compiler.pipeline.loops import loops
from pantile.compiler.pipeline.roles import add_role, consumer
from pantile.ir import limits
from pantile.ir.core import Block, Facts, Op, Type, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.dtypes import int32
from pantile.ir.flow import controls
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, clone_block, inputs, like, users
from pantile.ir.scheduled import WARPGROUP, Ring, Role, Vectors
from pantile.targets import Feature

_MOST_REGISTERS = 240  # that setmaxnreg gives a consumer
_GATHERING_REGISTERS = 56, 72  # of a producer that holds the indices and addresses of a few rows, or of more
_FEW_COPIES = 8  # of each thread, in a step
_BESIDE_SUMS = 40  # registers of a consumer whose dots only accumulate


def specialise_warps(program: Program, options: Options) -> bool:
    role, region = consumer(program)
    (body,) = region.ops[0].blocks
    if not any(map(_is_produced, body.walk())):
        return False
    fewer, more = _register_split(program, options)
    b, lanes, has_rows = Rewriter(program), options.target.warp_size, any(map(_is_gather, body.walk()))
    own = _loads_alone(program, body, riding=False)
    riders = _loads_alone(program, body, riding=True) if any(map(_is_rider, body.walk())) else None
    used = users(body)
    for owner in [op for op in region.walk() if op.blocks]:
        for block in owner.blocks:
            _consume(b, block, owner, used)
    program.body.ops[0].attrs["roles"] = (replace(role, registers=more, barrier=1),)
    threads = WARPGROUP if has_rows or (fewer and not riders) else lanes
    add_role(program, Role("producer", role.threads, threads, fewer, elected=not has_rows), own.body)
    if riders:
        idle = WARPGROUP - 2 * lanes if fewer else 0
        add_role(program, Role("rider", role.threads + lanes, lanes + idle, fewer, idle=idle), riders.body)
    remove_dead(program.body)
    for loop in loops(own) if has_rows else ():
        gathers.prefetch_indices(loop)
        remove_dead(program.body)
    return True


def _loads_alone(program: Program, body: Block, *, riding: bool) -> Program:
    """The kernel with only the copies that ride, or only the others, and what they need."""
    own = replace(program, body=clone_block(body, {}))
    unknown = Dependence(own).on_tiles
    gathers.give_own_indices(own, list(filter(_is_rider if riding else _is_gather, own.body.walk())))
    _produce(Rewriter(program), own.body, unknown, riding)
    return own


def _is_produced(op: Op) -> bool:
    return op.name == "load" and "ring" in op.attrs and op.attrs["ring"].has_producer


def _is_gather(op: Op) -> bool:
    return _is_produced(op) and isinstance(op.attrs["ring"].copy, Vectors) and not op.attrs["ring"].rides


def _is_rider(op: Op) -> bool:
    return _is_produced(op) and op.attrs["ring"].rides


def _register_split(program: Program, options: Options) -> tuple[int | None, int | None]:
    """Registers for each producer and consumer thread, where the producer's warpgroup should give its own away."""
    ops, consumers, target = list(program.body.walk()), options.threads, options.target
    threads, dots = consumers + WARPGROUP, sum(op.name == "dot" for op in ops)
    fits = consumers % WARPGROUP == 0 and 3 * WARPGROUP <= threads <= limits.THREADS - WARPGROUP
    if not (dots and fits and target.has(Feature.SETMAXNREG)):
        return None, None
    total = target.registers // threads // 8 * 8 * threads
    # One dot leaves registers to spare, and a producer in a cluster or with pieces to place needs them.
    simple = all(axis.cluster == 1 for axis in program.grid) and not any("pieces" in op.attrs for op in ops)
    least = 24 if dots > 1 and simple and not any(map(_is_rider, ops)) else 40
    if copies := [op.attrs["ring"].copy for op in ops if _is_gather(op)]:
        only_sums = all(len(op.operands) == 3 for op in ops if op.name == "dot")
        sums = sum(op.attrs["mma"].c.count for op in ops if op.name == "dot")
        has_spare = only_sums and (sums + _BESIDE_SUMS) * consumers <= total - _GATHERING_REGISTERS[1] * WARPGROUP
        least = _GATHERING_REGISTERS[has_spare and any(x.layout.count // x.width > _FEW_COPIES for x in copies)]
    more = min((total - least * WARPGROUP) // consumers // 8 * 8, _MOST_REGISTERS)
    return min((total - more * consumers) // WARPGROUP // 8 * 8, max(least, 56)), more


def advance(b: Rewriter, ring: Ring) -> list[Value]:
    slot, phase = Value(Type(int32), None, Facts(0, ring.stages - 1), "slot"), Value(Type(int32), name="phase")
    return b.define("advance", [], slot, phase, ring=ring).results


def _produce(b: Rewriter, block: Block, unknown: set[Value], riding: bool) -> None:
    """What is `unknown` to it is dropped. Loops still name such values until dead ones are removed."""
    slots: dict[Ring, list[Value]] = {}
    with b.rewriting(block) as ops:
        for op in ops:
            b.location = op.location
            if _is_produced(op):
                ring = op.attrs["ring"]
                if not ring.lead and (ring.rides == riding or ring.last_rider):
                    slots[ring] = advance(b, ring)
                    b.define("acquire", slots[ring], ring=ring, **({"riding": True} if riding else {}))
                if ring.rides == riding:
                    b.define("async_copy", [*op.operands, slots[ring.lead or ring][0]], **op.attrs)
            elif op.blocks and unknown.isdisjoint(controls(op)):
                b.keep(op)
                for inner in op.blocks:
                    _produce(b, inner, unknown, riding)
            elif not op.blocks and op.results and unknown.isdisjoint(op.results):
                b.keep(op)


def _consume(b: Rewriter, block: Block, owner: Op, used: Users) -> None:
    """A slot is held from the first read of its tile, or of one that goes with it, to the last."""
    if not (loads := [op for op in block.ops if _is_produced(op)]):
        return
    names = {op: {view for view, _ in views(op.result, used)} for op in loads}
    yielded = set().union(*names.values()).intersection(block.yields)
    reads = [*(inputs(op) for op in block.ops), set(block.yields)]
    waits: dict[int, list[Op]] = {}
    releases: dict[int, list[Op]] = {}
    fenced: set[Op] = set()
    for lead in (op for op in loads if not op.attrs["ring"].lead):
        group = [op for op in loads if op is lead or op.attrs["ring"].lead is lead.attrs["ring"]]
        firsts, lasts = zip(*(_span(block, op, names[op], reads) for op in group))
        waits.setdefault(min(firsts), []).append(lead)
        if _is_gather(lead) and any(_feeds_async_dot(names[op], used) for op in group):
            fenced.add(lead)
        releases.setdefault(max(lasts), []).append(lead)
    slots: dict[Op | Ring, list[Value]] = {}
    with b.rewriting(block) as ops:
        for position, op in enumerate([*ops, None]):
            for load in waits.get(position, ()):
                b.location = load.location
                fence = {"fence": True} if load in fenced else {}
                b.define("wait", slots[load], ring=load.attrs["ring"], **fence)
            if op in names:
                b.location, ring = op.location, op.attrs["ring"]
                if not ring.lead:
                    slots[op] = slots[ring] = advance(b, ring)
                b.define("slot_tile", slots[ring.lead or ring][:1], op.result, ring=ring)
            elif op:
                b.keep(op)
            else:  # a tile that leaves the block is read before its slot goes
                for i, place in enumerate(owner.results, len(block.yields) - len(owner.results)):
                    if (x := block.yields[i]) in yielded:
                        block.yields[i] = b.define("convert_layout", [x], like(x, place.type.layout)).result
            for load in releases.get(position, ()):
                b.define("release", slots[load][:1], rings=(load.attrs["ring"],))


def _feeds_async_dot(names: set[Value], used: Users) -> bool:
    readers = (user for name in names for user in used[name] if isinstance(user, Op))
    return any(user.name == "dot" and user.attrs["mma"].async_instruction for user in readers)


def _span(block: Block, load: Op, names: set[Value], reads: list[set[Value]]) -> tuple[int, int]:
    """The op before which a load is waited for, and the last one to read it. The yield counts as an op."""
    start, renaming = block.ops.index(load), {view.op for view in names}
    at = [i for i, op in enumerate([*block.ops, None]) if reads[i] & names and op not in renaming]
    # A wait in the middle of a stretch of arithmetic would keep its two halves from being fused and interleaved.
    dots = [i + 1 for i, op in enumerate(block.ops[start : at[0] + 1], start) if op.name == "dot"]
    return min([at[0], *dots[-1:]]), at[-1]
