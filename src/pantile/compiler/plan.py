"""Runs the tile-level passes, and holds what they decide for lowering."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from pantile.compiler.layout import assignment as layouts
from pantile.compiler.mma import hoisting, operands
from pantile.compiler.mma import selection as products
from pantile.compiler.mma.selection import GROUP
from pantile.compiler.pipeline import cp_async as streams
from pantile.compiler.pipeline import overlap, prefetch, rings
from pantile.compiler.rewrite import clone, remove_dead
from pantile.compiler.tile import masks, swap_operands, widening
from pantile.ir import limits
from pantile.ir.core import Op, Value
from pantile.ir.errors import CompileError
from pantile.ir.layout import Layout
from pantile.ir.program import Program
from pantile.ir.schedule import Schedule
from pantile.targets import Feature, Target

MAX_THREADS = 1024
_MOST_REGISTERS = 240  # that a computing thread is given when registers change hands


@dataclass
class Plan:
    program: Program
    schedule: Schedule
    target: Target
    threads: int  # that compute
    products: dict[Op, products.Product]
    rings: dict[Op, rings.Ring]
    streams: dict[Op, streams.Stream]
    layouts: dict[Value, Layout]
    on_demand: set[Value]
    held: dict[Op, Layout] = field(default_factory=dict)

    @property
    def cluster(self) -> int:
        return max((axis.cluster for axis in self.program.grid), default=1)

    @property
    def register_split(self) -> tuple[int, int] | None:
        """Registers for each loading and computing thread, where the loading warps should give theirs away."""
        threads = self.threads + GROUP
        wanted = self.rings and self.products and self.target.has(Feature.SETMAXNREG)
        if not wanted or self.threads % GROUP or not 3 * GROUP <= threads <= MAX_THREADS - GROUP:
            return None
        total = self.target.registers // threads // 8 * 8 * threads
        # One product leaves registers to spare, and a loading warp in a cluster or with pieces to place needs them.
        simple = self.cluster == 1 and not any("pieces" in op.attrs for op in self.rings)
        least = 24 if len(self.products) > 1 and simple else 40
        computing = min((total - least * GROUP) // self.threads // 8 * 8, _MOST_REGISTERS)
        return min((total - computing * self.threads) // GROUP // 8 * 8, 56), computing


def make(traced: Program, schedule: Schedule, target: Target) -> Plan:
    program = clone(traced)
    warps, warp = schedule.warps or 4, target.warp_size
    loader = bool(schedule.loader) and target.has_tma
    if (warps + loader) * warp > MAX_THREADS:
        raise CompileError(f"Schedule: warps={warps} is more than a block of {target} can have", program.location)
    if schedule.balance not in (None, *(axis.dim for axis in program.grid)):
        raise CompileError(f"Schedule: balance names {schedule.balance!r}, not a grid dimension", program.location)
    for name, count, most in (("stages", schedule.stages, limits.STAGES), ("group", schedule.group, limits.GROUP)):
        if (count or 1) > most:
            raise CompileError(f"Schedule: {name}={count} is more than the limit of {most}", program.location)
    _check_operands(program, target)
    masks.apply(program)
    widening.apply(program, target)
    remove_dead(program.body)
    if schedule.overlap and loader and target.has_async_mma:
        overlap.apply(program)
        remove_dead(program.body)
    swap_operands.apply(program, warps, target)
    chosen = products.choose(program, warps, target)
    _set_cluster(program, schedule, loader and target.has(Feature.CLUSTERS))
    ringed = rings.choose(program, schedule, chosen) if loader else {}
    remove_dead(program.body)
    if not any(ring.boxes.rank_step for ring in ringed.values()):
        program.grid = list(traced.grid)
    streamed = {}
    if (schedule.stages or 1) > 1:
        if target.has_cp_async:
            streamed = streams.choose(program, chosen, ringed, warps * warp, warp)
        prefetch.apply(program, {*ringed, *streamed})
        remove_dead(program.body)
    in_shared = {op: how.tile for found in (ringed, streamed) for op, how in found.items()}
    free = layouts.on_demand(program, in_shared)
    assigned = layouts.assign(program, chosen, free, warps * warp, warp)
    _check_sizes(program, assigned, free)
    operands.place(program, chosen, in_shared, assigned, free, warps * warp, target)
    remove_dead(program.body)
    plan = Plan(program, schedule, target, warps * warp, chosen, ringed, streamed, assigned, free)
    if split := plan.register_split:
        plan.held = hoisting.choose(program, chosen, assigned, split[1])
    return plan


def _set_cluster(program: Program, schedule: Schedule, usable: bool) -> None:
    for dim, size in schedule.cluster.items():
        found = [i for i, axis in enumerate(program.grid) if axis.dim == dim]
        if not found:
            raise CompileError(f"Schedule: cluster names {dim!r}, which is not a grid dimension", program.location)
        # A program past the last tile has an empty span. An index or a ragged group has no such form.
        if usable and program.grid[found[0]].tile > 1 and program.grid[found[0]].extra is None:
            program.grid[found[0]] = replace(program.grid[found[0]], cluster=size)


def _check_operands(program: Program, target: Target) -> None:
    """Refuses, before any work is done on it, an operand that neither shared memory nor the registers could hold."""
    room = max(target.shared_bytes, 4 * target.registers)
    for op in program.body.walk():
        for value in op.operands[:2] if op.name == "dot" else ():
            if (size := value.type.count * value.dtype.bytes) > room:
                raise CompileError(
                    f"a {list(value.shape)} operand takes {size} bytes, and {target} has {target.shared_bytes} of "
                    "shared memory: use smaller tiles, or step over the dimension",
                    op.location,
                )


def _check_sizes(program: Program, assigned: dict[Value, Layout], free: set[Value]) -> None:
    for op in program.body.walk():
        for value in (*op.results, *op.operands):
            if (value not in free or op.name in ("store", "reduce")) and assigned[value].count > limits.ELEMENTS:
                raise CompileError(
                    f"a {list(value.shape)} tile gives each thread {assigned[value].count} elements, and the limit is "
                    f"{limits.ELEMENTS}: use smaller tiles or more warps, or step over the dimension",
                    op.location,
                )
