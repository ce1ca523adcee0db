"""Specialisation: what a kernel is told of a call's tensors, and the programs that were traced for such calls."""

from __future__ import annotations

import functools
import math
import re
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from pantile import backends
from pantile.backends import simulation
from pantile.backends.device import count_programs
from pantile.ir import symbolic
from pantile.ir.dtypes import DType, int32, int64
from pantile.ir.errors import CompileError
from pantile.ir.printer import show
from pantile.ir.program import ALIGNMENT, NARROW_LIMIT, Stride, TensorParam
from pantile.ir.schedule import Chosen, Schedule
from pantile.language.binding import Binding
from pantile.language.context import whole_tile
from pantile.language.definition import Definition, Traced
from pantile.language.purity import is_pantiles
from pantile.runtime.array import Array
from pantile.runtime.compiled import Compiled, build
from pantile.runtime.invariance import Findings, Judge, suspects
from pantile.runtime.recorder import guessing
from pantile.runtime.tables import freeze, remember
from pantile.targets import Target

if TYPE_CHECKING:
    from pantile.compiler.scheduler import Scheduler

LIMIT = 512
"""Specialisations that one kernel keeps in memory."""

_LONGEST_STRIDE = 1 << 40


def classify(array: Array) -> tuple[Stride, ...]:
    """What the compiler may assume of each stride."""
    classes = []
    for size, stride in zip(array.shape, array.strides, strict=True):
        step = stride * array.dtype.bytes
        if size > 1 and stride in (0, 1):
            classes.append(Stride.UNIT if stride else Stride.ZERO)
        elif size == 1 or (0 < step < _LONGEST_STRIDE and step % ALIGNMENT == 0):
            classes.append(Stride.ALIGNED)
        else:
            classes.append(Stride.ANY)
    if 1 in array.shape and Stride.UNIT not in classes:
        classes[array.ndim - 1 - array.shape[::-1].index(1)] = Stride.UNIT
    return tuple(classes)


def _grain(array: Array, classes: tuple[Stride, ...]) -> int:
    """Wider elements gain too little from it to be worth another compile."""
    if not (array.aligned and array.dtype.is_narrow and Stride.ANY in classes and classes.count(Stride.UNIT) == 1):
        return 0
    steps = [stride * array.dtype.bytes for stride, kind in zip(array.strides, classes) if kind is Stride.ANY]
    return next((grain for grain in (8, 4) if all(step % grain == 0 for step in steps)), 0)


def _param(name: str, array: Array, dims: tuple[str, ...], writable: bool) -> TensorParam:
    classes = classify(array)
    return TensorParam(name, array.dtype, dims, classes, array.aligned, writable, grain=_grain(array, classes))


def _divisors(params: Mapping[str, TensorParam], sizes: Mapping[str, int]) -> dict[str, int]:
    """Only rows that can be read in whole vectors are told apart, so a new batch size or length compiles nothing."""
    divisors: dict[str, int] = {}
    for param in params.values():
        if param.grain or (param.aligned and len(param.dims) >= 2 and Stride.ANY not in param.strides):
            vector = (param.grain or ALIGNMENT) // param.dtype.bytes
            for dim, stride in zip(param.dims, param.strides, strict=True):
                if stride is Stride.UNIT:
                    divisor = symbolic.fixed(symbolic.apply(math.gcd, sizes[dim], vector))
                    divisors[dim] = max(divisors.get(dim, 1), divisor)
    return divisors


def _any_layout(params: Mapping[str, TensorParam]) -> dict[str, TensorParam]:
    return {key: replace(x, strides=(Stride.ANY,) * len(x.dims), aligned=False, grain=0) for key, x in params.items()}


class _Trace:
    def __init__(self, traced: Traced, own: Mapping[str, int]) -> None:
        self.traced, self.judge, self.suspects = traced, Judge(traced, own), suspects(traced, own)
        self.compiled: dict[Hashable, Compiled] = {}
        self.schedulers: dict[Hashable, tuple[Scheduler, Target]] = {}  # an entry keeps its target alive


