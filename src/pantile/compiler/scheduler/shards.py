"""Schedules by rule a kernel whose whole rows are too long for one block, by holding them across a cluster."""

from __future__ import annotations

from dataclasses import replace
from itertools import dropwhile
from typing import TYPE_CHECKING

from pantile.compiler import driver
from pantile.compiler.analysis.sharding import held_bytes
from pantile.compiler.analysis.splitting import splittable
from pantile.compiler.tile.recomputation import recompute_tiles
from pantile.ir.errors import CompileError
from pantile.ir.ops.tile import DOTS
from pantile.ir.program import Program
from pantile.ir.schedule import Schedule
from pantile.targets import Feature, Target

if TYPE_CHECKING:
    from pantile.compiler.scheduler import Trace

_SHORTEST, _LONGEST_ALONE = 8192, 16384  # elements. Between them, a row is sharded if it is large as well
_LARGE = 64 << 10  # bytes
_SHARD = 16 << 10  # bytes at least. Larger ones interleave loads and stores less finely, unless there are no stores
_MOST_WORDS = 112  # registers in which a thread holds its part, or half as many if it loads more after a reduction
_SCALARS = 1 << 10  # bytes that are held beside the rows
_LOOP_SHARD, _STAGES = 8192, 4  # a loop has one block on a multiprocessor, and a ring to keep its loads in flight
_USABLE = 0.88  # of the multiprocessors, since a cluster lies within one GPC and those differ in size


def with_shards(given: Schedule, trace: Trace, free: list[str], target: Target) -> Schedule | None:
    """A complete schedule, or None for a kernel that needs no shards or can have none."""
    traced = trace(given.tile)
    wholes = {dim: whole.tile for dim, whole in traced.wholes.items() if dim not in traced.program.tiles}
    if not (wholes and target.has(Feature.CLUSTERS)) or any(op.name in DOTS for op in traced.program.body.walk()):
        return None
    dim = next(iter(given.cluster), None) or max(wholes, key=wholes.__getitem__)
    if given.cluster.get(dim) == 1 or wholes.get(dim, 0) <= _SHORTEST * (not given.cluster):
        return None
    tile = {**dict.fromkeys(free, 1), **given.tile}
    try:
        program = trace(tile).program
        held = _held(program, Schedule(tile=tile, warps=4, stages=1, cluster={dim: 2}), target)
    except CompileError:
        return None
    if not given.cluster and wholes[dim] <= _LONGEST_ALONE and held <= _LARGE:
        return None
    loops = [op for op in program.body.walk() if op.attrs.get("pipelined")]
    if not loops:
        long = [
            op.name for op in program.body.walk() if any(wholes[dim] in x.shape for x in (*op.operands, *op.results))
        ]
        count = given.cluster.get(dim) or _shards(held, _SHARD if "store" in long else 2 * _SHARD, target)
        warps = given.warps or _warps(held // count, "load" in dropwhile("reduce".__ne__, long), target)
        return replace(given, tile=tile, cluster={dim: count}, warps=warps, stages=given.stages or 1)
    count = given.cluster.get(dim) or _count(wholes[dim] / _LOOP_SHARD, target)
    schedule = replace(given, tile=tile, cluster={dim: count})
    loads = [op.result for loop in loops for op in loop.blocks[0].walk() if op.name == "load"]
    step = sum(x.type.count * x.dtype.bytes for x in loads) // count
    stages = min(max(target.shared_bytes * 7 // 8 // max(step, 1), 1), _STAGES)
    parts = max(int(target.multiprocessors * (_USABLE if count > 2 else 1)) // count, 1)
    split = {} if program.grid else dict.fromkeys([*splittable(program, target)][:1], parts)
    return replace(schedule, warps=given.warps or 8, stages=given.stages or stages, split=given.split or split)


def _held(program: Program, pair: Schedule, target: Target) -> int:
    """The bytes that a cluster keeps in registers, by the compiler's own passes."""
    for each, planned in driver.stages(program, pair, target):
        if each is recompute_tiles:
            return 2 * held_bytes(planned)
    raise CompileError("no tile lies along the dimension", program.location)


def _shards(held: int, least: int, target: Target) -> int:
    return min(next((count for count in (16, 8, 4) if held >= count * least), 2), target.largest_cluster)


def _warps(held: int, loads_late: bool, target: Target) -> int:
    """The fewest that can hold a shard. Each thread has other registers too, so those leave most bytes in flight."""
    most = 4 * (_MOST_WORDS // 2 if loads_late else _MOST_WORDS) * target.warp_size
    return next((warps for warps in (4, 8) if held - _SCALARS <= most * warps), 16)


def _count(wanted: float, target: Target) -> int:
    return min(next((count for count in (2, 4, 8) if count >= wanted), 16), target.largest_cluster)
