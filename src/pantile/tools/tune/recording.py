"""The call that is being tuned, recorded once. Host code never sees a schedule, so a candidate only swaps a kernel."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pantile.language.context import setting
from pantile.runtime.array import Array, Memory
from pantile.runtime.compiled import Compiled
from pantile.runtime.inspection import map_tensors
from pantile.runtime.kernel import stand_in
from pantile.runtime.recorder import Plan, arrays_in, recording
from pantile.runtime.tuned import Choice
from pantile.targets import Target


@dataclass(frozen=True, eq=False)
class Site:
    """The launches of a plan, by their positions, that one entry would serve."""

    choice: Choice
    steps: list[int]


@dataclass(frozen=True)
class Recorded:
    """A plan under the default schedules.

    Attributes:
        given: The call's tensors or specs, in the order in which the plan takes them.
        incoming: The gradients of the outputs, which the plan takes after those.
    """

    plan: Plan
    given: list[Any]
    incoming: list[Memory]
    sites: list[Site]

    def using(self, kernels: Mapping[int, Compiled]) -> Plan:
        """The plan to run, with other kernels at these positions."""
        plan = replace(self.plan, steps=[], written=set(self.plan.written), choices=None)
        for position, step in enumerate(self.plan.steps):
            plan.add(step._replace(kernel=kernels.get(position, step.kernel)))
        return plan


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def record(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], target: Target, backward: bool = False
) -> Recorded:
    """Runs the host code, which needs no data."""
    given: list[Any] = []

    def stand(name: str, value: Any) -> Array:
        array = stand_in(name_of(function), name, value)
        array.memory.position = len(given)
        given.append(value)
        return array

    args, kwargs = map_tensors(function, args, kwargs, stand)
    with setting(recording, Plan(target, backward, choices={})) as plan:
        results = function(*args, **kwargs)
    written = sorted((memory for memory in plan.written if memory.position is not None), key=lambda m: m.position or 0)
    plan.results = [*arrays_in([results, plan.gradients]), *(memory.whole() for memory in written)]
    incoming = [array.memory for array in plan.incoming]
    for position, memory in enumerate(incoming, len(given)):
        memory.position = position
    sites: dict[str, Site] = {}
    for position, choice in (plan.choices or {}).items():
        if position < len(plan.steps):  # a grid with no programs is not launched
            identity = json.dumps([id(choice.kernel), choice.key, repr(choice.default)])
            sites.setdefault(identity, Site(choice, [])).steps.append(position)
    return Recorded(plan, given, incoming, list(sites.values()))
