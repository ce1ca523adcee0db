"""Prices every candidate for a call, under each way of splitting that is worth a look."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pantile.compiler.pipeline.overlap import can_overlap, can_overlap_operands
from pantile.compiler.scheduler import gemms
from pantile.compiler.scheduler.cost import Call, Estimate, Setting, Split, estimate, setting
from pantile.compiler.scheduler.demand import Demand
from pantile.compiler.scheduler.rates import RATES
from pantile.compiler.scheduler.sizes import Numbers
from pantile.compiler.scheduler.space import LARGEST, candidates, furthest
from pantile.compiler.scheduler.splits import Splitter
from pantile.compiler.scheduler.switches import Field, schedule_of
from pantile.compiler.scheduler.windows import worthwhile_windows
from pantile.compiler.scheduler.work import Work
from pantile.ir.schedule import Schedule
from pantile.targets import Feature, Target

if TYPE_CHECKING:
    from pantile.language.context import Tiling

_SHORTEST = 64  # no size shortens a tile below this, so that small calls share their compiles


class Ranking(NamedTuple):
    """`scores` has a row for each field and a column for each candidate. The least is the best."""

    given: Schedule
    demand: Demand
    call: Call
    fields: list[Field]
    scores: Numbers

    def schedule(self, row: int, index: int) -> Schedule:
        return schedule_of(self.given, self.demand, self.call, self.fields[row], index)

    def in_order(self) -> Iterator[Schedule]:
        """The best of each tiling, without a split and with each kind."""
        seen: set[object] = set()
        for place in np.argsort(self.scores, axis=None, kind="stable"):
            row, index = divmod(int(place), len(self.demand.space))
            if np.isinf(self.scores[row, index]):
                return
            split = self.fields[row].split
            key = (*(each[index] for each in self.demand.space.tiles.values()), split.dim, split.in_cluster)
            if key not in seen:
                seen.add(key)
                yield self.schedule(row, index)


class Ranker:
    def __init__(self, work: Work, tiling: Tiling, given: Schedule, target: Target) -> None:
        self._work, self._tiling, self._given, self._target = work, tiling, given, target
        self._splitter = Splitter(work, given, target)
        is_gemm = gemms.suits(work, given, tiling.multiples, target)
        self.gemms = gemms.Gemms(work, self._splitter, target) if is_gemm else None
        self._demands: dict[object, Demand] = {}

    def rankings(self, sizes: Mapping[str, int]) -> list[Ranking]:
        """With float32 dots on FMAs and, where that is open, emulated. The better comes first."""
        given, work, target = self._given, self._work, self._target
        if self.gemms and (whole := self.gemms.problem(sizes)):
            return [Ranking(self.gemms.given, self.gemms.demand, Call(work, sizes), *self.gemms.fields(whole))]
        if not given.privatize and given.persistent is not False and any(x.kind == "atomic" for x in work.accesses):
            windows = worthwhile_windows(work.probe, sizes, target)
            given = replace(given, privatize=windows, persistent=True) if windows else given
        found = [self._rank(given, sizes)]
        if given.emulate is None and target.has(Feature.FLOAT32_EMULATION) and any(dot.exact for dot in work.dots):
            found.append(self._rank(replace(given, emulate=True), sizes))
        return sorted(found, key=lambda ranking: float(ranking.scores.min()))

    def _rank(self, given: Schedule, sizes: Mapping[str, int]) -> Ranking:
        demand, call = self._demand(given, sizes), Call(self._work, sizes)
        fields = _fields(demand, call, given, Split())
        best = int(np.argmin(_scores(demand, fields)))
        splits = self._splitter.worth_trying(demand, call, fields[0].setting.blocks, best)
        others = [field for split in splits for field in _fields(demand, call, given, split)]
        fields = others if others and given.split else [*fields, *others]
        return Ranking(given, demand, call, fields, _scores(demand, fields))

    def _demand(self, given: Schedule, sizes: Mapping[str, int]) -> Demand:
        work, target, reach = self._work, self._target, {}
        for name in work.free:
            longest = max((sizes.get(dim, LARGEST) for dim in self._tiling.dims.get(name, ())), default=LARGEST)
            reach[name] = min(max(1 << max(longest - 1, 0).bit_length(), _SHORTEST), furthest(work, name))
        if (demand := self._demands.get(key := (given, *reach.values()))) is None:
            space = candidates(work, given, reach, self._tiling.multiples, target)
            demand = Demand(work, space, given, self._may_overlap, target)
            if 0 < len(kept := _contenders(demand)) < len(space):
                demand = Demand(work, space[kept], given, self._may_overlap, target)
            self._demands[key] = demand
        return demand

    @cached_property
    def _may_overlap(self) -> bool:
        """Making the operands of several dots a step early measured slower than leaving them."""
        dots, probe = self._work.dots, self._work.probe
        if not (self._target.has_async_mma and any(any(dot.computed) for dot in dots)):
            return False
        return can_overlap(probe) or (len(dots) == 1 and can_overlap_operands(probe))


def _fields(demand: Demand, call: Call, given: Schedule, split: Split) -> list[Field]:
    """One for each of the split's ways, all priced at once."""
    how = setting(demand, call, given, split)
    found = estimate(demand, call, split, how)
    shape = np.atleast_2d(how.blocks).shape

    def row(values: Numbers, number: int) -> Numbers:
        return (values if getattr(values, "shape", ()) == shape else np.broadcast_to(values, shape))[number]

    return [
        Field(
            split._replace(parts=row(split.parts, i), in_cluster=bool(row(split.in_cluster, i)[0])),
            Setting(how.counts, row(how.blocks, i), row(how.persistent, i), row(how.paired, i), how.axis),
            Estimate(row(found.microseconds, i), {name: row(each, i) for name, each in found.limits.items()}),
        )
        for i in range(shape[0])
    ]


def _contenders(demand: Demand) -> Numbers:
    """The candidates that fit. Of those with dots, only the quickest for each tiling and number of resident blocks."""
    is_even = demand.space.warps & (demand.space.warps - 1) == 0  # only warpgroups share a tile in threes
    (kept,) = np.nonzero((demand.resident > 0) & (demand.pressure <= 1) & (demand.transfers.asynchronous | is_even))
    if not demand.work.dots:
        return kept
    steps = ((16 if region.loops else 1, step) for region, step in demand.steps.items())
    length = sum(times * (step.chain + step.wait + step.tensor + step.issue) for times, step in steps)
    length = (length + RATES.cramped * demand.cramped) * demand.habit
    kept = kept[np.argsort(length[kept], kind="stable")]
    keys = np.array([each[kept] for each in (*demand.space.tiles.values(), np.minimum(demand.resident, 4))])
    order = np.lexsort(keys)  # stable, and far quicker than `unique` along an axis
    return np.sort(kept[order[np.diff(keys[:, order], prepend=-1).any(0)]])


def _scores(demand: Demand, fields: Sequence[Field]) -> Numbers:
    """Where no candidate should fit, the one that comes nearest is the best."""
    excess = np.maximum(demand.pressure, np.maximum(demand.shared_bytes / demand.target.shared_bytes, 1)) ** 8
    habits = (demand.habit + RATES.split * (field.split.dim is not None) for field in fields)
    return np.array([field.estimate.microseconds * habit * excess for field, habit in zip(fields, habits, strict=True)])
