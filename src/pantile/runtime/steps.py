"""How a kernel's call becomes a step of a plan: its outputs are made, and its schedule and its variant are chosen."""

from __future__ import annotations

import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pantile.ir.dtypes import DType
from pantile.ir.errors import CompileError
from pantile.ir.schedule import Schedule
from pantile.language import source
from pantile.language.binding import Binding
from pantile.language.context import setting
from pantile.language.definition import Definition
from pantile.language.purity import is_pantiles
from pantile.language.reach import watch_call
from pantile.runtime import aligning, fusing
from pantile.runtime.array import Array, empty, zeros
from pantile.runtime.compiled import Compiled
from pantile.runtime.overlap import overlaps_itself
from pantile.runtime.recorder import Plan, Step, guessing, recording
from pantile.runtime.spec import Call
from pantile.runtime.tables import rebind, remember
from pantile.runtime.tuned import Choice
from pantile.runtime.variants import LIMIT, Variants
from pantile.targets import Feature

if TYPE_CHECKING:
    from pantile.targets.occupancy import Footprint

Scheduler = Schedule | Callable[[Call], Schedule]
Candidates = Sequence[Schedule] | Callable[[Call], Iterable[Schedule] | None]

_DEFAULT_SCHEDULE = Schedule()

KERNELS: weakref.WeakSet[Recordable] = weakref.WeakSet()


