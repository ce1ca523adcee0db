"""Candidates for a kernel that lists none: the cost model's best, and those a change or two from a known one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from pantile.ir.schedule import Schedule
from pantile.runtime.compiled import Compiled
from pantile.targets import Feature

_MOST_THREADS = 1024
_MOST_STAGES = 8


def first_round(default: Compiled, sizes: Mapping[str, int]) -> list[Schedule]:
    """`default` has just been chosen for this call."""
    return [*(default._chosen.ranking() if default._chosen else ()), *neighbours(default, sizes)]


def neighbours(known: Compiled, sizes: Mapping[str, int]) -> Iterator[Schedule]:
    """A thread-level kernel has none, since its own code says what its tiles and threads mean."""
    program, schedule, target = known.program, known.schedule, known._gpu
    if program.level == "thread":
        return
    operations = list(program.body.walk())
    multiplies = any(op.name in ("dot", "batched_dot") for op in operations)
    loops = [op.attrs["dim"] for op in operations if op.name == "for" and op.attrs.get("dim")]
    grid = [axis.dim for axis in program.grid if axis.dim in schedule.tile]
    warps, stages = schedule.warps or 4, schedule.stages or 1
    fewer, more = max(warps // 2, 1), min(2 * warps, _MOST_THREADS // target.warp_size)

    for dim in dict.fromkeys([*grid, *(dim for dim in loops if dim in schedule.tile)]):
        size = schedule.tile[dim]
        if size < sizes.get(dim, 2 * size):
            yield (larger := replace(schedule, tile={**schedule.tile, dim: 2 * size}))
            yield replace(larger, warps=more)
            if stages > 2:
                yield replace(larger, stages=max(stages // 2, 2))
        if size % 2 == 0:
            yield (smaller := replace(schedule, tile={**schedule.tile, dim: size // 2}))
            yield replace(smaller, warps=fewer)
    yield from (replace(schedule, warps=count) for count in (fewer, more))
    for dim, parts in schedule.split.items():
        yield from (replace(schedule, split={dim: count}) for count in (max(parts // 2, 1), 2 * parts) if parts > 1)
    if loops:
        counts = (stages - 1, stages + 1, stages + 2)
        yield from (replace(schedule, stages=count) for count in counts if 1 <= count <= _MOST_STAGES)
    if multiplies:
        yield replace(schedule, persistent=not schedule.persistent)
        if len(grid) > 1:
            yield from (replace(schedule, group=group) for group in (1, 4, 8, 16))
    if multiplies and loops and target.has_tma:
        yield replace(schedule, loader=not schedule.loader)
    if multiplies and loops and target.has(Feature.CLUSTERS):
        yield from (replace(schedule, cluster=cluster) for cluster in ({}, *({dim: 2} for dim in grid)))
    if sum(op.name == "dot" for op in operations) > 1 and target.has_async_mma:
        yield replace(schedule, overlap=not schedule.overlap)
        yield replace(schedule, turns=not schedule.turns)
