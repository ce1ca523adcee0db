"""What changed between two runs, and whether Pantile or the machine did it.

A time has changed if it moved by more than the noise. Peers were timed beside it, so their change is the machine's:
a time that moved no more than theirs is not put down to Pantile.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from pantile.bench.results import OURS, Report
from pantile.tools.bench import machines

LEAST_NOISE = 0.03
"""The share by which a time on the GPU must change, however steady its replays were."""

# The other measures have no spread of their own. A first call is timed once, on the wall clock.
_NOISE = {"host": 0.10, "first call": 0.25, "training": 0.05, "memory": 0.02}
_FIRST_CALL_SECONDS = 0.05  # a first call must also change by this much
_ENOUGH = 3  # rows, for their peers to speak for a row that has none


class Verdict(StrEnum):
    """In the order in which they are shown."""

    FAILS = "now fails"
    WORSE = "worse"
    BETTER = "better"
    UNCLEAR = "unclear"
    NOISY = "noisy"
    MACHINE = "moved with peers"
    PEERS = "peers moved"
    STILL_FAILS = "still fails"
    FIXED = "fixed"
    NEW = "new"
    GONE = "gone"
    SAME = "same"


@dataclass(frozen=True)
class Change:
    """One measure in both runs. Values are seconds, or bytes if `kind` is "memory".

    Attributes:
        kind: "case", "host", "first call", "training", "memory", or "step" for a part that failed as a whole.
        subject: The operator or contender.
        peers: The median of the peers' new times over their old. For a case that has none, that of like cases.
        noise: The share within which a change is not believed.
        lost: The peers that had a time and have none now, which flatters a ratio.
    """

    kind: str
    subject: str
    case: str
    verdict: Verdict
    old: float | None = None
    new: float | None = None
    peers: float | None = None
    noise: float | None = None
    error: str | None = None
    lost: tuple[str, ...] = ()

    @property
    def factor(self) -> float | None:
        return self.new / self.old if self.old and self.new else None


@dataclass(frozen=True)
class Comparison:
    """`machine` has the old and new value of each fact that differs."""

    changes: list[Change]
    machine: dict[str, tuple[Any, Any]]
    notes: list[str]

    @property
    def regressed(self) -> bool:
        return any(change.verdict in (Verdict.FAILS, Verdict.WORSE) for change in self.changes)

    def to_json(self) -> dict[str, Any]:
        return {"regressed": self.regressed, **asdict(self)}


_Key = tuple[str, str, str]  # a kind, a subject and a case


@dataclass(frozen=True)
class _Measure:
    value: float | None
    error: str | None = None
    peers: Mapping[str, float] = field(default_factory=dict)
    spread: float = 0.0
    bound: str | None = None


def _measures(report: Report) -> Iterator[tuple[_Key, _Measure]]:
    for row in report.rows:
        # Under JAX one peer is Pantile itself, which says nothing of the machine.
        peers = {name: seconds for name, seconds in row.peers.items() if not name.startswith(OURS)}
        yield ("case", *row.key), _Measure(row.seconds, row.error, peers, row.spread or 0.0, row.bound)
    if host := report.host_time:
        yield ("host", "rms_norm", "host time"), _Measure(host.seconds, peers={"PyTorch": host.pytorch_seconds})
        for each in host.others:
            peers = {"PyTorch": each.pytorch_seconds} if each.pytorch_seconds else {}
            yield ("host", each.operator, f"host time {each.case}"), _Measure(each.seconds, peers=peers)
    for call in report.first_calls:
        for cache, seconds in (("empty", call.empty_cache), ("warm", call.warm_cache)):
            yield ("first call", call.operator, f"first call, {cache} cache: {call.case}"), _Measure(seconds)
    if report.first_calls:
        yield ("first call", "pantile.ops", "import"), _Measure(min(call.importing for call in report.first_calls))
    yield from _training(report)


def _training(report: Report) -> Iterator[tuple[_Key, _Measure]]:
    for step in (step for step in report.training if step.contender.startswith(OURS)):
        setting = f"{step.layers} layers, {step.tokens} tokens"
        others = [x for x in report.training if x.key[1:] == step.key[1:] and not x.contender.startswith(OURS)]
        for part, name in (("step", "training step"), ("forward_backward", "forward+backward")):
            cost = getattr(step, part)
            peers = {x.contender: getattr(x, part).seconds for x in others if getattr(x, part)}
            if cost or (step.error and part == "step"):
                found = _Measure(cost and cost.seconds, step.error, peers)
                yield ("training", step.contender, f"{name}: {setting}"), found
            if cost and cost.peak_bytes:
                yield ("memory", step.contender, f"peak of {name}: {setting}"), _Measure(cost.peak_bytes)


def _drift(old: _Measure, new: _Measure) -> float | None:
    factors = [new.peers[name] / seconds for name, seconds in old.peers.items() if seconds and new.peers.get(name)]
    return statistics.median(factors) if factors else None


def _side(factor: float, noise: float) -> int:
    """1 for a rise beyond the noise, -1 for a fall beyond it, and 0 otherwise."""
    return (factor > 1 + noise) - (factor * (1 + noise) < 1)


def _verdict(factor: float, drift: float | None, noise: float, least: float, alike: bool) -> Verdict:
    """`alike` says whether the hardware that matters is of one kind in both runs."""
    own, beside = _side(factor, noise), _side(factor / (drift or 1), noise)
    if drift is None and own and not alike:
        return Verdict.UNCLEAR
    if beside and (beside == own or (drift and not alike)):  # on other hardware, only the ratio means anything
        return Verdict.WORSE if beside > 0 else Verdict.BETTER
    if own:
        return Verdict.MACHINE
    if _side(factor, least) and _side(factor / (drift or 1), least):
        return Verdict.NOISY
    return Verdict.PEERS if beside else Verdict.SAME


def _change(key: _Key, old: _Measure, new: _Measure, usual: float | None, least: float, alike: bool) -> Change:
    if new.error:
        return Change(*key, Verdict.STILL_FAILS if old.error else Verdict.FAILS, old.value, error=new.error)
    if old.error or not (old.value and new.value):
        return Change(*key, Verdict.FIXED if old.error else Verdict.UNCLEAR, old.value, new.value)
    least = _NOISE.get(key[0], least)
    if key[0] == "first call":
        least = max(least, _FIRST_CALL_SECONDS / min(old.value, new.value))
    # Past the sum of the two spreads, every replay of one run is slower than every replay of the other.
    noise, drift = max(least, old.spread + new.spread), _drift(old, new) or usual
    verdict = _verdict(new.value / old.value, drift, noise, least, alike)
    lost = tuple(name for name in old.peers if name not in new.peers)
    return Change(*key, verdict, old.value, new.value, drift, noise, lost=lost)


def _usual_drifts(old: Mapping[_Key, _Measure], new: Mapping[_Key, _Measure]) -> dict[str | None, float]:
    """The peers' change over all the cases that memory bounds, and over those that compute does."""
    drifts = defaultdict(list)
    for key in old.keys() & new.keys():
        if old[key].bound and (drift := _drift(old[key], new[key])):
            drifts[old[key].bound].append(drift)
    return {bound: statistics.median(found) for bound, found in drifts.items() if len(found) >= _ENOUGH}


