"""What a run measured, and its form in a file."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from pantile.bench.reading import checked
from pantile.runtime.versioned import Format

FORMAT = Format("results of `pantile bench`", 1, ("machine", "rows"))
"""A new field needs a default, and no field may change its meaning."""

OURS = "Pantile"
PASSED = "passed"
SKIPPED = "skipped: "
"""How the error of a row starts if the case could not be tried, which is no failure."""


@dataclass
class Roofs:
    """The best rates measured on this card, in bytes and FLOPs a second. `problems` says why one is missing."""

    bandwidth: float | None = None
    flops: float | None = None
    problems: dict[str, str] = field(default_factory=dict)


@dataclass
class Row:
    """One case. Times are median seconds a call.

    Attributes:
        seconds: Pantile's time, or None if `error` says what went wrong.
        spread: The distance between Pantile's slowest and fastest replay, as a share of its time.
        problems: For each peer that has no time, why not.
        audits: For each graph that was audited and not refused: "passed", or why the audit did not finish.
        refused: The times of the implementations that the audit refused. They count for nothing.
        sitting: 0 if the run that began the file measured it, 1 for the first of `Report.resumed`, and so on.
        schedule: For `--kernels`, the one that was timed.
        tuned_seconds: For `--kernels --tune`, the time with the tuner's best, which is `tuned_schedule`.
        seed: For `--sweep`, the one that drew it.
        ruled: Whether Pantile's result was held to the accuracy rule. If not, the peers that have a time agree with it.
    """

    operator: str
    case: str
    group: str
    bound: str
    flops: int
    bytes: int
    seconds: float | None = None
    spread: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    audits: dict[str, str] = field(default_factory=dict)
    refused: dict[str, float] = field(default_factory=dict)
    sitting: int = 0
    schedule: str | None = None
    tuned_seconds: float | None = None
    tuned_schedule: str | None = None
    seed: int | None = None
    ruled: bool = True

    @property
    def key(self) -> tuple[str, str]:
        return self.operator, self.case

    @property
    def skipped(self) -> bool:
        return (self.error or "").startswith(SKIPPED)

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours: above 1, Pantile is faster."""
        return min(self.peers.values()) / self.seconds if self.seconds and self.peers else None

    @property
    def of_tuned(self) -> float | None:
        """The speed of the default schedule, as a share of that of the tuner's best."""
        return self.tuned_seconds / self.seconds if self.seconds and self.tuned_seconds else None

    @property
    def rate(self) -> float | None:
        """FLOPs or bytes a second, whichever bounds the case."""
        return (self.flops if self.bound == "compute" else self.bytes) / self.seconds if self.seconds else None

    def share(self, roofs: Roofs) -> float | None:
        roof = roofs.flops if self.bound == "compute" else roofs.bandwidth
        return self.rate / roof if self.rate and roof else None


@dataclass(frozen=True)
class Mean:
    """The ratios of one group. `missing` counts the cases that have none, and so are not in the mean."""

    geometric: float
    lowest: float
    cases: int
    missing: int


@dataclass(frozen=True)
class HostCall:
    """Median host seconds of one kind of eager call."""

    operator: str
    case: str
    seconds: float
    pytorch_seconds: float | None = None


@dataclass(frozen=True)
class HostTime:
    """Median host seconds of a warm eager `rms_norm`, and of other calls."""

    seconds: float
    pytorch_seconds: float
    others: list[HostCall] = field(default_factory=list)


@dataclass(frozen=True)
class FirstCall:
    """Seconds from an operator's first call in a process to its result. Importing it comes before, and is apart."""

    operator: str
    case: str
    empty_cache: float
    warm_cache: float
    importing: float

    @property
    def key(self) -> tuple[str, str]:
        return self.operator, self.case


@dataclass(frozen=True)
class Cost:
    """Median wall seconds, and the most memory that PyTorch's tensors held, weights included. A CPU has no peak."""

    seconds: float
    peak_bytes: int | None


@dataclass
class TrainingStep:
    """One contender of the training benchmark.

    Attributes:
        step: Forward, backward and the optimiser's update.
        differences: For the loss and some gradients, the distance from the first contender's, as a share of its size.
        problem: Why a peer could not run.
        error: A failure of any other contender, or anyone's wrong result.
    """

    contender: str
    layers: int
    tokens: int
    step: Cost | None = None
    forward_backward: Cost | None = None
    loss: float | None = None
    differences: dict[str, float] = field(default_factory=dict)
    problem: str | None = None
    error: str | None = None

    @property
    def key(self) -> tuple[str, int, int]:
        return self.contender, self.layers, self.tokens


@dataclass
class Sitting:
    """A later run that added to a file, on the same kind of card."""

    machine: dict[str, Any]
    roofs: Roofs = field(default_factory=Roofs)


@dataclass
class Report:
    """A run, so far.

    Attributes:
        problems: The parts that failed as a whole.
        pending: The steps that were asked for and have not been taken.
        resumed: The runs after the first. `machine` and `roofs` are the first's.
        others: Keys that somebody else added to the file. They are written back as they were.
    """

    machine: dict[str, Any]
    roofs: Roofs = field(default_factory=Roofs)
    rows: list[Row] = field(default_factory=list)
    host_time: HostTime | None = None
    first_calls: list[FirstCall] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    complete: bool = False
    training: list[TrainingStep] = field(default_factory=list)
    pending: list[str] = field(default_factory=list)
    resumed: list[Sitting] = field(default_factory=list)
    others: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def failed(self) -> bool:
        errors = [row.error for row in self.rows if not row.skipped] + [step.error for step in self.training]
        return bool(self.problems or self.roofs.problems) or any(errors)

    def means(self, of: Callable[[Row], float | None] = lambda row: row.ratio) -> dict[str, Mean]:
        means = {}
        for group in dict.fromkeys(row.group for row in self.rows):
            ratios = [of(row) for row in self.rows if row.group == group]
            if known := [ratio for ratio in ratios if ratio]:
                means[group] = Mean(statistics.geometric_mean(known), min(known), len(known), len(ratios) - len(known))
        return means

    def to_json(self) -> dict[str, Any]:
        means = {name: asdict(mean) for name, mean in self.means().items()}
        data = {"format": FORMAT.version, **asdict(self), "means": means}
        for row, plain in zip(self.rows, data["rows"], strict=True):
            plain.update(fastest_peer=row.fastest_peer, ratio=row.ratio, rate=row.rate, share=row.share(self.roofs))
        others = data.pop("others")
        return data | {key: value for key, value in others.items() if key not in data}

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, others: bool = False) -> Report:
        """What `save` wrote. Raises ValueError if the file is absent, damaged or too new.

        `others` keeps the keys that are not Pantile's, for a file that will be saved again.
        """
        data = FORMAT.read(path)
        report = checked(cls, data, path)
        ours = {*cls({}).to_json(), "comparison", "skipped"}  # the last two are of one command's `--json`
        report.others = {key: value for key, value in data.items() if others and key not in ours}
        return report

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces the file in one step, so that a run that is killed leaves a whole one."""
        FORMAT.write(path, self.to_json())


def describe(error: BaseException) -> str:
    """An exception in a few lines."""
    return f"{type(error).__name__}: " + "\n".join(str(error).strip().splitlines()[:4])[:500]
