"""Choosing schedules that fit in shared memory, by the compiler's own figures.

Measuring the schedule that is then chosen costs almost nothing. Each rejected one costs a trace, unless it differs from
the chosen one only in what a trace does not see, such as its stages. So list first what nearly always fits.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import pantile as pt
from pantile.language.context import setting
from pantile.ops import _tpu
from pantile.runtime import host
from pantile.runtime.recorder import Plan, guessing, recording
from pantile.runtime.tables import freeze, remember
from pantile.runtime.variants import LIMIT, classify
from pantile.targets import Target
from pantile.targets.occupancy import Footprint, occupancy

T = TypeVar("T")

_rehearsed: dict[Hashable, tuple[Any, int, Target]] = {}  # an entry keeps its target alive


def fits(call: pt.Call, schedule: pt.Schedule, *, blocks: int = 1, staging: bool = False) -> bool:
    """Whether a multiprocessor's shared memory holds so many blocks, with their buffers for TMA stores if `staging`."""
    return _blocks(call.target, call.footprint(schedule), staging) >= blocks


def first_fitting(call: pt.Call, candidates: Iterable[pt.Schedule], *, blocks: int = 1) -> pt.Schedule:
    """The first candidate that `fits`, or else the last, of which the compiler will say what is too large."""
    remaining = iter(candidates)
    schedule = next(remaining)
    for following in remaining:
        if fits(call, schedule, blocks=blocks):
            break
        schedule = following
    return schedule


def fastest(call: pt.Call, choices: Iterable[pt.Schedule]) -> pt.Schedule:
    """Of schedules that leave something to the scheduler, the one of which it expects most."""
    return min(choices, key=call.microseconds)


def most_stages(
    call: pt.Call, schedule: pt.Schedule, *, least: int = 1, blocks: int = 1, staging: bool = False
) -> pt.Schedule:
    """The schedule with as many of its stages as fit, and at least `least`."""
    while (stages := schedule.stages or least) > least:
        footprint, dropped = call.footprint(schedule), 0
        while stages - dropped > least and _blocks(call.target, footprint, staging, dropped) < blocks:
            dropped += 1
        if not dropped:
            break
        schedule = replace(schedule, stages=stages - dropped)  # measured again, since buffers may share memory
    return schedule


def first_fitting_launch(choices: Iterable[T], launch: Callable[[T], object], like: Iterable[Any]) -> tuple[T, int]:
    """For host code that must choose before it calls a kernel, since the choice shapes the arguments.

    It rehearses `launch(choice)`, which launches nothing, until the last kernel that this calls fits. It gives that
    choice or else the last, and how many blocks a multiprocessor's shared memory then holds. The interpreter and a TPU
    take the first.

    Args:
        like: The arrays and values that the answer depends on. It is remembered for all arrays that are laid out alike.
    """
    target = host.target()
    if target is None or _tpu.is_tpu(target):
        return next(iter(choices)), 1
    key = id(target), *map(_kind, like)
    if (known := _rehearsed.get(key)) is None:
        for choice in choices:
            with setting(recording, Plan(target, choices={})) as plan:  # with `choices`, no tuned schedule is used
                launch(choice)
            if blocks := _blocks(target, plan.steps[-1].kernel.footprint):
                break
        known = choice, blocks, target
        if not guessing.get():  # what a guess finds must not steer a real call
            remember(_rehearsed, key, known, LIMIT)
    return known[:2]


def _kind(value: Any) -> Hashable:
    if isinstance(value, host.Array):
        return value.dtype, classify(value), value.aligned
    return freeze(value, "", "") if isinstance(value, pt.Function) else value


def _blocks(target: Target, footprint: Footprint, staging: bool = False, dropped_stages: int = 0) -> int:
    size = footprint.shared_bytes + staging * footprint.staging_bytes - dropped_stages * footprint.stage_bytes
    if size > target.shared_bytes:
        return 0
    return occupancy(target, footprint.threads, 0, max(size, 1)).allowed["shared memory"]
