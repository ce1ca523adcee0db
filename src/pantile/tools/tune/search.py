"""Finds each kernel's best schedule for a call: prune, compile, check, time, and keep what wins clearly."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from pantile.backends.codegen import interrupts
from pantile.backends.device import DeviceError
from pantile.ir.schedule import Schedule
from pantile.runtime import tuned
from pantile.runtime.compiled import Compiled, machine_code
from pantile.runtime.inspection import forget_plans
from pantile.runtime.tuned import Choice, TuningError
from pantile.tools.tune import store
from pantile.tools.tune.builders import Builders, summary
from pantile.tools.tune.neighbours import first_round, neighbours
from pantile.tools.tune.recording import Recorded, Site

if TYPE_CHECKING:
    from pantile.testing.timing import Clock, Replay
    from pantile.tools.tune.trials import Trials, Variant

MARGIN = 0.02
"""The least share of the default's time that a winner saves."""

_FINALISTS = 3
_HOPELESS = 1.1  # times the best so far: such a candidate is replayed only once
_CLIMBS = 3  # rounds of neighbours, each around the best of the last


@dataclass(frozen=True)
class Tuned:
    """What tuning found for one kernel of a call. Times are those of the whole call.

    Attributes:
        kernel: Its name.
        sizes: The size of each named dimension.
        schedule: The one that calls now use.
        default: The kernel's own, which is also `schedule` unless another won.
        seconds: With `schedule`.
        default_seconds: With `default`.
        timed: How many other schedules were timed.
        rejected: Why each of the rest was not.
    """

    kernel: str
    sizes: dict[str, int]
    schedule: Schedule
    default: Schedule
    seconds: float
    default_seconds: float
    timed: int
    rejected: dict[Schedule, str] = field(repr=False)


class Candidate(NamedTuple):
    schedule: Schedule
    compiled: Compiled


class Candidates:
    """The candidates for one site. They compile in the background from the moment that they are entered."""

    def __init__(self, site: Site, builders: Builders) -> None:
        self.site, self._builders, choice = site, builders, site.choice
        self.default = Candidate(choice.default, choice.select(choice.default))
        self.rejected: dict[Schedule, str] = {}
        self._waiting: list[Candidate] = []
        self._seen = {self.default.compiled}
        self._sources: set[object] = set()
        listed = choice.candidates()
        self.is_open = listed is None
        self.enter(first_round(self.default.compiled, choice.call.sizes) if listed is None else listed)

    def __len__(self) -> int:
        return len(self._waiting) + len(self.rejected)

    def enter(self, schedules: Iterable[Schedule]) -> None:
        choice = self.site.choice
        for schedule in schedules:
            if not isinstance(schedule, Schedule):
                raise TypeError(f"{choice.kernel.name}: each candidate must be a Schedule, got {schedule!r}")
            try:
                compiled = choice.select(schedule)
            except Exception as error:  # the kernel's own Python runs here, and may refuse a tile in any way
                self.rejected[schedule] = f"does not compile: {summary(error)}"
                continue
            if compiled not in self._seen:
                self._seen.add(compiled)
                self._waiting.append(Candidate(schedule, compiled))
                self._builders.submit(compiled)

    def survivors(self) -> Iterator[Candidate]:
        """Those entered so far that compile, fit the chip no worse than the default, and are new machine code."""
        usual = self.default.compiled.resources
        self._sources.add(_code(self.default.compiled))
        while self._waiting:
            schedule, compiled = candidate = self._waiting.pop(0)
            if problem := interrupts.result(self._builders.submit(compiled)):
                self.rejected[schedule] = f"does not compile: {problem}"
            elif compiled.resources.spill_bytes > usual.spill_bytes:
                self.rejected[schedule] = f"spills registers: {compiled.resources.spill_bytes} bytes"
            elif len(compiled.resources.notices) > len(usual.notices):
                self.rejected[schedule] = f"loses an optimisation: {compiled.resources.notices[0]}"
            elif _code(compiled) not in self._sources:
                self._sources.add(_code(compiled))
                yield candidate


def _code(compiled: Compiled) -> object:
    entry = machine_code(compiled)
    return entry.source.text, entry.launch, entry.grid, max(compiled.schedule.split.values(), default=1)


def entry_for(choice: Choice) -> tuned.Entry | None:
    """The user's entry for exactly this call, if it has one that is not stale."""
    entries = tuned.table(tuned.path()).get(choice.key["kernel"], ())
    return next((entry for entry in entries if _is_for(choice, entry)), None)


def _is_for(choice: Choice, entry: tuned.Entry) -> bool:
    same = entry["kernel"] == choice.key["kernel"] and choice.matches(entry) and not choice.distance(entry)
    return same and isinstance(choice.judge(entry), Schedule)


