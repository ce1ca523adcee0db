"""Chooses the loads that a producer warp makes ahead of time, and gives each a ring.

The producer runs the kernel's scalar code and control flow, and nothing else. So a load qualifies when its tensor is
only read, and neither its address nor whether it happens depends on a tile. Like loads that are only joined, one below
the other, are pieces of one load: they fill one slot, as the pages of a cache do.

TMA copies boxes. Gathered rows are copied by cp.async, if their indices are only loaded or computed from positions.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from pantile.compiler.analysis.dependence import Dependence, are_fixed
from pantile.compiler.analysis.views import Users, only_renames, views
from pantile.compiler.layout.blocked import contiguous_axis
from pantile.compiler.mma.operands import as_operand, granule, operand_uses
from pantile.compiler.options import Options
from pantile.compiler.pipeline import gathers, riders, tma
from pantile.compiler.scheduler import is_gemm
from pantile.ir.core import Block, Op
from pantile.ir.dead_code import remove_dead
from pantile.ir.flow import closure, controls
from pantile.ir.ops.tile import DOTS
from pantile.ir.program import Program
from pantile.ir.rewrite import blocks, users
from pantile.ir.scheduled import Ring, Vectors
from pantile.ir.shared_tile import SharedTile
from pantile.targets import Feature
from pantile.targets.instructions import BulkCopy


def choose_tma_rings(program: Program, options: Options) -> bool:
    """Loads that are never held at the same time share one ring."""
    schedule, copy = options.schedule, options.target.tma
    if not (copy and schedule.loader):
        return False
    dependence, used, around_of = Dependence(program), users(program.body), dict(program.body.nested())
    order = {op: position for position, op in enumerate(around_of)}
    has_dots = any(op.name in DOTS for op in order)
    cluster_axis, cluster = _cluster(program, options)
    differing = dependence.on_grid_axis(cluster_axis)  # between the blocks of a cluster
    held_until: dict[Ring, int] = {}
    copying: set[tuple[Op, ...]] = set()  # the places in which an earlier load has a pipelined ring
    stacks = {op: pieces for op in order if (pieces := _pieces(op, used, around_of, program, copy))}
    stacked = {piece for pieces in stacks.values() for piece in pieces}

    def is_pipelined(op: Op) -> bool:
        in_steps = any(outer.attrs.get("pipelined") for outer in around_of[op])
        return in_steps or bool(schedule.persistent and not has_dots)

    gathered = _gathers([op for op in order if op.name == "load" and is_pipelined(op)], program, options, dependence)
    gathered = {op: rows for op, rows in gathered.items() if dependence.on_tiles.isdisjoint(controls(*around_of[op]))}
    may_ride = schedule.lockstep and not gathered and is_gemm(program)
    scales_sums = all(len(op.operands) == 2 for op in order if op.name == "dot")  # where TMA's fence would be felt
    addressing = gathers.only_addresses(gathered, used)
    for op, around in around_of.items():
        load, *more = pieces = stacks.get(op, [op])
        if load.name != "load" or op in stacked or op in addressing or not op.result.shape:
            continue
        tensor, operands = program.tensors[load.attrs["tensor"]], operand_uses(op.result, used)
        pipelined = is_pipelined(op)
        if tensor.writable or not (operands or pipelined):
            continue
        addresses = [value for piece in pieces for value in piece.operands]
        sources = {*addresses, *controls(*around)}
        why = "it depends on a computed tile" if sources & dependence.on_tiles else tma.obstacle(load, program, copy)
        inner = contiguous_axis(load, tensor)
        would_ride = may_ride and around in copying and (why or scales_sums)
        if would_ride and (rider := riders.by_one_warp(op, program, options, dependence)):
            tile = SharedTile.plain(tensor.dtype, op.result.shape, 0)
            op.attrs["ring"] = Ring(tensor.name, tile, rider, options.threads, options.stages, pipelined=True)
            continue
        if (why and op not in gathered) or inner is None:
            if operands:
                program.notes.append((f"{tensor.name} is loaded through registers: {why}", op.location))
            continue
        tile = SharedTile.swizzled(op.result.dtype, op.result.shape, inner, granule(operands, inner))
        if not (has_dots and tile.swizzle) and op not in gathered:
            tile = replace(tma.unswizzled(load, inner, copy), shape=op.result.shape)
        ranks = 1 if more or sources & differing else cluster
        boxes = gathered.get(op) or tma.boxes(load, program, replace(tile, shape=load.result.shape), copy, ranks)
        if not boxes:
            continue
        if more:
            op.name, op.operands, op.attrs = "load", addresses, {**load.attrs, "pieces": len(pieces)}
        if boxes.ranks > 1:
            program.grid[cluster_axis] = replace(program.grid[cluster_axis], cluster=cluster)

        alike = (r for r in held_until if (r.name, r.tile, r.copy) == (tensor.name, tile, boxes))
        free = (r for r in alike if held_until[r] < order[op] and not r.kept)
        kept = bool(schedule.persistent) and not around and boxes.ranks == 1 and are_fixed(addresses)
        ring = None if schedule.lockstep or kept else next(free, None)
        ring = ring or Ring(tensor.name, tile, boxes, options.threads, kept=kept)
        readers = [user for view, _ in views(op.result, used) for user in used[view]]
        op.attrs["ring"], held_until[ring] = ring, max(_end(user, len(around), order, around_of) for user in readers)
        if pipelined and not kept:
            ring.stages, ring.pipelined = options.stages, True
            copying.add(around)
        direct = [m for m, side, axes in operands if m.async_instruction and as_operand(tile, m, side, axes[0] > 0)]
        ring.read_by_threads |= len(direct) < sum(not only_renames(user) for user in readers)
        beside = (user for user in readers if isinstance(user, Op) and around_of.get(user) == around)
        ring.may_go_unread |= all(map(only_renames, beside))
    for op in (op for op in order if "ring" in op.attrs):
        op.result.type = replace(op.result.type, storage=op.attrs["ring"].storage)
    if schedule.lockstep:
        _join(program)
    remove_dead(program.body)
    return bool(held_until)


def _gathers(loads: list[Op], program: Program, options: Options, dependence: Dependence) -> dict[Op, Vectors]:
    """The loads of gathered rows that a producer can copy. It holds in registers any that give another's indices."""
    readable = [op for op in loads if not program.tensors[op.attrs["tensor"]].writable]
    found = {op: rows for op in readable if (rows := gathers.by_producer(op, program, options, dependence))}
    indices = closure((x for op in found for x in op.operands), lambda x: x.op.operands if x.op and x.shape else ())
    return {op: rows for op, rows in found.items() if op.result not in indices}


