"""Turns a plan into a function that carries it out on real tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pantile.backends import checking
from pantile.backends.protocol import Function, Launcher
from pantile.ir import symbolic
from pantile.runtime import merging
from pantile.runtime.array import Array, Memory, window
from pantile.runtime.compiled import load
from pantile.runtime.frameworks import Place
from pantile.runtime.recorder import Late, Plan, Result, Step, arrays_in, needs_view

Replay = Callable[[Sequence[Any], Sequence[int], Sequence[Any]], tuple[Any, ...]]
"""Takes a call's tensors, their addresses and its late scalars, and gives the plan's results."""


class Launching(NamedTuple):
    """A launch that is about to be made.

    Attributes:
        scalars: The step's, with this call's values for the late ones.
        tensor: Gives one of its tensors by name: a NumPy array on the CPU, and on a GPU the framework's own view.
        run: Makes the launch.
    """

    step: Step
    scalars: dict[str, Any]
    tensor: Callable[[str], Any]
    run: Callable[[], None]
    on_gpu: bool


observers: dict[object, Callable[[Launching], None]] = {}
"""Each is handed every launch, and must make it. A later one's `run` hands it to the one before."""

_JUNK = 0xA5A5A5A5A5A5A5A5


def make(plan: Plan, place: Place, *, observable: bool = True) -> Replay:
    """Writes the plan out as straight-line Python, since a loop over its steps would cost as much as the launches.

    One that is not `observable` must not be called while there are observers.
    """
    functions = load([step.kernel for step in plan.steps], plan.target, place.device)
    batches = merging.batches(plan.steps, functions)
    launchers = [_prepare(steps, function, place) for steps, function in batches]

    @functools.cache
    def observed() -> Replay:
        """Observers are handed the members of a list one by one."""
        if len(batches) == len(plan.steps):
            return _written_out(plan, place, launchers, observing=True)
        apart = [_prepare([step], function, place) for step, function in zip(plan.steps, functions, strict=True)]
        return _written_out(plan, place, apart, observing=True)

    merged = replace(plan, steps=[merging.merged(steps) for steps, _ in batches])
    return _written_out(merged, place, launchers, observed if observable else None)


def _prepare(steps: Sequence[Step], function: Function, place: Place) -> Launcher:
    late = [name for name, value in steps[0].scalars.items() if isinstance(value, Late)]
    flag = {} if place.device is None else checking.flag_of(place.device).parameters(steps[0].kernel.program)
    members = [
        (step.tensors, step.sizes, {name: value for name, value in step.scalars.items() if name not in late} | flag)
        for step in steps
    ]
    return function.prepare_members(members, late)


def _fill(memory: Memory, address: int) -> None:
    """Fresh memory on the CPU holds NaN or junk, so that an element which no kernel writes shows."""
    junk = np.nan if memory.dtype.is_float else np.array(_JUNK, np.uint64).astype(memory.dtype.numpy)
    window(address, memory.whole(), None, True)[...] = 0 if memory.zeroed else junk


def _observed(
    step: Step, place: Place, launcher: Launcher, owners: Sequence[Any], late: Sequence[Any], stream: int, *values: Any
) -> None:
    def tensor(name: str) -> Any:
        position = [*step.tensors].index(name)
        return place.view(owners[position], step.tensors[name]) if place.device else values[position]

    scalars = {name: late[x.position] if isinstance(x, Late) else x for name, x in step.scalars.items()}
    launching = Launching(step, scalars, tensor, functools.partial(launcher, stream, *values), place.device is not None)
    for observer in list(observers.values()):
        launching = launching._replace(run=functools.partial(observer, launching))
    launching.run()