def _failures(report: Report) -> dict[str, str]:
    roofs = {f"the {name} roof": problem for name, problem in report.roofs.problems.items()}
    peers = [step for step in report.training if not step.contender.startswith(OURS)]
    return report.problems | roofs | {f"training step of {x.contender}": x.error for x in peers if x.error}


def _notes(old: Report, new: Report) -> Iterator[str]:
    for name, report in (("old", old), ("new", new)):
        if not report.complete:
            yield f"The {name} run did not finish."
        if mixed := {x: None for each in report.resumed for x in machines.differences(report.machine, each.machine)}:
            yield f"The {name} run was resumed with a change of: {', '.join(mixed)}."
    for name, before, after in (
        ("copy", old.roofs.bandwidth, new.roofs.bandwidth),
        ("GEMM", old.roofs.flops, new.roofs.flops),
    ):
        if before and after and _side(after / before, LEAST_NOISE):
            yield f"The {name} roof moved by {after / before - 1:+.1%}."


def compare(
    old: Report, new: Report, least: float = LEAST_NOISE, library: Collection[tuple[str, str]] | None = None
) -> Comparison:
    """Gives every measure of either run a verdict.

    Args:
        least: The least noise of a time on the GPU, as a share.
        library: The rows of the old run that could still be measured. With it, what the new run merely left out is
            passed over, and only the other rows are gone.
    """
    before, after = dict(_measures(old)), dict(_measures(new))
    machine, usual, changes = machines.differences(old.machine, new.machine), _usual_drifts(before, after), []
    hardware = {"host": {"processor"}, "first call": {"processor"}, "memory": set()}
    for key, measure in after.items():
        if key in before:
            alike = not hardware.get(key[0], {"card"}) & set(machine)
            changes.append(_change(key, before[key], measure, usual.get(measure.bound), least, alike))
        else:
            verdict = Verdict.FAILS if measure.error else Verdict.NEW
            changes.append(Change(*key, verdict, new=measure.value, error=measure.error))
    for key, measure in before.items():
        if key not in after and (library is None or (key[0] == "case" and key[1:] not in library)):
            changes.append(Change(*key, Verdict.GONE, measure.value))
    for name, error in _failures(new).items():
        changes.append(
            Change("step", name, "", Verdict.STILL_FAILS if name in _failures(old) else Verdict.FAILS, error=error)
        )
    changes.sort(key=lambda change: list(Verdict).index(change.verdict))
    return Comparison(changes, machine, list(_notes(old, new)))
