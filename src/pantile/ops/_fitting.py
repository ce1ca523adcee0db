"""Choosing schedules that fit in shared memory, by the compiler's own figures.

Measuring the schedule that is then chosen costs almost nothing. Each rejected one costs a trace, unless it differs from
the chosen one only in what a trace does not see, such as its stages. So list first what nearly always fits.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import pantile as pt
from pantile.targets.occupancy import Footprint, occupancy


def fits(call: pt.Call, schedule: pt.Schedule, *, blocks: int = 1, staging: bool = False) -> bool:
    """Whether a multiprocessor's shared memory holds so many blocks, with their buffers for TMA stores if `staging`."""
    return _has_room(call, call.footprint(schedule), blocks, staging)


def first_fitting(
    call: pt.Call, candidates: Iterable[pt.Schedule], *, blocks: int = 1, staging: bool = False
) -> pt.Schedule:
    """The first candidate that `fits`, or else the last, of which the compiler will say what is too large."""
    for schedule in candidates:
        if fits(call, schedule, blocks=blocks, staging=staging):
            break
    return schedule


def most_stages(
    call: pt.Call, schedule: pt.Schedule, *, least: int = 1, blocks: int = 1, staging: bool = False
) -> pt.Schedule:
    """The schedule with as many of its stages as fit, and at least `least`."""
    while (stages := schedule.stages or least) > least:
        footprint, dropped = call.footprint(schedule), 0
        while stages - dropped > least and not _has_room(call, footprint, blocks, staging, dropped):
            dropped += 1
        if not dropped:
            break
        schedule = replace(schedule, stages=stages - dropped)  # measured again, since buffers may share memory
    return schedule


def _has_room(call: pt.Call, footprint: Footprint, blocks: int, staging: bool, dropped_stages: int = 0) -> bool:
    size = footprint.shared_bytes + staging * footprint.staging_bytes - dropped_stages * footprint.stage_bytes
    if size > call.target.shared_bytes:
        return False
    return blocks == 1 or occupancy(call.target, footprint.threads, 0, max(size, 1)).allowed["shared memory"] >= blocks