def _written_out(
    plan: Plan,
    place: Place,
    launchers: Sequence[Launcher],
    observed: Callable[[], Replay] | None = None,
    *,
    observing: bool = False,
) -> Replay:
    """While there are observers, a call goes to the form that `observed` gives, which is `observing`."""
    script = _Script(place, plan.written)
    if observed is not None:
        divert = f"if {script.constant(observers)}: return {script.constant(observed)}()(tensors, addresses, scalars)"
        script.lines.insert(0, divert)
    last_use = {array.memory: step for step in plan.steps for array in step.tensors.values()}
    returned = {array.memory for array in arrays_in(plan.results)}
    for step, launcher in zip(plan.steps, launchers, strict=True):
        late = [value for value in step.scalars.values() if isinstance(value, Late)]
        values = ", ".join([*map(script.argument, step.tensors.values()), *(f"scalars[{x.position}]" for x in late)])
        if not observing:
            script.lines.append(f"{script.constant(launcher)}(stream, {values})")
        else:
            owners = ", ".join(script.tensor(array.memory) for array in step.tensors.values())
            hand_over = script.constant(functools.partial(_observed, step, place, launcher))
            script.lines.append(f"{hand_over}([{owners}], scalars, stream, {values})")
        # The framework's allocator orders reuse by stream, so scratch can go back as soon as its last launch is queued.
        for memory in dict.fromkeys(array.memory for array in step.tensors.values()):
            if last_use[memory] is step and memory.position is None and memory not in returned:
                script.lines.append(f"del {script.tensor(memory)}")
    if written := sorted(memory.position for memory in plan.written if memory.position is not None):
        script.lines.append(f"{script.constant(place.wrote)}({', '.join(f'tensors[{at}]' for at in written)})")
    script.lines.append(f"return {script.result(plan.results)}")
    return script.finish()


class _Script:
    """A replay's source. All that depends on sizes is a closure constant, so plans of one form share their code."""

    def __init__(self, place: Place, written: Collection[Memory]) -> None:
        self.place, self.written = place, written
        self.constants: list[Any] = []
        self.allocated: dict[Memory, int] = {}
        self.lines = ["stream = 0"]
        if place.device is not None:
            flag = self.constant(checking.flag_of(place.device))
            self.lines = [f"if {flag}.word[0]: {flag}.report()", f"stream = {self.constant(place.stream)}()"]

    def constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def tensor(self, memory: Memory) -> str:
        if memory.position is not None:
            return f"tensors[{memory.position}]"
        if memory not in self.allocated:
            number = self.allocated[memory] = len(self.allocated)
            self.lines.append(f"t{number} = {self.constant(self.place.allocator(memory))}()")
            self.lines.append(f"a{number} = {self.constant(self.place.address)}(t{number})")
            if self.place.device is None:
                self.lines.append(f"{self.constant(_fill)}({self.constant(memory)}, a{number})")
            elif memory.zeroed:
                count = self.constant(math.prod(memory.shape) * memory.dtype.bytes)
                self.lines.append(f"{self.constant(self.place.device.zero)}(stream, a{number}, {count})")
        return f"t{self.allocated[memory]}"

    def argument(self, array: Array) -> str:
        """What a launcher takes: an address on a GPU, and a NumPy array on the CPU."""
        memory, owner = array.memory, self.tensor(array.memory)
        base = f"a{self.allocated[memory]}" if memory.position is None else f"addresses[{memory.position}]"
        if self.place.device is None:
            return f"{self.constant(window)}({base}, {self.constant(array)}, {owner}, {memory in self.written})"
        return f"{base} + {self.constant(array.offset * array.dtype.bytes)}" if array.offset else base

    def result(self, result: Result) -> str:
        if not isinstance(result, Array):
            return "None" if result is None else f"({''.join(f'{self.result(each)}, ' for each in result)})"
        tensor = self.tensor(result.memory)
        return f"{self.constant(self.place.view)}({tensor}, {self.constant(result)})" if needs_view(result) else tensor

    def finish(self) -> Replay:
        return symbolic.later(_factory(len(self.constants), "\n        ".join(self.lines)), *self.constants)


@functools.lru_cache(maxsize=1024)
def _factory(constants: int, body: str) -> Callable[..., Replay]:
    names = ", ".join(f"c{number}" for number in range(constants))
    source = f"def make({names}):\n    def replay(tensors, addresses, scalars):\n        {body}\n    return replay"
    scope: dict[str, Callable[..., Replay]] = {}
    exec(compile(source, "<pantile plan>", "exec"), scope)
    return scope["make"]
