"""Takes the first of the model's ranking that the compiler confirms."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from pantile.compiler.scheduler import Elsewhere, Pending, Scheduler, Trace, Trials
from pantile.compiler.scheduler.ranking import Ranker, Ranking
from pantile.compiler.scheduler.rates import FITTED_ON
from pantile.compiler.scheduler.reasons import explain
from pantile.compiler.scheduler.space import largest
from pantile.compiler.scheduler.wholes import resized_wholes
from pantile.compiler.scheduler.work import Work
from pantile.ir.errors import CompileError
from pantile.ir.schedule import Chosen, Schedule
from pantile.targets import Target

if TYPE_CHECKING:
    from concurrent.futures import Future

    from pantile.language.definition import Traced

_ATTEMPTS = 10
_LIKELY = 0.8  # of a thread's registers, by the model: past this a spill is worth a compile to rule out
_LIKELY_ELSEWHERE = 0.6  # on chips whose registers it was not fitted to
_RANKED = 24  # for the tuner
_REMEMBERED = 2048


class _Trusting:
    """Trials that find nothing wrong, and remember what they were asked."""

    def __init__(self, thorough: bool) -> None:
        self.thorough, self._fitting, self._flawless = thorough, list[Schedule](), list[Schedule]()

    def fits(self, schedule: Schedule) -> bool:
        self._fitting.append(schedule)
        return True

    def flaw(self, schedule: Schedule) -> None:
        self._flawless.append(schedule)

    def was_right(self, trials: Trials) -> bool:
        try:
            return all(map(trials.fits, self._fitting)) and not any(map(trials.flaw, self._flawless))
        except CompileError:
            return False


class Search(Scheduler):
    def __init__(self, given: Schedule, free: Sequence[str], trace: Trace, target: Target) -> None:
        self.given, self.target = given, target
        fixed = {**resized_wholes(trace, given.tile, target), **given.tile}
        probe = _probe(trace, fixed, free)
        sides = {name: probe.tiles[name] for name in free}
        self.work = Work(probe, free, lambda tiles: trace({**fixed, **sides, **tiles}).program)
        self._new_ranker = functools.partial(Ranker, self.work, probe.tiling, replace(given, tile=fixed), target)
        self.ranker = self._new_ranker()
        self._chosen: dict[object, Chosen] = {}
        self._guessed: dict[object, tuple[Chosen, _Trusting]] = {}
        self._jobs: dict[object, Future[Any] | None] = {}

    def choose(self, sizes: Mapping[str, int], trials: Trials) -> Chosen:
        rounded = self._bucket(sizes)
        if (found := self._chosen.get(key := (trials.thorough, *rounded.values()))) is None:
            if len(self._chosen) >= _REMEMBERED:
                self._chosen.clear()
            found, trusted = self._guessed.pop(key, (None, None))
            if found is None or trusted is None or not trusted.was_right(trials):
                found = self._choose(rounded, trials)
            self._chosen[key] = found
        return found

    def guess(self, sizes: Mapping[str, int], thorough: bool, elsewhere: Elsewhere | None = None) -> Chosen:
        if (found := self.known(sizes, thorough)) is not None:
            return found
        rounded = self._bucket(sizes)
        if (guessed := self._guessed.get(key := (thorough, *rounded.values()))) is None:
            if len(self._guessed) + len(self._jobs) >= _REMEMBERED:
                self._guessed, self._jobs = {}, {}
            if elsewhere and key not in self._jobs:
                self._jobs[key] = elsewhere(_guess, self._pickled, rounded, thorough)
            if elsewhere and (job := self._jobs.get(key)) and not job.done():
                raise Pending(job)
            job = self._jobs.pop(key, None)
            if job and not job.cancel() and job.done() and (made := job.result()):
                guessed = made[0]._replace(ranking=lambda: self._best(rounded)), made[1]
            else:
                guessed = self._choose(rounded, trusting := _Trusting(thorough)), trusting
            self._guessed[key] = guessed
        return guessed[0]

    @functools.cached_property
    def _pickled(self) -> bytes:
        blank = copy.copy(self)
        blank.ranker, blank._chosen, blank._guessed, blank._jobs = self._new_ranker(), {}, {}, {}
        return pickle.dumps(blank)

    def known(self, sizes: Mapping[str, int], thorough: bool) -> Chosen | None:
        return self._chosen.get((thorough, *self._bucket(sizes).values()))

    def _bucket(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Sizes are rounded up by at most a sixteenth, so that most new ones have been met before.

        Those of a GEMM's weight seldom change, and decide its waves, so they go only to a multiple of 32.
        """
        steady = self.ranker.gemms.steady if self.ranker.gemms else ()
        return {dim: -(-x // 32) * 32 if dim in steady and x > 512 else _rounded(x) for dim, x in sizes.items()}

    def _choose(self, sizes: Mapping[str, int], trials: Trials) -> Chosen:
        """Tiles that are given may leave no room for an emulated dot's pieces."""
        first, *others = self.ranker.rankings(sizes)
        chosen = self._confirm(first, sizes, trials)
        if others and chosen.schedule.emulate:
            with contextlib.suppress(CompileError):
                if trials.fits(chosen.schedule):
                    return chosen
            return self._confirm(others[0], sizes, trials)
        return chosen

    def _confirm(self, ranking: Ranking, sizes: Mapping[str, int], trials: Trials) -> Chosen:
        """Each failure also rules out those that are no better in that way. If all fail, the least bad is taken."""
        demand, scores, passed = ranking.demand, ranking.scores, list[tuple[Schedule, str]]()
        pressure, size = demand.pressure, np.broadcast_to(largest(self.work, demand.space.tiles), len(demand.space))
        taken, least = divmod(int(np.argmin(scores)), len(demand.space)), math.inf
        likely = _LIKELY if self.target.name == FITTED_ON else _LIKELY_ELSEWHERE
        for attempt in range(_ATTEMPTS):
            _, index = place = divmod(int(np.argmin(scores)), len(demand.space))
            schedule = ranking.schedule(*place)
            try:
                if not trials.fits(schedule):
                    why, worse = "does not fit in shared memory", demand.shared_bytes >= demand.shared_bytes[index]
                elif (trials.thorough or pressure[index] > likely) and (flaw := trials.flaw(schedule)):
                    why, worse = flaw[1], pressure >= (0.95 if attempt else 0.999) * pressure[index]
                    if flaw[0] < least:
                        taken, least = place, flaw[0]
                else:
                    taken = place
                    break
            except CompileError as error:  # it may take only some tiles, such as small ones or powers of two
                why = f"is refused: {error.message}"
                same = np.all([each == each[index] for each in demand.space.tiles.values()], axis=0)
                worse = same | (size >= max(size[index] / (1 + attempt // 3), size.min() + 1) if attempt else False)
                if attempt and len(sides := [demand.space.tiles[name] for name in self.work.free]) > 1:
                    worse = worse | (np.ptp(sides, axis=0) == 0)  # equal tiles would only hide a kernel's mistake
            passed.append((schedule, why))
            if np.isinf(scores := np.where(worse, np.inf, scores)).all():
                break
        (row, index), schedule = taken, ranking.schedule(*taken)
        is_flawed = pressure[index] > 1 or not demand.resident[index]
        microseconds = ranking.scores[taken] if is_flawed else ranking.fields[row].estimate.microseconds[index]
        others = [each for each in passed if each[0] != schedule]
        reasons = explain(self.given, schedule, demand, ranking.fields[row], index, len(ranking.fields), others)
        return Chosen(schedule, float(microseconds), reasons, lambda: self._best(sizes))

    def _best(self, sizes: Mapping[str, int]) -> list[Schedule]:
        return [*islice(self.ranker.rankings(sizes)[0].in_order(), _RANKED)]


_unpickled = functools.lru_cache(maxsize=32)(pickle.loads)


def _guess(pickled: bytes, sizes: Mapping[str, int], thorough: bool) -> tuple[Chosen, _Trusting]:
    """For another process."""
    search: Search = _unpickled(pickled)
    return search._choose(sizes, trusting := _Trusting(thorough))._replace(ranking=list), trusting


def _probe(trace: Trace, given: Mapping[str, int], free: Sequence[str]) -> Traced:
    """A kernel that reshapes its tiles is traced with odd ones, so that no reshape happens to do nothing."""
    first = trace(given)
    if first.tiling.arranged.intersection(free):
        with contextlib.suppress(CompileError):
            return trace({**given, **{name: 3 * first.tiles[name] for name in free}})
    return first


@functools.lru_cache(maxsize=_REMEMBERED)
def _rounded(size: int) -> int:
    step = max((1 << max(size - 1, 0).bit_length()) >> 5, 1)
    return -(-size // step) * step
