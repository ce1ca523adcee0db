"""Says in words what the scheduler chose, and why."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pantile.compiler.scheduler.demand import Demand
from pantile.compiler.scheduler.sizes import Numbers
from pantile.compiler.scheduler.switches import Field
from pantile.ir import limits
from pantile.ir.schedule import Schedule


def explain(
    given: Schedule,
    schedule: Schedule,
    demand: Demand,
    field: Field,
    index: int,
    ways: int,
    passed: Sequence[tuple[Schedule, str]],
) -> list[str]:
    """`ways` counts the splits that were tried, none among them, and `passed` has the candidates that failed."""

    def own(values: Numbers) -> float:
        return float(np.broadcast_to(values, len(demand.space))[index])

    split, setting, found = field
    bound = max(found.limits, key=lambda name: own(found.limits[name]))
    crowding = min(demand.allowed, key=lambda name: own(demand.allowed[name]))
    reasons = [
        f"{_outline(schedule)}: the fastest of {len(demand.space) * ways:,} candidates by the cost model, at about "
        f"{own(found.microseconds):,.0f} µs, bound by {bound}",
        f"{own(setting.blocks):,.0f} programs on {demand.target.multiprocessors} multiprocessors, each of which holds "
        f"about {own(demand.resident):.0f} at once, for its {crowding}",
    ]
    ahead = f"{schedule.stages} stages hide the latency of the loop's loads"
    parts = next(iter(schedule.split.values()), 1)
    how = "in a cluster's shared memory" if split.in_cluster else "by another launch"
    lines = {
        "stages": (schedule.stages or 1) > 1
        and ahead + ", which a producer warp makes with TMA" * bool(schedule.loader),
        "split": parts > 1 and f"the loop over {split.dim} is split {parts} ways to fill the chip, and combined {how}",
        "lockstep": schedule.lockstep and "lockstep: the tiles of a step share one wait and one release",
        "overlap": schedule.overlap and "overlap: the last dot of a step runs beside the arithmetic of the next",
        "turns": schedule.turns and "ping-pong: one warpgroup does its arithmetic while another has the tensor cores",
        "emulate": schedule.emulate and "float32 dots run on the tensor cores, as six products of bfloat16 pieces",
        "cluster": max(schedule.cluster.values(), default=1) > 1 and "clusters share their common loads, to spare L2",
        "privatize": schedule.privatize and f"atomics on {', '.join(schedule.privatize)} gather in shared memory first",
        "persistent": schedule.persistent and "persistent blocks, since each has several programs to run",
        "balance": schedule.balance and f"the work grows or shrinks along {schedule.balance}, so its ends are paired",
        "group": schedule.group == limits.GROUP
        and "programs go down the columns, so that L2 holds the atomics' target",
    }
    reasons += [str(line) for name, line in lines.items() if line and not getattr(given, name)]
    return [*reasons, *(f"{_outline(other)} {why}" for other, why in passed)]


def _outline(schedule: Schedule) -> str:
    tiles = [f"{name}={size}" for name, size in schedule.tile.items()]
    return "tile " * bool(tiles) + ", ".join([*tiles, f"warps={schedule.warps}", f"stages={schedule.stages}"])
