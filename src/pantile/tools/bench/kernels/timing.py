"""Checks one kernel of the benchmark, times it beside its peers, and audits what was timed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import torch

import pantile as pt
from pantile.bench.results import OURS, Row, describe
from pantile.testing.audit import Auditable, audit
from pantile.testing.timing import Clock, Recording, Replay, Timing, interleave, record
from pantile.tools.bench.cases import enter, failure, verdict_of
from pantile.tools.bench.kernels.case import Case

_FORWARD = "{}, forward".format


def time_case(
    case: Case, tensors: Sequence[torch.Tensor], peers: Sequence[str], clock: Clock, audited: bool = True
) -> Row:
    """Never raises: a wrong result or a failure of ours is the row's error, and a peer's is one of its problems.

    A backward pass cannot be captured without its forward pass, so its time is that of both less that of the forward.
    """
    row = case.row()
    recordings: dict[str, Recording] = {}
    forwards: dict[str, Replay] = {}

    def capture(name: str) -> None:
        function = case.implementation(name, tensors)
        if case.backward:
            forwards[_FORWARD(name)] = record(clock, lambda *x: case.differentiable(function, *x)[0], tensors, {})
        recordings[name] = record(clock, partial(case.call, function), tensors, {})

    try:
        if wrong := case.check(tensors):
            row.error = f"wrong result: {wrong}"
            return row
        row.schedule = str(case.forward(case.kernel.compile, *tensors).schedule)
        capture(OURS)
        for name in peers:
            try:
                capture(name)
            except Exception as error:
                row.problems[name] = failure(error)
        timings = interleave(clock.rest, {**recordings, **forwards})
    except Exception as error:
        row.error = describe(error)
        return row
    for name, recording in recordings.items():
        verdict = None
        if audited and isinstance(clock, Auditable):
            verdict = verdict_of(partial(_first_finding, clock, recording))
        enter(row, name, _net(timings, name), verdict, ours=name == OURS)
    return row


def _first_finding(clock: Auditable, recording: Recording) -> str | None:
    return next((finding.text for finding in audit(clock, recording)), None)


def _net(timings: Mapping[str, Timing], name: str) -> Timing:
    forward = timings.get(_FORWARD(name))
    return Timing(tuple(each - forward.seconds for each in timings[name].samples)) if forward else timings[name]


def tune(case: Case, tensors: Sequence[torch.Tensor]) -> tuple[float, str | None]:
    """The time of the tuner's best schedule as a share of the default's, and that schedule."""
    found = case.forward(partial(pt.tune, case.kernel), *tensors)
    return (found[-1].seconds / found[0].default_seconds, str(found[-1].schedule)) if found else (1.0, None)
