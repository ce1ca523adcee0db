"""The ways of splitting a kernel's loops that the search prices."""

from __future__ import annotations

from functools import cached_property, reduce

import numpy as np

from pantile.compiler.analysis.splitting import MOST_IN_CLUSTER, Splittable, dimension_of, splittable
from pantile.compiler.scheduler.cost import Call, Split, steps_of
from pantile.compiler.scheduler.demand import Demand
from pantile.compiler.scheduler.sizes import Numbers, count
from pantile.compiler.scheduler.work import Work
from pantile.ir.core import Op
from pantile.ir.schedule import Schedule
from pantile.targets import Target

_IN_CLUSTER = (2, 3, 4, 6, 8)
_FULL = 4  # waves, past which a split gains nothing but room in L2


class Splitter:
    def __init__(self, work: Work, given: Schedule, target: Target) -> None:
        self._work, self._given, self._target = work, given, target

    @cached_property
    def possible(self) -> dict[str, Splittable]:
        return splittable(self._work.probe, self._target)

    def worth_trying(self, demand: Demand, call: Call, blocks: Numbers, best: int) -> list[Split]:
        """`blocks` and `best` are those with no split. A split that the schedule gives is the only one."""
        for dim, parts in self._given.split.items():
            if parts == 1 or dim not in self.possible:
                return []
            return [self._split(demand, dim, [parts], [parts <= MOST_IN_CLUSTER and not self._given.cluster])]
        chips = self._target.multiprocessors
        is_full = blocks[best] > _FULL * chips * demand.resident[best] or demand.private
        if not call.trips or (is_full and not self._work.rereads):
            return []
        found = []
        for dim, how in self.possible.items():
            clustered = _IN_CLUSTER if how.in_cluster and not self._given.cluster else ()
            steps = reduce(np.maximum, (steps_of(loop, demand, call, Split()) for loop in self._loops(dim)), 1)
            filled = () if is_full else [chips * np.maximum(demand.resident // n, 1) for n in (np.inf, 2, 1)]
            launched = [np.clip(each // blocks, 2, np.maximum(steps // 1, 2)) for each in filled]
            if not self._work.dots:  # parts with no step would leave the multiprocessors unevenly loaded
                launched = [np.maximum(np.ceil(steps / np.ceil(steps / each)), 2) for each in launched]
            if counts := [*clustered, *launched]:
                found.append(self._split(demand, dim, counts, [True] * len(clustered) + [False] * len(launched)))
        return found

    def _loops(self, dim: str) -> tuple[Op, ...]:
        ends = (region.loops[-1] for region in self._work.regions if region.loops)
        return tuple(loop for loop in ends if dimension_of(self._work.probe, loop) == dim)

    def _split(self, demand: Demand, dim: str, counts: list[Numbers], in_cluster: list[bool]) -> Split:
        work, how, loops = self._work, self.possible[dim], self._loops(dim)
        parts = np.array([np.broadcast_to(each, len(demand.space)) for each in counts], float)
        carried = (work.shape(value) for loop in loops for value in loop.results)
        kept = (tuple(size for size in shape if dim not in size.tiles) for shape in carried)
        partials = 4 * sum(count(shape, demand.space.tiles) for shape in kept)
        return Split(
            dim, loops, parts, partials, np.array(in_cluster)[:, None] & how.in_cluster, how.launches - 1, how.scans
        )
