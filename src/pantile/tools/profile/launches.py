"""The distinct launches of a script or a call, each with enough to make it again."""

from __future__ import annotations

import functools
import math
import mmap
import tempfile
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pantile.backends import interpreter, simulation
from pantile.ir.program import Arguments
from pantile.profiling.timeline import is_capturing
from pantile.runtime.array import Array, Memory, window
from pantile.runtime.compiled import Compiled
from pantile.runtime.inspection import intercept
from pantile.runtime.recorder import Plan, Step
from pantile.runtime.replay import Launching
from pantile.targets import Target
from pantile.testing.data import is_torch, to_numpy
from pantile.tools.profile import steering

_INTERPRETED_ELEMENTS = 1 << 25  # in the largest step that is run only for the indices that it makes
_MADE_ELEMENTS = 1 << 26  # in the largest tensor whose values are made up


@dataclass
class Launch:
    """`values` has the tensors that steer the kernel, as they were before its first launch, where those are known."""

    step: Step
    scalars: dict[str, Any]
    values: dict[str, NDArray[Any]] = field(default_factory=dict)
    count: int = 0

    @property
    def kernel(self) -> Compiled:
        return self.step.kernel

    @functools.cached_property
    def steering(self) -> set[str]:
        return steering.tensors(self.kernel.program)

    @property
    def unknown(self) -> list[str]:
        return sorted(self.steering - self.values.keys())

    @property
    def prints(self) -> bool:
        return any(op.name == "print" for op in self.kernel.program.body.walk())

    def is_for(self, target: Target) -> bool:
        return self.kernel.target is not None and self.kernel.target.name == target.name

    def distinct_bytes(self, name: str) -> int:
        array = self.step.tensors[name]
        return math.prod(size for size, step in zip(array.shape, array.strides) if step or not size) * array.dtype.bytes

    def apart(self, name: str) -> Array:
        """One of its tensors, with the same strides and alignment, in a row of memory of its own."""
        array = self.step.tensors[name]
        below, above = _reach(array)
        start = (array.memory.phase // array.dtype.bytes + array.offset - below) % 32 + below
        return Array(Memory(array.dtype, (start + above,), (1,), name=name), start, array.shape, array.strides)

    def whole(self, name: str, position: int) -> Array:
        """One of the tensors of `arguments`, as a plan takes it."""
        array = self.step.tensors[name]
        return Memory(array.dtype, array.shape, array.strides, position, name).whole()

    def arguments(self) -> Arguments:
        """For the simulator. A tensor that steers nothing holds zeros."""
        tensors = {}
        for name in self.step.tensors:
            array = self.apart(name)
            tensors[name] = _view(_zeros(array.memory), array)
            if name in self.values:
                tensors[name][...] = self.values[name]
        return Arguments(tensors, dict(self.step.sizes), self.scalars)


def _reach(array: Array) -> tuple[int, int]:
    """How many elements lie below the first, and how many from it upwards."""
    spans = [max(size - 1, 0) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return -sum(min(span, 0) for span in spans), 1 + sum(max(span, 0) for span in spans)


def _zeros(memory: Memory) -> NDArray[Any]:
    """Pages that cost nothing until they are touched, from the memory's first element on."""
    below, above = _reach(memory.whole())
    size = (below + above) * memory.dtype.bytes
    try:
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError:  # the system will not promise so much memory, but a file may have holes
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            pages = mmap.mmap(file.fileno(), size)
    return np.frombuffer(pages, np.uint8)[below * memory.dtype.bytes :]


def _view(room: NDArray[Any], array: Array) -> NDArray[Any]:
    return window(room.ctypes.data, array, room, writable=True)


def identity(step: Step) -> Hashable:
    """What tells launches apart: the compiled kernel, the sizes and the strides."""
    return step.kernel, *step.sizes.items(), *(array.strides for array in step.tensors.values())


def _snapshot(launching: Launching, name: str) -> NDArray[Any] | None:
    if not launching.on_gpu:
        return np.array(launching.tensor(name))
    try:
        tensor = launching.tensor(name)
    except RuntimeError:  # XLA's buffers have no views
        return None
    if not is_torch(tensor) or is_capturing():
        return None
    return np.array(to_numpy(tensor)).reshape(launching.step.tensors[name].shape)


@contextmanager
def planned_for(target: Target) -> Iterator[None]:
    """Calls on the CPU choose the kernels that they would on this target, and the interpreter runs those it can."""
    ours = simulation.Simulation(target, 0)

    def run(launching: Launching) -> None:
        step = launching.step
        if launching.on_gpu or simulation.active.get() is not ours or step.kernel.program.threads is not None:
            launching.run()
        else:
            tensors = {name: launching.tensor(name) for name in step.tensors}
            interpreter.run(step.kernel.program, Arguments(tensors, dict(step.sizes), launching.scalars))

    with simulation.entered(ours), intercept(run):
        yield


@contextmanager
def watch() -> Iterator[dict[Hashable, Launch]]:
    """Gathers the launches that any thread makes inside the block."""
    found: dict[Hashable, Launch] = {}

    def note(launching: Launching) -> None:
        step = launching.step
        if step.tensors.keys() != step.kernel.program.tensors.keys():  # it records a timeline, and is not the real one
            launching.run()
            return
        launch = found.setdefault(identity(step), Launch(step, launching.scalars))
        launch.count += 1
        for name in launch.unknown if launch.kernel.target else ():
            if (values := _snapshot(launching, name)) is not None:
                launch.values[name] = values
        launching.run()

    with intercept(note):
        yield found


def of_plan(plan: Plan, given: Callable[[str], NDArray[Any] | None]) -> list[Launch]:
    """The launches of a plan that is not run. `given` makes an argument by name, if something is steered by it."""
    launches = [Launch(step, step.scalars) for step in plan.steps]
    wanted: set[Memory] = set()
    to_run = []
    for launch in reversed(launches):
        arrays = launch.step.tensors
        loaded = {op.attrs["tensor"] for op in launch.kernel.program.body.walk() if op.name == "load"}
        needed = [array for name, array in arrays.items() if name in loaded or array.memory in wanted]
        small = sum(array.size for array in needed) <= _INTERPRETED_ELEMENTS
        if small and launch.kernel.program.threads is None and not wanted.isdisjoint(_written(launch.step)):
            to_run.append(id(launch))
            wanted |= {array.memory for array in arrays.values()}
        wanted |= {arrays[name].memory for name in launch.steering}
    rooms = {memory: _zeros(memory) for memory in wanted if memory.whole().size <= _MADE_ELEMENTS}
    for memory, room in rooms.items():
        if (values := given(memory.name)) is not None:
            _view(room, memory.whole())[...] = values
    found: dict[Hashable, Launch] = {}
    for launch in launches:
        step = launch.step
        views = {name: _view(rooms[x.memory], x) for name, x in step.tensors.items() if x.memory in rooms}
        launch.values = {name: np.array(views[name]) for name in launch.steering & views.keys()}
        found.setdefault(identity(step), launch).count += 1
        if id(launch) in to_run and len(views) == len(step.tensors):
            interpreter.run(step.kernel.program, Arguments(views, dict(step.sizes), step.scalars))
        else:
            rooms = {memory: room for memory, room in rooms.items() if memory not in _written(step)}
    return list(found.values())


def _written(step: Step) -> set[Memory]:
    return {array.memory for name, array in step.tensors.items() if step.kernel.program.tensors[name].writable}