def prepare(recorded: Recorded, sites: Iterable[Site], builders: Builders) -> list[Candidates]:
    """Starts all compiling, and gives the candidates of each site that has any."""
    for step in recorded.plan.steps:
        builders.submit(step.kernel)
    return [found for site in sites if len(found := Candidates(site, builders))]


def search(
    recorded: Recorded,
    searches: Sequence[Candidates],
    builders: Builders,
    tensors: Sequence[Any],
    clock: Clock,
    card: str,
) -> Iterator[Tuned]:
    """Tunes one site after another, and stores each result before it yields it."""
    from pantile.tools.tune.trials import Trials

    if not searches:
        return
    for step in recorded.plan.steps:
        interrupts.result(builders.submit(step.kernel))  # if a default has failed, the first run says how
    trials = Trials(recorded, tensors, clock)
    settled: dict[int, Compiled] = {}
    for each in searches:
        winner, result = _Search(recorded, settled, each, trials, clock).run()
        _keep(each.site.choice, winner, result, card)
        settled.update(dict.fromkeys(each.site.steps, winner.compiled))
        yield result


@dataclass
class _Search:
    recorded: Recorded
    settled: dict[int, Compiled]
    candidates: Candidates
    trials: Trials
    clock: Clock

    def run(self) -> tuple[Candidate, Tuned]:
        from pantile.testing import timing

        default, choice = self.candidates.default, self.candidates.site.choice
        replays = {default: self.trials.capture(self._variant(default))}
        times = {default: self._glance(replays[default], float("inf"))}
        centre = default
        for climb in range(_CLIMBS if self.candidates.is_open else 1):
            if climb:
                best = min(times, key=times.__getitem__)
                if times[best] >= (1 - MARGIN) * times[centre]:
                    break
                self.candidates.enter(neighbours((centre := best).compiled, choice.call.sizes))
            for candidate in self.candidates.survivors():
                if (replay := self._check(candidate)) is not None:
                    replays[candidate], times[candidate] = replay, self._glance(replay, min(times.values()))
        # The fastest of many glances is partly luck, so the decision rests on a benchmark of its own.
        finalists = sorted((each for each in times if each is not default), key=times.__getitem__)[:_FINALISTS]
        shortlist = [default, *(each for each in finalists if times[each] < _HOPELESS * min(times.values()))]
        final = timing.interleave(self.clock.rest, {str(i): replays[each] for i, each in enumerate(shortlist)})
        results = dict(zip(shortlist, final.values(), strict=True))
        clear = [each for each in shortlist if wins(results[each].samples, results[default].samples)]
        winner = min(clear, key=lambda each: results[each].seconds, default=default)
        seconds = results[winner].seconds, results[default].seconds
        names = choice.kernel.name, choice.key["sizes"], winner.schedule, default.schedule
        return winner, Tuned(*names, *seconds, len(times) - 1, self.candidates.rejected)

    def _variant(self, candidate: Candidate) -> Variant:
        kernels = {**self.settled, **dict.fromkeys(self.candidates.site.steps, candidate.compiled)}
        return self.trials.variant(self.recorded.using(kernels))

    def _check(self, candidate: Candidate) -> Replay | None:
        from torch import OutOfMemoryError

        try:
            variant = self._variant(candidate)
            if self.trials.is_right(variant):
                return self.trials.capture(variant)
            self.candidates.rejected[candidate.schedule] = "gives another result"
        except DeviceError as error:
            self.candidates.rejected[candidate.schedule] = f"does not launch: {error}"
        except OutOfMemoryError:
            raise
        except RuntimeError as error:  # a fault spoils the process's use of the GPU, so nothing more can be timed
            name = self.candidates.site.choice.kernel.name
            raise TuningError(f"{name} failed with {candidate.schedule}: {error}") from error
        return None

    def _glance(self, replay: Replay, best: float) -> float:
        samples: list[float] = []
        while len(samples) < 3 and not (samples and min(samples) > _HOPELESS * best):
            self.clock.rest()
            samples.append(replay())
        return statistics.median(samples)


def wins(samples: Sequence[float], default: Sequence[float]) -> bool:
    """Whether the median is lower by the margin, and the samples do not overlap once each side loses an outlier."""
    lower = statistics.median(samples) < (1 - MARGIN) * statistics.median(default)
    return lower and sorted(samples)[-2] < sorted(default)[1]


def _keep(choice: Choice, winner: Candidate, result: Tuned, card: str) -> None:
    """An entry is stored when the default wins too: it goes before a shipped one, and spares tuning again."""
    entry = {
        **choice.key,
        "schedule": None if winner.schedule is choice.default else winner.schedule._given(),
        "microseconds": round(result.seconds * 1e6, 2),
        "default": choice.default._given(),
        "default_microseconds": round(result.default_seconds * 1e6, 2),
        "card": card,
        "program": tuned.fingerprint(winner.compiled),
    }
    store.save(tuned.path(), entry, lambda old: _is_for(choice, old))
    forget_plans()  # warm calls never look at the file
