"""Turns the marks that kernels stored into spans on one axis of time.

A block's roles share a cycle counter, which is exact but unrelated to other blocks'. The GPU's nanosecond timer is
coarse, so it only places each block's start, and gives the counter's rate over all that was recorded.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pantile.compiler.instrument.timeline import ENDED, HEADER, LAST, STARTED, Activity, Instrumented

Unit = Literal["nanoseconds", "cycles", "steps"]
_WRAP = 1 << 32


class Span(NamedTuple):
    activity: Activity
    start: float
    end: float


@dataclass(frozen=True)
class Track:
    """One role of one block. If it `overflowed`, its spans stop before its `end`."""

    block: int
    role: str
    spans: list[Span]
    end: float
    overflowed: bool


@dataclass(frozen=True)
class Launch:
    name: str
    target: str
    tracks: list[Track]


class _Counted(NamedTuple):
    """A track in cycles from its block's start."""

    track: Track
    cycles: int
    origin: int  # nanoseconds at its block's start
    lasted: int  # nanoseconds


def read(found: Sequence[tuple[Instrumented, str, NDArray[Any]]], *, simulated: bool) -> tuple[list[Launch], Unit]:
    """Takes each launch's program, target and marks. Without real time, launches are laid end to end."""
    counted = [_count(marks, words.reshape(marks.shape).astype(np.int64)) for marks, _, words in found]
    every = [track for tracks in counted for track in tracks]
    cycles, lasted = sum(each.cycles for each in every), sum(each.lasted for each in every)
    unit: Unit = "steps" if simulated else "nanoseconds" if cycles and lasted else "cycles"
    rate = lasted / cycles if unit == "nanoseconds" else 1.0
    first, latest = min((each.origin for each in every), default=0), 0.0
    launches = []
    for (marks, target, _), tracks in zip(found, counted, strict=True):
        placed = []
        for track, _, began, _ in tracks:
            origin = began - first if unit == "nanoseconds" else latest
            spans = [Span(doing, origin + start * rate, origin + end * rate) for doing, start, end in track.spans]
            placed.append(replace(track, spans=spans, end=origin + track.end * rate))
        latest = max((track.end for track in placed), default=latest)
        launches.append(Launch(marks.program.name, target, placed))
    return launches, unit


def _count(marks: Instrumented, words: NDArray[np.int64]) -> list[_Counted]:
    tracks = []
    for block in np.flatnonzero(words[LAST, :, :, 1].all(axis=1)).tolist():
        rows = words[:, block]
        nanoseconds = rows[:, :, 0] | rows[:, :, 1] << 32
        # The counter may wrap between the starts of two roles.
        starts = (rows[HEADER, :, 0] - rows[HEADER, 0, 0] + _WRAP // 2) % _WRAP
        origin = int(nanoseconds[STARTED, starts.argmin()])
        for column, role in enumerate(marks.roles):
            readings, numbers = rows[HEADER:, column].T
            count, overflowed = int(np.count_nonzero(numbers)), bool(numbers[-1])
            lengths = np.diff(readings[:count], append=rows[LAST, column, 0]) % _WRAP
            bounds = (np.cumsum([0, *lengths]) + starts[column] - starts.min()).tolist()
            activities = [marks.activities[number - 1] for number in numbers[: count - overflowed]]
            track = Track(block, role, [*map(Span, activities, bounds, bounds[1:])], bounds[-1], overflowed)
            lasted = int(nanoseconds[ENDED, column] - nanoseconds[STARTED, column])
            tracks.append(_Counted(track, bounds[-1] - bounds[0], origin, lasted))
    return tracks
