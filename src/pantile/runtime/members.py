"""How a call on lists becomes steps of a plan: one for each member, with those that can share a launch side by side."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from pantile.ir.dtypes import DType
from pantile.ir.errors import CompileError
from pantile.ir.ownership import contested_by_members
from pantile.ir.program import MEMBER
from pantile.ir.schedule import Schedule
from pantile.language.lists import Flattened, is_flat
from pantile.runtime.array import Array, empty, zeros
from pantile.runtime.compiled import Compiled
from pantile.runtime.movement import copy
from pantile.runtime.overlap import overlaps_itself
from pantile.runtime.recorder import Plan, Step
from pantile.runtime.steps import Recordable
from pantile.runtime.tables import rebind
from pantile.targets import Feature

if TYPE_CHECKING:
    from pantile.runtime.tuned import Choice


class _Member(Recordable):
    """Records members in turn. One takes an earlier one's schedule if that gives it the same program."""

    def __init__(self, kernel: Recordable, flat: Flattened) -> None:
        self.__dict__.update(vars(kernel))
        self._definition = flat.member
        self.leaders: dict[Compiled, Choice | None] = {}

    def _clear(self, plan: Plan, array: Array) -> None:
        """Outputs were zeroed before the first member."""

    def _choose(
        self,
        plan: Plan,
        arrays: Mapping[str, Array],
        sizes: Mapping[str, int],
        constants: Mapping[str, Any],
        select: Callable[[Schedule], Compiled],
    ) -> Schedule:
        if plan.target is None or plan.target.has(Feature.VECTOR_CORE):
            return super()._choose(plan, arrays, sizes, constants, select)
        for leader in self.leaders:
            if select(leader.schedule) is leader:
                return leader.schedule
        schedule = select(super()._choose(plan, arrays, sizes, constants, select)).schedule
        self.leaders[select(schedule)] = plan.choices.pop(len(plan.steps)) if plan.choices else None
        return schedule


def record(
    kernel: Recordable,
    flat: Flattened,
    plan: Plan,
    given: Mapping[str, Array | None],
    scalars: Mapping[str, Any],
    dtypes: dict[str, DType],
    constants: dict[str, Any],
) -> tuple[Compiled | None, list[Array | None]]:
    """As `Recordable._record`. The program is that of the largest member, if there is one."""
    bound = flat.bound(given)
    arrays = _with_outputs(kernel, flat, plan, given, rebind(constants, iter(bound.values())))
    seen, copied = _as_seen(flat, arrays)
    members = [
        {operand.name: seen[flat.name_of(operand, position)] for operand in flat.member.operands} | bound
        for position in range(flat.count)
    ]
    recorder, first = _Member(kernel, flat), len(plan.steps)
    groups: dict[Compiled, list[Step]] = {}
    for position in sorted(range(flat.count), key=lambda position: -_elements(members[position])):
        compiled, _ = recorder._record(plan, members[position], {**scalars, MEMBER: position}, dtypes, constants)
        for launch in compiled.launches if plan.choices is None else [compiled]:
            groups.setdefault(launch, []).extend(step for step in plan.steps[first:] if step.kernel is launch)
        del plan.steps[first:]
    for compiled, steps in groups.items():
        if flat.count > 1:
            _check_stores(compiled._whole or compiled)
        for number, step in enumerate(steps):
            if plan.choices is not None and (choice := recorder.leaders.get(step.kernel)):
                plan.choices[len(plan.steps)] = choice
            plan.steps.append(step._replace(continues=number > 0))
    for dense, array in copied:
        copy(dense, array)
    return next((each._whole or each for each in groups), None), [arrays[operand.name] for operand in flat.outputs]


def _elements(member: Mapping[str, Array | None]) -> int:
    return sum(array.size for array in member.values() if array is not None)


def _with_outputs(
    kernel: Recordable, flat: Flattened, plan: Plan, given: Mapping[str, Array | None], constants: Mapping[str, Any]
) -> dict[str, Array | None]:
    """The call's tensors, with its outputs allocated and zeroed."""
    specs, arrays = flat.bind(given, constants).specs, dict(given)
    for operand in flat.outputs:
        array = arrays[operand.name]
        if array is None and operand.name in specs:
            arrays[operand.name] = (zeros if operand.zeroed else empty)(*specs[operand.name])
        elif array is not None and operand.zeroed:
            kernel._clear(plan, array)
    return arrays


def _as_seen(
    flat: Flattened, arrays: Mapping[str, Array | None]
) -> tuple[dict[str, Array | None], list[tuple[Array, Array]]]:
    """Flat members as vectors, and each written one that had to be copied for that, with the array to copy back to."""
    seen, copied = dict(arrays), []
    for operand in flat.operands:
        array = arrays[operand.name]
        if array is None or not is_flat(operand):
            continue
        if operand.written and overlaps_itself(array):
            raise ValueError(f"{flat.name}: {operand.name} is written, so its elements must not overlap")
        if array.view(size := math.prod(array.shape)) is None:
            dense = copy(array)
            copied += [(dense, array)] if operand.written else []
            array = dense
        seen[operand.name] = array.view(size)
    return seen, copied


def _check_stores(compiled: Compiled) -> None:
    for op in contested_by_members(compiled.program):
        raise CompileError(
            f"every member of the lists writes a value of its own to these elements of {op.attrs['tensor']}, in no "
            'fixed order: make it a list, index it by pt.index("l") of lists written l[...], or combine with an atomic',
            op.location,
        )