def _cluster(program: Program, options: Options) -> tuple[int, int]:
    """The grid axis along which blocks may share loads, and how many do."""
    for position, axis in enumerate(program.grid):
        size = options.schedule.cluster.get(axis.dim)
        # A program past the last tile has an empty span. An index or a ragged group has no such form.
        if size and options.target.has(Feature.CLUSTERS) and axis.tile > 1 and axis.extra is None:
            return position, size
    return 0, 1


def _pieces(op: Op, used: Users, around: Mapping[Op, tuple[Op, ...]], program: Program, copy: BulkCopy) -> list[Op]:
    """The loads that a concatenation is made of, if TMA can put them together. Each is whole swizzles."""
    if op.name != "concatenate" or op.attrs["axis"] != 0 or len(op.result.shape) != 2:
        return []
    loads = [
        x.op for x in op.operands if x.op and x.op.name == "load" and used[x] == [op] and around[x.op] == around[op]
    ]
    if len(loads) < len(op.operands):
        return []
    first = loads[0]
    alike = all((each.attrs, each.result.shape) == (first.attrs, first.result.shape) for each in loads)
    by_rows = contiguous_axis(first, program.tensors[first.attrs["tensor"]]) == 1 and first.result.shape[0] % 8 == 0
    return loads if alike and by_rows and not any(tma.obstacle(each, program, copy) for each in loads) else []


def _join(program: Program) -> None:
    """The first TMA ring of a block leads the others, and the first of gathered rows those that follow it.

    It leads none past a loop or a branch with rings of its own. The producer can be held up in there until the
    consumers arrive, while they wait for the whole group.
    """
    for block in blocks(program.body):
        lead: Ring | None = None
        gather: Ring | None = None
        for op in block.ops:
            if any("ring" in inner.attrs for each in op.blocks for inner in each.walk()):
                lead = gather = None
            if (ring := op.attrs.get("ring")) is None or ring.kept:
                continue
            if isinstance(ring.copy, Vectors):
                if ring.rides and lead and lead.stages == ring.stages:
                    ring.lead, lead.last_rider = lead, ring
                elif not ring.rides and (gather := gather or ring) is not ring and gather.stages == ring.stages:
                    _follow(ring, gather)
                    gather.followed_gathers += 1
                continue
            lead = lead or ring
            if lead is not ring and lead.stages == ring.stages:
                _follow(ring, lead)
                lead.followed_bytes += ring.tile.bytes
                lead.followed_ranks = max(lead.followed_ranks, ring.copy.ranks)


def _follow(ring: Ring, lead: Ring) -> None:
    ring.lead = lead
    lead.read_by_threads |= ring.read_by_threads
    lead.may_go_unread &= ring.may_go_unread


def _end(user: Op | Block, depth: int, order: Mapping[Op, int], around: Mapping[Op, tuple[Op, ...]]) -> int:
    """The position by which a use is over, counting a whole loop or branch that the load is outside of."""
    if isinstance(user, Block):
        user = next(op for op in order if user in op.blocks)
    op = (*around[user], user)[min(depth, len(around[user]))]
    return order[op] + sum(1 for block in op.blocks for _ in block.walk())
