"""Makes a `Schedule` of a candidate, with the fields that follow from it by rule."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from pantile.compiler.analysis.splitting import MOST_IN_CLUSTER
from pantile.compiler.scheduler.cost import Call, Estimate, Setting, Split
from pantile.compiler.scheduler.demand import Demand
from pantile.compiler.scheduler.gemm_cost import BAND
from pantile.ir import limits
from pantile.ir.schedule import Schedule
from pantile.targets import Feature


class Field(NamedTuple):
    """All the candidates under one way of splitting."""

    split: Split
    setting: Setting
    estimate: Estimate


def schedule_of(given: Schedule, demand: Demand, call: Call, field: Field, index: int) -> Schedule:
    split, found, _ = field
    work, space, grid = demand.work, demand.space, demand.work.probe.grid
    tile = {**{name: int(space.tiles[name][index]) for name in work.free}, **given.tile}
    persistent, axis = bool(found.persistent[index]), found.axis
    parts = int(split.parts[index])
    cluster = {grid[axis].dim: found.sharers} if axis is not None and found.paired[index] else {}
    if split.meetings and not split.in_cluster and 1 < parts <= MOST_IN_CLUSTER and demand.target.has(Feature.CLUSTERS):
        cluster = cluster or {str(split.dim): 1}
    return replace(
        given,
        tile=tile,
        warps=int(space.warps[index]),
        stages=int(space.stages[index]),
        loader=bool(demand.loader[index]) if given.loader is None else given.loader,
        lockstep=_suits_lockstep(demand, index) or None if given.lockstep is None else given.lockstep,
        overlap=bool(demand.overlap[index]) or None if given.overlap is None else given.overlap,
        turns=bool(demand.turns[index]) or None if given.turns is None else given.turns,
        cluster=given.cluster or cluster,
        persistent=persistent,
        balance=given.balance or (grid[call.slope].dim if persistent and call.slope is not None else None),
        group=given.group or _group(demand, call),
        split=given.split or ({split.dim: parts} if split.dim and parts > 1 else {}),
    )


def _suits_lockstep(demand: Demand, index: int) -> bool:
    """Whether a step has many tiles to wait for, or works on its dots' results, and needs none later than another."""
    for region in (region for region in demand.work.regions if region.pipelined and region.dots):
        if any(dot.chained for dot in region.dots):
            return False
        tiles = sum(x.kind == "load" and x.boxed for x in region.accesses)
        if tiles > 2 - any(dot.used for dot in region.dots):
            return bool(demand.loader[index] and not demand.overlap[index])
    return False


def _group(demand: Demand, call: Call) -> int:
    """Bands let L2 serve both operands of a GEMM. Scattered sums go down the columns, so that L2 holds their target."""
    work, last = demand.work, len(demand.work.probe.grid) - 1
    for access in work.accesses:
        scatters = access.kind == "atomic" and access.gathered and access.tensor not in demand.private
        in_columns = last > 0 and access.run is not None and access.run.tiles == (work.probe.grid[last].dim,)
        if scatters and in_columns and call.bytes[access.tensor] > demand.target.l2_bytes / 3:
            return limits.GROUP
    loads = [x.origin.axes & {last - 1, last} for x in work.accesses if x.kind == "load" and len(x.shape) > 1]
    is_gemm = bool(work.dots) and not any(dot.chained for region in work.regions if region.loops for dot in region.dots)
    return BAND if {last - 1} in loads and ({last} in loads or is_gemm) else 1