class _Trials(NamedTuple):
    """Compiles the scheduler's candidates. The one that it takes is then compiled already."""

    variant: Callable[[Schedule], Compiled]
    thorough: bool

    def fits(self, schedule: Schedule) -> bool:
        return self.variant(schedule).footprint.blocks > 0

    def flaw(self, schedule: Schedule) -> tuple[float, str] | None:
        from pantile.backends.codegen import ToolchainError

        compiled = self.variant(schedule)
        if not compiled._backend.can_compile(compiled._gpu):
            return None
        try:
            build([compiled])
        except ToolchainError:
            return math.inf, "is refused by the vendor's compiler"
        found = [launch.resources for launch in compiled.launches]
        if spilled := max(each.spill_bytes for each in found):
            return spilled, f"spills {spilled} bytes"
        return next(((0, f"loses an optimisation: {notice}") for each in found for notice in each.notices), None)


def _answer(scheduler: Scheduler, thorough: bool, timed: bool, sizes: Mapping[str, int]) -> Hashable:
    """All that a plan takes from a scheduler, or None if that has not met such sizes."""
    found = scheduler.known(sizes, thorough)
    return found and (found.schedule, timed and found.microseconds)


class Variants:
    """The traces of one definition, which every kernel made by `using` shares. `own` is the schedule it came with."""

    def __init__(self, define: Callable[[], Definition], own: object) -> None:
        self._define = define
        self.fixed: Mapping[str, int] = own.tile if isinstance(own, Schedule) else {}
        self._traces: dict[Hashable, list[_Trace]] = {}
        self._findings: dict[Hashable, tuple[Traced, Findings]] = {}
        self.derived: dict[Hashable, Any] = {}  # the kernels of its backward pass, and the traces that decided on them

    @cached_property
    def definition(self) -> Definition:
        return self._define()

    def tracer(
        self,
        arrays: Mapping[str, Array],
        binding: Binding,
        scalars: Mapping[str, DType],
        constants: Mapping[str, Any],
        target: Target | None,
    ) -> tuple[Callable[..., _Trace], Hashable]:
        """What gives this call's trace for some tiles, and its compile-time values as a key."""
        sizes, name = binding.sizes, self.definition.name
        written = {operand.name for operand in self.definition.operands if operand.written}
        params = {key: _param(key, x, binding.dims[key], key in written) for key, x in arrays.items()}
        if not backends.find(target).specialises:
            params = _any_layout(params)
        divisors = _divisors(params, sizes)
        index_dtype = int64 if any(size > NARROW_LIMIT for size in sizes.values()) else int32
        frozen = tuple(freeze(value, name, key) for key, value in constants.items())
        kind = (tuple(params.values()), tuple(divisors.items()), tuple(scalars.values()), frozen, index_dtype)

        fresh: list[_Trace] = []

        def trace(tiles: Mapping[str, int], default: int | None = None) -> _Trace:
            key = (kind, frozenset(tiles.items()), default)
            known = self._traces.get(key, [])
            fitting = [each for each in known if each.traced.fits(sizes)]
            for each in fitting:
                if each in fresh or each.traced.still_valid():
                    return each
            symbolic.refuse("tracing")
            traced = self.definition.trace(params, divisors, sizes, scalars, constants, tiles, index_dtype, default)
            new = _Trace(traced, self.fixed)
            for each in fitting:  # a kernel that is traced on every call is compiled only when its program changes
                if show(each.traced.program) == show(new.traced.program):
                    new.compiled = each.compiled
            fresh.append(new)
            remember(self._traces, key, [*(each for each in known if each not in fitting), new], LIMIT)
            return new

        return trace, frozen

    def select(
        self,
        arrays: Mapping[str, Array],
        binding: Binding,
        scalars: Mapping[str, DType],
        constants: Mapping[str, Any],
        schedule: Schedule,
        target: Target | None,
        timed: bool = False,
    ) -> tuple[Compiled, Callable[[], bool]]:
        """The program for this call, and a check that nothing it read has changed. No target means the interpreter.

        `timed` says that the caller goes by the time that the scheduler expects.
        """
        sizes, backend = binding.sizes, backends.find(target)
        wanted = schedule if backend.specialises else Schedule()
        trace, frozen = self.tracer(arrays, binding, scalars, constants, target)
        fixed_sizes = sizes if backend.fixes_sizes else {}

        def variant(completed: Schedule, traced: _Trace | None = None) -> Compiled:
            traced = traced or trace(completed.tile)
            key = (completed, id(target), *fixed_sizes.items())  # the entry keeps its target alive
            if key not in traced.compiled:
                symbolic.refuse("compiling")
                remember(traced.compiled, key, Compiled(traced.traced.program, completed, target, fixed_sizes), LIMIT)
            return traced.compiled[key]

        def choose(tiles: Mapping[str, int]) -> tuple[_Trace, Chosen]:
            """With these tiles added to the schedule's."""
            given = replace(wanted, tile={**tiles, **wanted.tile}) if tiles else wanted
            default = backend.default_tile(lambda size: trace(given.tile, size).traced)
            first, key = trace(given.tile, default), (given, id(target))
            if default is not None:
                return first, Chosen(Schedule(tile=first.traced.tiles))
            assert target is not None
            if key not in first.schedulers:
                self._warn_of_strangers(schedule, first.traced, sizes)
                made = backend.scheduler(given, lambda tiles: trace(tiles).traced, target)
                remember(first.schedulers, key, (made, target), LIMIT)
            # An operator's kernels are compiled side by side later, and simulated ones never.
            thorough = not is_pantiles(self.definition.function) and simulation.active.get() is None
            scheduler = first.schedulers[key][0]
            if how := guessing.get():
                found = scheduler.guess(sizes, thorough, how.elsewhere)
            else:
                found = scheduler.choose(symbolic.example(sizes), _Trials(variant, thorough))
            symbolic.require(functools.partial(_answer, scheduler, thorough, timed), sizes)
            return trace(found.schedule.tile), found

        try:
            chosen, completed = choose({})
        except CompileError:
            if not self.fixed.keys() - wanted.tile.keys():
                raise
            chosen, completed = choose(self.fixed)  # it may take no tiles but its own
        findings = self._examine(chosen, sizes, scalars, constants, frozen)
        if needed := chosen.judge.needed(findings):
            for key in needed.keys() & schedule.tile.keys():
                if schedule.tile[key] != needed[key]:
                    raise chosen.judge.changed(key, needed[key], schedule.tile[key])
            chosen, completed = choose(needed if backend.specialises else self.fixed)
        chosen.judge.check(findings, sizes)
        if target is None or simulation.active.get() is not None:  # a GPU's launch counts for itself
            count_programs(chosen.traced.program, sizes)
        if target is None and not chosen.compiled:
            self._warn_of_strangers(schedule, chosen.traced, sizes)
        compiled = variant(completed.schedule, chosen)
        compiled._chosen = completed
        return compiled, chosen.traced.still_valid

    def _examine(
        self,
        chosen: _Trace,
        sizes: Mapping[str, int],
        scalars: Mapping[str, DType],
        constants: Mapping[str, Any],
        frozen: Hashable,
    ) -> Findings:
        """Which tiles change the result. It is found once for all schedules, targets and layouts."""
        traced = chosen.traced
        if not (names := chosen.suspects):
            return Findings()
        params = _any_layout(traced.program.tensors)
        wholes = tuple((dim, whole_tile(sizes[dim], None)) for dim in traced.wholes)
        key = (tuple(params.values()), tuple(scalars.values()), frozen, names, wholes)
        known = self._findings.get(key)
        if known is None or not (known[0] is traced or known[0].still_valid()):
            from pantile.runtime.retiling import examine  # which the library's kernels, and most others, never need

            def trace(small: Mapping[str, int], tiles: Mapping[str, int], splits: Mapping[str, int]) -> Traced:
                dtype = traced.program.index_dtype
                return self.definition.trace(params, {}, small, scalars, constants, tiles, dtype, None, splits)

            known = traced, examine(trace, traced, sizes, names, self.fixed)
            remember(self._findings, key, known, LIMIT)
        return known[1]

    def _warn_of_strangers(self, schedule: Schedule, traced: Traced, sizes: Mapping[str, int]) -> None:
        """Only a warning, since other compile-time values may give such a tile a use."""
        definition = self.definition
        known = {*sizes, *traced.tiles}
        strangers = [name for name in schedule.tile if name not in known]
        strangers = [name for name in strangers if name not in re.findall(r"\w+", definition.signature)]
        if strangers and not str(definition.function.__module__).startswith("pantile."):
            names = ", ".join(sorted(name for name in known if name.isidentifier()))
            message = (
                f"{definition.name}: the schedule has a tile for {', '.join(strangers)}, but the kernel has {names}"
            )
            code = definition.function.__code__
            warnings.warn_explicit(message, UserWarning, code.co_filename, code.co_firstlineno)
