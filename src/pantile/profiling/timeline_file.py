"""A timeline in Chrome's trace event format. A block of a launch is a process there, and a role is a thread."""

from __future__ import annotations

import functools
import itertools
import json
import linecache
from collections.abc import Iterator, Sequence
from typing import Any

from pantile.compiler.instrument.timeline import Activity
from pantile.profiling.timeline_events import Launch, Track, Unit
from pantile.runtime.versioned import Format

FORMAT = Format("timeline", 1, ("traceEvents",), functools.partial(json.dumps, separators=(",", ":")), "otherData")


def trace(launches: Sequence[Launch], unit: Unit, notes: Sequence[str]) -> dict[str, Any]:
    """The format counts microseconds. A cycle or a step is written as a nanosecond."""
    events: list[dict[str, Any]] = []
    ids = itertools.count(1)  # Perfetto takes a thread whose id is its process's for the main one, and 0 for the idle
    clock = "" if unit == "nanoseconds" else f" (1 ns is 1 {'simulated step' if unit == 'steps' else 'cycle'})"
    describe = functools.cache(_describe)
    for number, launch in enumerate(launches):
        for block, tracks in itertools.groupby(launch.tracks, lambda track: track.block):
            pid = next(ids)
            events += _names("process", f"{launch.name}, launch {number}, block {block}{clock}", pid, pid)
            for track in tracks:
                tid = next(ids)
                events += _names("thread", track.role, pid, tid)
                for start, end, activity in _slices(track):
                    times = {"ts": start / 1000, "dur": (end - start) / 1000}
                    events.append({"ph": "X", "pid": pid, "tid": tid, **times, **describe(activity)})
    targets = sorted({launch.target for launch in launches})
    about = {"format": FORMAT.version, "unit": unit, "targets": targets, "notes": list(notes)}
    return {"traceEvents": events, "displayTimeUnit": "ns", "otherData": about}


def _names(kind: str, name: str, pid: int, tid: int) -> list[dict[str, Any]]:
    given = {"name": {"name": name}, "sort_index": {"sort_index": tid}}
    return [{"ph": "M", "pid": pid, "tid": tid, "name": f"{kind}_{key}", "args": args} for key, args in given.items()]


def _slices(track: Track) -> Iterator[tuple[int, int, Activity]]:
    """Perfetto counts whole nanoseconds. Bounds are rounded, not lengths, so that neighbours never overlap."""
    for span in track.spans:
        if round(span.end) > round(span.start):
            yield round(span.start), round(span.end), span.activity
    if track.overflowed:
        yield round(track.spans[-1].end), round(track.end), Activity("overflow", "not recorded", None)


def _describe(activity: Activity) -> dict[str, Any]:
    place = activity.location
    if place is None:
        return {"name": activity.name, "cat": activity.kind}
    args = {"file": place.file, "line": place.line, "source": linecache.getline(place.file, place.line).strip()}
    callers = []
    while (place := place.caller) is not None:
        callers.append(str(place))
    args |= {"called from": ", ".join(callers)} if callers else {}
    return {"name": f"{activity.name} ({activity.location})", "cat": activity.kind, "args": args}
