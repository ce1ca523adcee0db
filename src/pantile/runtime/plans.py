"""The gate that every call passes: it checks the tensors, then finds the plan for such a call or records one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from pantile.backends import simulation
from pantile.language.context import setting
from pantile.language.packing import packs
from pantile.runtime import frameworks, overlap, replay
from pantile.runtime.array import Array, Memory
from pantile.runtime.frameworks import Description, Place
from pantile.runtime.movement import copy
from pantile.runtime.overlap import Hazard, Sweep
from pantile.runtime.precision import allows_tf32
from pantile.runtime.recorder import HostCode, Plan, Result, record
from pantile.runtime.spec import as_dtype
from pantile.runtime.tables import remember

LIMIT = 2048
"""Plans that one kernel or operator keeps."""

interceptor: Callable[[Plan, Place], replay.Replay] | None = None
"""If set, makes the replay of each plan that any thread records. Plans from before are not affected."""


def meeting(hazards: tuple[Hazard, ...] | Sweep, addresses: Sequence[int]) -> list[Hazard]:
    if isinstance(hazards, Sweep):
        return hazards.meeting(addresses)
    return [each for each in hazards if each.low < addresses[each.written] - addresses[each.other] < each.high]


class Ready(NamedTuple):
    """A plan that can be replayed for as long as `valid()` holds."""

    valid: Callable[[], bool]
    replay: replay.Replay
    hazards: tuple[Hazard, ...] | Sweep
    on_gpu: bool


Keep = Callable[[Ready], object] | None


def wrapping(keep: Keep, around: Callable[..., Any]) -> Keep:
    """Offers `keep` each plan with `around` as its replay, which takes the plan's own as a first argument."""
    return keep and (lambda ready: keep(ready._replace(replay=functools.partial(around, ready.replay))))


class Plans:
    """The plans of one piece of host code, which may write any of its tensors, none, or those at some positions."""

    def __init__(self, owner: str, *, may_write: bool | tuple[int, ...]) -> None:
        self.owner = owner
        self._may_write = may_write
        self._table: dict[Hashable, Ready] = {}

    def run(
        self,
        names: Sequence[str],
        tensors: Sequence[Any],
        options: Hashable,
        code: HostCode,
        scalars: Sequence[Any] = (),
        keep: Keep = None,
    ) -> tuple[Any, ...]:
        """Does what `code` would do with these tensors. `options` must cover all else that the code depends on.

        `keep` is offered the plan if it runs on a GPU, and takes the tensors as they are.
        """
        framework = frameworks.common(self.owner, names, tensors)
        usable, descriptions, addresses = framework.describe(self.owner, names, tensors)
        simulated = simulation.active.get()
        # By identity, since hashing a target is slow. The plan keeps it alive.
        key = (descriptions, options, simulated and id(simulated.target))
        ready = self._table.get(key)
        if ready is None or not ready.valid():
            place = self._place(framework, names, descriptions)
            ready = remember(self._table, key, self._prepare(place, names, descriptions, code), LIMIT)
        if near := meeting(ready.hazards, addresses):
            shared = (key, *[(each, addresses[each.written] - addresses[each.other]) for each in near])
            ready = self._table.get(shared)
            if ready is None or not ready.valid():
                place, safe = self._place(framework, names, descriptions), self._separate(code, near, addresses)
                ready = remember(self._table, shared, self._prepare(place, names, descriptions, safe), LIMIT)
        elif keep is not None and ready.on_gpu and not any(each and each.flaw for each in descriptions):
            keep(ready)
        return ready.replay(usable, addresses, scalars)

    def _place(
        self, framework: frameworks.Framework, names: Sequence[str], descriptions: Sequence[Description | None]
    ) -> Place:
        present = [(name, each.device) for name, each in zip(names, descriptions, strict=True) if each is not None]
        first, device = present[0] if present else ("", None)
        for name, other in present:
            if other != device:
                raise ValueError(f"{self.owner}: {name} is on {other} but {first} is on {device}")
        return framework.place(device, f"{self.owner}: {first}")

    def _prepare(
        self, place: Place, names: Sequence[str], descriptions: Sequence[Description | None], code: HostCode
    ) -> Ready:
        arrays: list[Array | None] = [None] * len(names)
        for position, (name, each) in enumerate(zip(names, descriptions, strict=True)):
            if each is not None:
                dtype = as_dtype(each.dtype, f"{self.owner}: the dtype of {name}")
                arrays[position] = Memory(dtype, tuple(each.shape), each.strides, position, name, each.phase).whole()
        simulated = simulation.active.get()
        target = place.device.target if place.device else simulated.target if simulated else None
        with setting(packs, place.packs_float4), setting(allows_tf32, place.allows_tf32):
            plan = record(code, list(arrays), target)
        written = sorted(memory.position for memory in plan.written if memory.position is not None)
        for position in written:
            description = descriptions[position]
            if self._may_write is not True and position not in (self._may_write or ()):
                raise RuntimeError(f"{self.owner}: an operator must not write its input {names[position]}")
            if description is not None and description.flaw:
                raise ValueError(f"{self.owner}: {names[position]} is written, but it {description.flaw}")
        reaches = {i: overlap.reach(x) for i, x in enumerate(arrays) if written and x is not None and x.size}
        run = (interceptor or replay.make)(plan, place)
        return Ready(plan.validity(), run, overlap.hazards(reaches, written), place.device is not None)

    def _separate(self, code: HostCode, hazards: Sequence[Hazard], addresses: Sequence[int]) -> HostCode:
        """The same code, reading a copy of each input that shares memory with something it writes."""

        def separated(arrays: list[Array | None]) -> Sequence[Result]:
            shared = {}
            for written, other, _, _ in hazards:
                first, second = arrays[written], arrays[other]
                assert first is not None and second is not None
                if overlap.overlap(first, addresses[written], second, addresses[other]):
                    if any(each.written == other for each in hazards):
                        names = f"{first.memory.name} and {second.memory.name}"
                        raise ValueError(f"{self.owner}: {names} are both written, so they must not share memory")
                    shared[other] = second
            return code([copy(shared[i]) if i in shared else array for i, array in enumerate(arrays)])

        return separated
