"""The ways of splitting a kernel's loops that the search prices."""

from __future__ import annotations

from pantile.compiler.scheduler.cost import Call, Estimate, Split
from pantile.compiler.scheduler.demand import Demand
from pantile.compiler.scheduler.work import Work
from pantile.ir.schedule import Schedule
from pantile.targets import Target


class Splitter:
    def __init__(self, work: Work, given: Schedule, target: Target) -> None:
        self._given = given

    def worth_trying(self, demand: Demand, call: Call, whole: Estimate) -> list[Split]:
        return [Split(dim, parts) for dim, parts in self._given.split.items()]