class Recordable:
    """A kernel as far as plans need one. `Kernel` adds the calls on real tensors, which need the runtime's own."""

    def __init__(
        self, function: Any, signature: str, schedule: Scheduler | None, candidates: Candidates | None, **options: Any
    ) -> None:
        self._variants = Variants(functools.partial(Definition, function, signature, **options), schedule)
        if inspect.isfunction(function) and is_pantiles(function):
            source.remember(function)
        else:
            _ = self._definition  # so that a user's mistake is raised where the kernel is defined
        self.name: str = function.__name__
        self._adopt(schedule, candidates)

    @functools.cached_property
    def _definition(self) -> Definition:
        """The library's are parsed on first use, since a program calls few of its kernels."""
        return self._variants.definition

    def _adopt(self, schedule: Scheduler | None, candidates: Candidates | None) -> None:
        if not (schedule is None or isinstance(schedule, Schedule) or callable(schedule)):
            raise TypeError(f"{self.name}: schedule must be a Schedule or a function that gives one, got {schedule!r}")
        listed = isinstance(candidates, list | tuple) and all(isinstance(each, Schedule) for each in candidates)
        if not (candidates is None or listed or callable(candidates)):
            raise TypeError(
                f"{self.name}: candidates must be a list of Schedules or a function that gives one, got {candidates!r}"
            )
        self._candidates = candidates
        self._schedule = _DEFAULT_SCHEDULE if schedule is None else schedule
        self._batched: dict[frozenset[str], Any] = {}  # its forms under `vmap`
        self._forget()
        KERNELS.add(self)

    def _forget(self) -> None:
        """Drops the plans of its own calls, so that each chooses its schedule again."""

    def _clear(self, plan: Plan, array: Array) -> None:
        """Zeroes an output that the caller gave."""
        raise TypeError(f"{self.name} cannot zero an output that it is given")

    def _record(
        self,
        plan: Plan,
        given: dict[str, Array | None],
        scalars: dict[str, Any],
        dtypes: dict[str, DType],
        constants: dict[str, Any],
    ) -> tuple[Compiled, list[Array | None]]:
        """Adds a launch to the plan, and gives its program and its outputs."""
        if plan.batch is not None:
            return plan.batch.record(self, given, scalars, dtypes, constants)
        definition = self._definition
        constants = rebind(constants, iter([*given.values()][len(definition.operands) :]))
        binding = definition.bind(given, constants)
        if definition._infer is not None:
            _watch(plan, definition._infer, constants)
        arrays = {name: x.expand(binding.specs[name].shape) for name, x in given.items() if x is not None}
        for operand in definition.operands:
            name = operand.name
            if not operand.written or name not in binding.specs:
                continue
            if name not in arrays:
                arrays[name] = (zeros if operand.zeroed else empty)(*binding.specs[name])
            elif overlaps_itself(arrays[name]):
                layout = f"shape {list(arrays[name].shape)}, strides {list(arrays[name].strides)}"
                raise ValueError(f"{self.name}: {name} is written, so its elements must not overlap ({layout})")
            elif operand.zeroed:
                self._clear(plan, arrays[name])
            plan.written.add(arrays[name].memory)
        arrays = {name: arrays[name] for name in binding.specs}
        if plan.target is None and definition.threads is not None:
            raise CompileError(
                f"{self.name} is a thread-level kernel: call it on GPU tensors, or inside `with pt.simulate():`"
            )
        outputs = [arrays.get(operand.name) for operand in definition.outputs]
        arrays, binding = self._rearranged(plan, arrays, binding, dtypes, constants)

        def select(schedule: Schedule, timed: bool = False) -> tuple[Compiled, Callable[[], bool]]:
            if timed or schedule not in selected:
                call = arrays, binding, dtypes, constants, schedule, plan.target
                selected[schedule] = self._variants.select(*call, timed)
            return selected[schedule]

        selected: dict[Schedule, tuple[Compiled, Callable[[], bool]]] = {}
        compiled, still_valid = select(self._choose(plan, arrays, binding.sizes, constants, lambda *s: select(*s)[0]))
        plan.depend_on(still_valid)
        # A trace may find more to write than the signature says: the gradients of a function's tensors.
        plan.written.update(arrays[name].memory for name, x in compiled.program.tensors.items() if x.writable)
        if compiled.program.blocks(binding.sizes):
            plan.add(Step(compiled, arrays, binding.sizes, scalars))
        return compiled, outputs

    def _rearranged(
        self,
        plan: Plan,
        arrays: dict[str, Array],
        binding: Binding,
        dtypes: dict[str, DType],
        constants: dict[str, Any],
    ) -> tuple[dict[str, Array], Binding]:
        """The same call, on views or copies that a GPU moves faster. A schedule function sees its call as it is."""
        definition, schedule, target = self._definition, self._schedule, plan.target
        is_plain = definition.threads is None and not definition.lists
        if not (is_plain and isinstance(schedule, Schedule) and target and not target.has(Feature.VECTOR_CORE)):
            return arrays, binding
        pinned = {*self._variants.fixed, *(dim for dim, size in schedule.tile.items() if size > 1)}
        runs = [run for run in fusing.runs(arrays, binding) if pinned.isdisjoint(run[:-1])]
        runs = [run for run in runs if type(definition) is Definition and run[-1] not in self._variants.fixed]
        misaligned = {name for name, x in arrays.items() if aligning.is_misaligned(x)}
        if not runs and not misaligned:
            return arrays, binding
        try:
            traced = self._variants.tracer(arrays, binding, dtypes, constants, target)[0](schedule.tile).traced
        except CompileError:  # it may take no tiles but its own
            return arrays, binding
        plan.depend_on(traced.still_valid)
        for run in runs:
            if fusing.is_blind_to(traced, run):
                return fusing.fused(arrays, binding, run)
        copied = misaligned.intersection(aligning.much_used(traced.program, binding.sizes))
        with setting(recording, plan):
            return {name: aligning.aligned_copy(x) if name in copied else x for name, x in arrays.items()}, binding

    def _choose(
        self,
        plan: Plan,
        arrays: Mapping[str, Array],
        sizes: Mapping[str, int],
        constants: Mapping[str, Any],
        select: Callable[..., Compiled],
    ) -> Schedule:
        if plan.target is None:
            return self._schedule if isinstance(self._schedule, Schedule) else _DEFAULT_SCHEDULE
        dtypes = {name: array.dtype for name, array in arrays.items()}
        strides = {name: array.strides for name, array in arrays.items()}
        aligned = {name: array.aligned for name, array in arrays.items()}

        def expected(schedule: Schedule) -> float:
            return chosen.microseconds if (chosen := select(schedule, True)._chosen) else math.inf

        call = Call(dict(sizes), dtypes, strides, aligned, constants, plan.target, _measurer(select), expected)
        choice = Choice(self, call, arrays, self._own_schedule(plan, call), select)
        if plan.choices is None:
            return choice.schedule()
        plan.choices[len(plan.steps)] = choice
        return choice.default

    def _own_schedule(self, plan: Plan, call: Call) -> Schedule:
        if isinstance(self._schedule, Schedule):
            return self._schedule
        schedule = self._schedule(call)
        if not isinstance(schedule, Schedule):
            raise TypeError(f"{self.name}: the schedule function must return a Schedule, got {schedule!r}")
        _watch(plan, self._schedule, call.constants)
        if callable(self._candidates):
            _watch(plan, self._candidates, call.constants)
        return schedule


def _measurer(select: Callable[[Schedule], Compiled]) -> Callable[[Schedule], Footprint]:
    """`Call.footprint`. The first schedule's program stands for the kind of call, and remembers the later answers."""
    first: Compiled | None = None

    def footprint(schedule: Schedule) -> Footprint:
        nonlocal first
        first = first or select(schedule)
        if (found := first._alternatives.get(schedule)) is None:
            found = (compiled := select(schedule)).footprint
            # Or else the sizes had a say. What a guess finds must not steer a real call.
            if compiled.schedule.tile == schedule.tile and not guessing.get():
                remember(first._alternatives, schedule, found, LIMIT)
        return found

    return footprint


def _watch(plan: Plan, function: object, constants: Mapping[str, Any]) -> None:
    """Makes the plan lapse when something that the function may read changes. The library's own read nothing such."""
    if (check := watch_call(function, *constants.values())) is not None:
        plan.depend_on(check)
