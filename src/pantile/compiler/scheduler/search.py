"""Ranks the candidates by the cost model, and takes the first that the compiler confirms."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from pantile.compiler.pipeline.overlap import can_overlap, can_overlap_operands
from pantile.compiler.scheduler import Trace, Trials
from pantile.compiler.scheduler.cost import Call, Estimate, Setting, Split, estimate, setting
from pantile.compiler.scheduler.demand import Demand
from pantile.compiler.scheduler.padding import padded_wholes
from pantile.compiler.scheduler.rates import RATES
from pantile.compiler.scheduler.reasons import explain
from pantile.compiler.scheduler.sizes import Numbers
from pantile.compiler.scheduler.space import LARGEST, candidates, largest
from pantile.compiler.scheduler.splits import Splitter
from pantile.compiler.scheduler.switches import Field, schedule_of
from pantile.compiler.scheduler.windows import worthwhile_windows
from pantile.compiler.scheduler.work import Work
from pantile.ir.errors import CompileError
from pantile.ir.schedule import Chosen, Schedule
from pantile.language.definition import Traced
from pantile.language.origins import Blame
from pantile.targets import Feature, Target

_ATTEMPTS = 10
_LIKELY = 0.85  # of a thread's registers, by the model: past this a spill is worth a compile to rule out
_SHORTEST = 64  # no size shortens a tile below this, so that small calls share their compiles
_RANKED = 24
_REMEMBERED = 2048

Ranked = tuple[Schedule, Demand, Call, list[Field]]


class Search:
    def __init__(self, given: Schedule, free: Sequence[str], trace: Trace, target: Target) -> None:
        given = replace(given, tile={**padded_wholes(trace, given.tile, target), **given.tile})
        probe = _probe(trace, given.tile, free)
        self.given, self.target, self._grains = given, target, probe.tiling.multiples
        sides = {name: probe.tiles[name] for name in free}
        self.work = Work(probe, free, lambda tiles: trace({**given.tile, **sides, **tiles}).program)
        self._dims = {name: probe.tiling.dims.get(name, set()) for name in free}
        self._splitter = Splitter(self.work, given, target)
        self._demands: dict[object, Demand] = {}
        self._chosen: dict[object, Chosen] = {}

    @cached_property
    def _may_overlap(self) -> bool:
        computed = any(any(dot.computed) for dot in self.work.dots) and self.target.has_async_mma
        return computed and (
            can_overlap(self.work.probe) or (len(self.work.dots) == 1 and can_overlap_operands(self.work.probe))
        )

    def choose(self, sizes: Mapping[str, int], trials: Trials) -> Chosen:
        """Sizes are rounded up by at most a sixteenth, so that most new ones have been met before."""
        rounded = {dim: _rounded(size) for dim, size in sizes.items()}
        if (found := self._chosen.get(key := (trials.thorough, *rounded.values()))) is None:
            if len(self._chosen) >= _REMEMBERED:
                self._chosen.clear()
            found = self._chosen[key] = self._choose(rounded, trials)
        return found

    def _choose(self, sizes: Mapping[str, int], trials: Trials) -> Chosen:
        """Tiles that are given may leave no room for an emulated dot's pieces."""
        first, *others = self._rankings(sizes)
        chosen = self._confirm(first, sizes, trials)
        if others and chosen.schedule.emulate:
            with contextlib.suppress(CompileError):
                if trials.fits(chosen.schedule):
                    return chosen
            return self._confirm(others[0], sizes, trials)
        return chosen

    def _confirm(self, ranked: Ranked, sizes: Mapping[str, int], trials: Trials) -> Chosen:
        given, demand, call, fields = ranked
        scores, passed = _scores(demand, fields), list[tuple[Schedule, str]]()
        pressure, size = demand.spills, np.broadcast_to(largest(self.work, demand.space.tiles), len(demand.space))

        def best() -> tuple[Field, int, Schedule]:
            row, index = divmod(int(np.argmin(scores)), len(demand.space))
            return fields[row], index, schedule_of(given, demand, call, fields[row], index)

        fallback, least = best(), math.inf
        for attempt in range(_ATTEMPTS):
            _, index, schedule = found = best()
            try:
                if not trials.fits(schedule):
                    why, worse = "does not fit in shared memory", demand.shared_bytes >= demand.shared_bytes[index]
                elif (trials.thorough or pressure[index] > _LIKELY) and (flaw := trials.flaw(schedule)):
                    why, worse = flaw[1], pressure >= (0.95 if attempt else 0.999) * pressure[index]
                    if flaw[0] < least:
                        fallback, least = found, flaw[0]
                else:
                    fallback = found
                    break
            except CompileError as error:  # it may take only some tiles, such as small ones or powers of two
                why = f"is refused: {error.message}"
                same = np.all([each == each[index] for each in demand.space.tiles.values()], axis=0)
                worse = same | (size >= size[index] / (1 + attempt // 3) if attempt else False)
            passed.append((schedule, why))
            if np.isinf(scores := np.where(worse, np.inf, scores)).all():
                break
        field, index, schedule = fallback
        passed = [each for each in passed if each[0] != schedule]
        flawed = pressure[index] > 1 or not demand.resident[index]
        reasons = explain(
            replace(given, emulate=self.given.emulate), schedule, demand, field, index, len(fields), passed
        )
        return Chosen(
            schedule,
            float(_scores(demand, [field])[0, index] if flawed else field.estimate.microseconds[index]),
            reasons,
            lambda: [*self._ranking(sizes)],
        )

    def _rankings(self, sizes: Mapping[str, int]) -> list[Ranked]:
        """With float32 dots on FMAs and, where that is open, emulated. The better comes first."""
        found = [self._rank(sizes)]
        is_open = self.given.emulate is None and self.target.has(Feature.FLOAT32_EMULATION)
        if is_open and any(dot.exact for dot in self.work.dots):
            found.append(self._rank(sizes, emulate=True))
            found.sort(key=lambda each: _scores(each[1], each[3]).min())
        return found

    def _rank(self, sizes: Mapping[str, int], *, emulate: bool = False) -> Ranked:
        given, work = replace(self.given, emulate=True) if emulate else self.given, self.work
        if not given.privatize and given.persistent is not False and any(x.kind == "atomic" for x in work.accesses):
            windows = worthwhile_windows(work.probe, sizes, self.target)
            given = replace(given, privatize=windows, persistent=True) if windows else given
        longest = {
            name: max((sizes.get(dim, LARGEST) for dim in dims), default=LARGEST) for name, dims in self._dims.items()
        }
        reach = {
            name: min(max(1 << max(size - 1, 0).bit_length(), _SHORTEST), LARGEST) for name, size in longest.items()
        }
        if (demand := self._demands.get(key := (given, *reach.values()))) is None:
            space = candidates(work, given, reach, self._grains, self.target)
            demand = Demand(work, space, given, self._may_overlap, self.target)
            if 0 < len(kept := _contenders(demand)) < len(space):
                demand = Demand(work, space[kept], given, self._may_overlap, self.target)
            self._demands[key] = demand
        call = Call(work, sizes)
        whole = _fields(demand, call, given, Split())
        best = int(np.argmin(_scores(demand, whole)))
        splits = self._splitter.worth_trying(demand, call, whole[0].setting.blocks, best)
        fields = [field for split in splits for field in _fields(demand, call, given, split)]
        return given, demand, call, fields if fields and given.split else [*whole, *fields]

    def _ranking(self, sizes: Mapping[str, int]) -> Iterator[Schedule]:
        """The best of each tiling, and each with its best other split."""
        given, demand, call, fields = self._rankings(sizes)[0]
        seen: set[object] = set()
        for place in np.argsort(_scores(demand, fields), axis=None, kind="stable"):
            row, index = divmod(int(place), len(demand.space))
            split = fields[row].split
            key = (*(each[index] for each in demand.space.tiles.values()), split.dim, split.in_cluster)
            if key not in seen:
                seen.add(key)
                yield schedule_of(given, demand, call, fields[row], index)
            if len(seen) == _RANKED:
                return


def _probe(trace: Trace, given: Mapping[str, int], free: Sequence[str]) -> Traced:
    """A kernel that reshapes its tiles is traced with odd ones, so that no reshape happens to do nothing."""
    first = trace(given)
    if any(use.tile in free and use.blame is Blame.ARRANGED for use in first.tiling.uses):
        with contextlib.suppress(CompileError):
            return trace({**given, **{name: 3 * first.tiles[name] for name in free}})
    return first


def _fields(demand: Demand, call: Call, given: Schedule, split: Split) -> list[Field]:
    """One for each of the split's ways, all priced at once."""
    how = setting(demand, call, given, split)
    found = estimate(demand, call, split, how)
    shape = np.atleast_2d(how.blocks).shape

    def row(values: Numbers, number: int) -> Numbers:
        return np.broadcast_to(values, shape)[number]

    return [
        Field(
            split._replace(parts=row(split.parts, i), in_cluster=bool(row(split.in_cluster, i)[0])),
            Setting(how.counts, row(how.blocks, i), row(how.persistent, i), row(how.paired, i), how.axis),
            Estimate(row(found.microseconds, i), {name: row(each, i) for name, each in found.limits.items()}),
        )
        for i in range(shape[0])
    ]


def _rounded(size: int) -> int:
    step = max((1 << max(size - 1, 0).bit_length()) >> 5, 1)
    return -(-size // step) * step


def _contenders(demand: Demand) -> Numbers:
    """The candidates that fit. Of those with dots, only the quickest for each tiling and number of resident blocks."""
    is_even = demand.space.warps & (demand.space.warps - 1) == 0  # only warpgroups share a tile in threes
    (kept,) = np.nonzero((demand.resident > 0) & (demand.spills <= 1) & (demand.asynchronous | is_even))
    if not demand.work.dots:
        return kept
    steps = ((16 if region.loops else 1, step) for region, step in demand.steps.items())
    length = sum(times * (step.chain + step.wait + step.tensor + step.issue) for times, step in steps)
    length = (length + RATES.cramped * demand.cramped) * demand.habit
    kept = kept[np.argsort(length[kept], kind="stable")]
    keys = np.array([each[kept] for each in (*demand.space.tiles.values(), np.minimum(demand.resident, 4))])
    return np.sort(kept[np.unique(keys, axis=1, return_index=True)[1]]) if len(kept) else kept


def _scores(demand: Demand, fields: Sequence[Field]) -> Numbers:
    """Where no candidate should fit, the one that comes nearest is the best."""
    excess = np.maximum(demand.spills, np.maximum(demand.shared_bytes / demand.target.shared_bytes, 1)) ** 8
    habits = (demand.habit + RATES.split * (field.split.dim is not None) for field in fields)
    return np.array([field.estimate.microseconds * habit * excess for field, habit in zip(fields, habits, strict=True)])
