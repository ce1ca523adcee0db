"""Lists of tensors. A kernel is written for one member of its lists, and a call runs it for each."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from pantile.language.binding import Binder, Binding, Shaped, Spec
from pantile.language.definition import Definition
from pantile.language.signature import Operand


def is_flat(operand: Operand) -> bool:
    """Whether members of any shape are seen as vectors, in row-major order."""
    return operand.listed and len(operand.dims) == 1 and not operand.batched


def flatten(definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[int, list[Any], Any]:
    """How many members a call's lists have, and its arguments as `Flattened` takes them."""
    rest, inputs, outputs = dict(kwargs), definition.inputs, definition.outputs
    given = _positional(definition, args, rest)
    out = _outputs(definition, rest.get("out"))
    count = _count(definition.name, definition.operands, [*given[: len(inputs)], *out])
    if rest.get("out") is not None:
        rest["out"] = _spread(outputs, out, count)
    return count, _spread(inputs, given, count) + given[len(inputs) :], rest


def regroup(definition: Definition, count: int, flat: Any) -> Any:
    """What a call returns, from what the flattened call does. With JAX, the written inputs follow the outputs."""
    values = list(flat) if isinstance(flat, tuple) else [flat]
    written = [operand for operand in definition.inputs if operand.written]
    own = sum(count if operand.listed else 1 for operand in definition.outputs)
    follow = len(values) > own and not (flat is None and own == 0)
    results: list[Any] = []
    position = 0
    for operand in (*definition.outputs, *(written if follow else ())):
        members = values[position : position + (count if operand.listed else 1)]
        position += len(members)
        absent = operand.optional and all(member is None for member in members)
        results.append(None if absent else members if operand.listed else members[0])
    return results[0] if len(results) == 1 else tuple(results) or None


def _positional(definition: Definition, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The inputs and the scalars in order. Those that were passed by name are taken out of `kwargs`."""
    names = [each.name for each in definition.inputs] + [each.name for each in definition.scalars]
    if len(args) > len(names):
        raise TypeError(
            f"{definition.name} takes {len(names)} positional arguments ({', '.join(names)}), got {len(args)}"
        )
    for name in names[: len(args)]:
        if name in kwargs:
            raise TypeError(f"{definition.name} got two values for {name}")
    defaults = {**{each.name: None for each in definition.inputs if each.optional}, **definition.defaults}
    given = list(args)
    for name in names[len(args) :]:
        if name not in kwargs and name not in defaults:
            raise TypeError(f"{definition.name} is missing {name}")
        given.append(kwargs.pop(name) if name in kwargs else defaults[name])
    return given


def _outputs(definition: Definition, out: Any) -> list[Any]:
    """An entry for each output. A lone list may be passed as it is."""
    outputs = definition.outputs
    if out is None:
        return [None] * len(outputs)
    is_lone_list = len(outputs) == 1 and outputs[0].listed
    if not isinstance(out, tuple | list) or (is_lone_list and not (out and isinstance(out[0], tuple | list | None))):
        out = [out]
    if len(out) != len(outputs):
        names = ", ".join(operand.name for operand in outputs)
        raise TypeError(f"{definition.name}: out must have {len(outputs)} entries ({names}), got {len(out)}")
    return list(out)


def _count(kernel: str, operands: Sequence[Operand], values: Sequence[Any]) -> int:
    count, first = None, ""
    for operand, value in zip(operands, values):
        if not operand.listed or (value is None and (operand.optional or operand.output)):
            continue
        if not isinstance(value, tuple | list):
            raise TypeError(f"{kernel}: {operand.name} must be a list of tensors, got {type(value).__name__}")
        if count is None:
            count, first = len(value), operand.name
        elif len(value) != count:
            raise ValueError(f"{kernel}: {operand.name} has {len(value)} members but {first} has {count}")
    if count is None:
        raise ValueError(f"{kernel}: no input gives the length of its lists, so pass out=")
    return count


def _spread(operands: Sequence[Operand], values: Sequence[Any], count: int) -> list[Any]:
    flat: list[Any] = []
    for operand, value in zip(operands, values):
        flat += [value] if not operand.listed else [None] * count if value is None else value
    return flat


class Flattened(Definition):
    """A definition whose lists have `count` members, each an operand of its own: `p[0]`, `p[1]` and so on.

    Attributes:
        member: The definition of one of them, which knows the size of the dimension that counts them.
    """

    def __init__(self, definition: Definition, count: int) -> None:
        self.__dict__.update(vars(definition))
        self.count, self.member = count, copy.copy(definition)
        self.member.known = dict.fromkeys(definition.counters, count)
        self.inputs, self.outputs = self._each(definition.inputs), self._each(definition.outputs)
        self.operands = self.inputs + self.outputs

    def _each(self, operands: Sequence[Operand]) -> tuple[Operand, ...]:
        return tuple(
            operand._replace(name=self.name_of(operand, position))
            for operand in operands
            for position in range(self.count if operand.listed else 1)
        )

    @staticmethod
    def name_of(operand: Operand, position: int) -> str:
        return f"{operand.name}[{position}]" if operand.listed else operand.name

    def bound(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Those that belong to `pt.function`s."""
        return dict(list(tensors.items())[len(self.operands) :])

    def bind(self, tensors: Mapping[str, Shaped | None], constants: Mapping[str, Any]) -> Binding:
        """Only the specs are filled in, since each member has sizes of its own."""
        member, bound = self.member, self.bound(tensors)
        shared = {x.name: tensors[x.name] for x in member.operands if not x.listed}
        specs: dict[str, Spec] = {}
        if not self.count:
            operands = [operand for operand in member.operands if not operand.listed]
            specs = Binder(self.name, operands, shared, constants, member.known).bind(None).specs
        for position in range(self.count):
            own = {x.name: tensors[self.name_of(x, position)] for x in member.operands if x.listed}
            try:
                found = self._bind_member(own, {**shared, **bound}, constants)
            except (TypeError, ValueError) as problem:
                problem.args = (f"{problem}, in member {position} of the lists",)
                raise
            specs |= {self.name_of(x, position): found[x.name] for x in member.operands if x.name in found}
            shared |= {name: found[name] for name in shared if name in found}  # all members must agree on an output
        return Binding({}, {}, specs)

    def _bind_member(
        self, own: Mapping[str, Shaped | None], others: Mapping[str, Shaped | None], constants: Mapping[str, Any]
    ) -> dict[str, Spec]:
        """A flat output takes the shape of the first flat member that has its dimension."""
        flat = [operand for operand in self.member.operands if is_flat(operand)]
        shapes = {x: tuple(tensor.shape) for x in flat if (tensor := own[x.name]) is not None}
        seen = dict(own)
        for operand, shape in shapes.items():
            tensor = own[operand.name]
            assert tensor is not None
            seen[operand.name] = Spec((math.prod(shape),), tensor.dtype)
        specs = self.member.bind({**seen, **others}, constants).specs
        for operand in (operand for operand in flat if operand.name in specs):
            size, dtype = specs[operand.name]
            alike = (shape for x, shape in shapes.items() if x.dims == operand.dims and (math.prod(shape),) == size)
            specs[operand.name] = Spec(shapes[operand] if operand in shapes else next(alike, size), dtype)
        return specs
