"""The gate that every call passes: it checks the tensors, then finds the plan for such a call or records one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from pantile.backends import simulation
from pantile.language.context import setting
from pantile.language.packing import packs
from pantile.runtime import frameworks, overlap, replay
from pantile.runtime.array import Array, Memory, empty
from pantile.runtime.frameworks import Description, Place
from pantile.runtime.movement import copy
from pantile.runtime.overlap import Hazard, Sweep
from pantile.runtime.precision import allows_tf32
from pantile.runtime.ranges import Family
from pantile.runtime.recorder import HostCode, Plan, Result, record
from pantile.runtime.replay import observers
from pantile.runtime.spec import TensorSpec, as_dtype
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


Resize = Callable[[Sequence[int]], Ready | None]
"""Gives the plan for other sizes, if it can: each tensor's shape and strides in turn, and then the specs' shapes."""

Keep = Callable[[Ready, Resize], object] | None


def wrapping(keep: Keep, around: Callable[..., Any], suits: Callable[[Sequence[int]], bool] | None = None) -> Keep:
    """Offers `keep` each plan with `around` as its replay, which takes the plan's own as a first argument.

    `suits` says for which other sizes that is still all that a call does, if not for all.
    """

    def wrapped(ready: Ready) -> Ready:
        return Ready(ready.valid, functools.partial(around, ready.replay), ready.hazards, ready.on_gpu)

    def offer(ready: Ready, resize: Resize) -> None:
        def resized(numbers: Sequence[int]) -> Ready | None:
            found = resize(numbers)
            return wrapped(found) if found and (suits is None or suits(numbers)) else None

        assert keep is not None
        keep(wrapped(ready), resized)

    return keep and offer


def record_at(place: Place, code: HostCode, arrays: list[Array | None]) -> Plan:
    """The plan of host code, for that place's GPU and under its framework's settings."""
    simulated = simulation.active.get()
    target = place.device.target if place.device else simulated.target if simulated else None
    with setting(packs, place.packs_float4), setting(allows_tf32, place.allows_tf32):
        return record(code, arrays, target)


class _Call(NamedTuple):
    """All that a plan is recorded for. Its code takes an Array for each tensor, and then a new one like each spec."""

    place: Place
    names: Sequence[str]
    descriptions: Sequence[Description | None]
    specs: Sequence[TensorSpec | None]
    code: HostCode

    def resized(self, numbers: Sequence[int]) -> _Call:
        def take(like: Sequence[int]) -> Any:
            return tuple(itertools.islice(left, len(like)))

        left = iter(numbers)
        described = [x and x._replace(shape=take(x.shape), strides=take(x.strides)) for x in self.descriptions]
        specs = [x and TensorSpec(take(x.shape), x.dtype) for x in self.specs]
        return self._replace(descriptions=described, specs=specs)


class Plans:
    """The plans of one piece of host code, which may write any of its tensors, none, or those at some positions."""

    def __init__(self, owner: str, *, may_write: bool | tuple[int, ...]) -> None:
        self.owner = owner
        self._may_write = may_write
        self._table: dict[Hashable, Ready] = {}
        self._families: dict[Hashable, Family[Ready]] = {}

    def run(
        self,
        names: Sequence[str],
        tensors: Sequence[Any],
        options: Hashable,
        code: HostCode,
        scalars: Sequence[Any] = (),
        keep: Keep = None,
        specs: Sequence[TensorSpec | None] = (),
    ) -> tuple[Any, ...]:
        """Does what `code` would do with these tensors. `options` must cover all else that the code depends on.

        `keep` is offered the plan if it runs on a GPU, and takes the tensors as they are. After the tensors, the code
        gets a new array like each of `specs`.
        """
        framework = frameworks.common(self.owner, names, tensors)
        usable, descriptions, addresses = framework.describe(self.owner, names, tensors)
        simulated = simulation.active.get()
        # By identity, since hashing a target is slow. The plan keeps it alive.
        setup = options, simulated and id(simulated.target)
        key = descriptions, setup, tuple([x and (x.shape, x.dtype) for x in specs])

        def call(code: HostCode) -> _Call:
            return _Call(self._place(framework, names, descriptions), names, descriptions, specs, code)

        ready, family = self._table.get(key), None
        if ready is None or not ready.valid():
            family, numbers = self._family(descriptions, specs, setup)
            ready = self._find(family, numbers) or self._learn(family, numbers, call(code))
            remember(self._table, key, ready, LIMIT)
        if near := meeting(ready.hazards, addresses):
            shared = (key, *[(each, addresses[each.written] - addresses[each.other]) for each in near])
            ready = self._table.get(shared)
            if ready is None or not ready.valid():
                _, ready = self._prepare(call(self._separate(code, near, addresses)))
                remember(self._table, shared, ready, LIMIT)
        elif keep is not None and ready.on_gpu and not any(each and each.flaw for each in descriptions):
            keep(ready, (family or self._family(descriptions, specs, setup)[0]).find)
        return ready.replay(usable, addresses, scalars)

    def _family(
        self, descriptions: Sequence[Description | None], specs: Sequence[TensorSpec | None], setup: Hashable
    ) -> tuple[Family[Ready], list[int]]:
        """That of the calls which differ from this only in their sizes and strides, and this one's own."""
        numbers = [number for x in descriptions if x for number in (*x.shape, *x.strides)]
        numbers += [size for x in specs if x for size in x.shape]
        key = setup, *[x and (len(x.shape), x[2:]) for x in descriptions], *[x and (x.ndim, x.dtype) for x in specs]
        leading = next((max(len(x.shape) - 1, 1) for x in descriptions if x and x.shape), 0)
        return self._families.get(key) or remember(self._families, key, Family(numbers, leading), LIMIT), numbers

    def _find(self, family: Family[Ready], numbers: Sequence[int]) -> Ready | None:
        if interceptor or observers or (ready := family.find(numbers)) is None:
            return None
        if ready.valid():
            return ready
        family.forget()
        return None

    def _learn(self, family: Family[Ready], numbers: Sequence[int], call: _Call) -> Ready:
        """Records the call, and then again for the range of sizes around it."""
        if call.place.device is None:
            return self._prepare(call)[1]
        from pantile.runtime import ahead, workers

        with ahead.compiling(call.place.device.target):
            if workers.count() > 0:
                ahead.while_waiting(lambda each: self._record(call.resized(each)), numbers, family.lengths)
            plan, ready = self._prepare(call)
        is_plain = isinstance(ready.hazards, tuple) and not (interceptor or any(step.continues for step in plan.steps))
        if is_plain and ready.valid():
            family.learn(numbers, plan, lambda symbols: self._prepare(call.resized(symbols), ranged=True))
        return ready

    def _place(
        self, framework: frameworks.Framework, names: Sequence[str], descriptions: Sequence[Description | None]
    ) -> Place:
        present = [(name, each.device) for name, each in zip(names, descriptions, strict=True) if each is not None]
        first, device = present[0] if present else ("", None)
        for name, other in present:
            if other != device:
                raise ValueError(f"{self.owner}: {name} is on {other} but {first} is on {device}")
        return framework.place(device, f"{self.owner}: {first}")

    def _arrays(self, call: _Call) -> list[Array | None]:
        arrays: list[Array | None] = [None] * len(call.names)
        for position, (name, each) in enumerate(zip(call.names, call.descriptions, strict=True)):
            if each is not None:
                dtype = as_dtype(each.dtype, f"{self.owner}: the dtype of {name}")
                arrays[position] = Memory(dtype, tuple(each.shape), each.strides, position, name, each.phase).whole()
        return arrays

    def _record(self, call: _Call, arrays: Sequence[Array | None] = ()) -> Plan:
        new = [empty(x.shape, x.dtype) if x else None for x in call.specs]
        return record_at(call.place, call.code, [*(arrays or self._arrays(call)), *new])

    def _prepare(self, call: _Call, *, ranged: bool = False) -> tuple[Plan, Ready]:
        place, names, descriptions, _, _ = call
        plan = self._record(call, arrays := self._arrays(call))
        written = sorted(memory.position for memory in plan.written if memory.position is not None)
        for position in written:
            description = descriptions[position]
            if self._may_write is not True and position not in (self._may_write or ()):
                raise RuntimeError(f"{self.owner}: an operator must not write its input {names[position]}")
            if description is not None and description.flaw:
                raise ValueError(f"{self.owner}: {names[position]} is written, but it {description.flaw}")
        reaches = {i: overlap.reach(x) for i, x in enumerate(arrays) if written and x is not None and x.size}
        valid, hazards = plan.validity(), overlap.hazards(reaches, written)
        if ranged:
            run = replay.make(plan, place, observable=False)
            return plan, Ready(lambda: not observers and valid(), run, hazards, True)
        return plan, Ready(valid, (interceptor or replay.make)(plan, place), hazards, place.device is not None)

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
