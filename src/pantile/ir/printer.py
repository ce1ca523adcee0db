"""A program as text. The text is deterministic, and has everything that decides the generated code."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

import numpy as np

from pantile.ir.core import Axis, Block, Op, Type, Value
from pantile.ir.dtypes import DType, limits
from pantile.ir.layout import Layout
from pantile.ir.ops.tile import Index
from pantile.ir.program import Buffer, Program
from pantile.ir.scheduled import Boxes, Mma, Ring, Role, Staging, Storage
from pantile.ir.shared_tile import SharedTile


def show(program: Program, *, locations: bool = False, axis_names: bool = True) -> str:
    """The program's text. A comment gives what is known of an integer, and with `locations` each op's line."""
    printer = _Printer(locations, axis_names)
    printer.block(program.body, "  ")
    head = [f"kernel {program.name} ({program.level} level, {program.index_dtype} indices)"]
    for tensor in program.tensors.values():
        axes = ", ".join(f"{dim}: {stride.value}" for dim, stride in zip(tensor.dims, tensor.strides, strict=True))
        head.append(
            f"  tensor {tensor.name}: {tensor.dtype}[{axes}]{' aligned' * tensor.aligned}{' written' * tensor.writable}"
        )
    head += [f"  scalar {name}: {dtype}" for name, dtype in program.scalars.items()]
    head.append("  dims " + ", ".join(dim + f" % {n}" * (n > 1) for dim, n in program.dims.items()))
    for axis in program.grid:
        extra = f" + {axis.extra}" * (axis.extra is not None) + f" in clusters of {axis.cluster}" * (axis.cluster > 1)
        head.append(f"  grid {axis.dim} by {axis.tile}{extra}")
    head += [f"  threads {program.threads}"] * (program.threads is not None)
    head += [f"  {printer.data(program.launch)}"] * (program.launch is not None)
    head += [f"  ring {name}: {printer.ring(ring)}" for ring, name in printer.rings.items()]
    head += [
        f"  {x.space} {name}: {x.size} bytes at {x.offset}, aligned to {x.align}" for x, name in printer.buffers.items()
    ]
    head += [f"  {name} = {_form(form)}" for form, name in printer.forms.items()]
    return "\n".join([*head, "", *printer.lines, ""])


def _role(role: Role) -> str:
    threads = f"threads {role.first}..{role.first + role.threads - 1}" + ", one elected" * role.elected
    return f"{role.name}({threads}{f', {role.registers} registers' if role.registers else ''})"


def _form(form: Layout | SharedTile) -> str:
    """A factor reads as its size, `t` for threads or `r` for registers, and its stride among those."""
    if isinstance(form, Layout):
        return "[" + ", ".join(" ".join(map(repr, axis)) or "1" for axis in form.axes) + "]"
    swizzle = f"flips {form.own_flips}" if form.own_flips else f"swizzle {form.swizzle}"
    return f"{list(form.shape)}, rows along axis {form.inner}, panels of {form.panel}, {swizzle}"


class _Printer:
    def __init__(self, locations: bool, axis_names: bool) -> None:
        self.locations, self.axis_names = locations, axis_names
        self.rings: dict[Ring, str] = {}
        self.forms: dict[Layout | SharedTile, str] = {}
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}
        self.buffers: dict[Buffer, str] = {}

    def name(self, value: Value) -> str:
        if value not in self.names:
            self.names[value] = f"%{value.name + '.' if value.name else ''}{len(self.names)}"
        return self.names[value]

    def type(self, type_: Type) -> str:
        if not type_.axes:
            return type_.dtype.name
        place = f" {self.data(type_.storage or type_.layout)}" if type_.storage or type_.layout.axes else ""
        return f"{type_.dtype.name}[{', '.join(map(self.axis, type_.axes))}]{place}"

    def axis(self, axis: Axis) -> str:
        name = f"{axis.name}: " if axis.name and self.axis_names else ""
        return name + (f"{self.name(axis.extent)} of {axis.size}" if axis.extent else str(axis.size))

    def ring(self, ring: Ring) -> str:
        if isinstance(ring.copy, Boxes):
            copy = f"TMA with {self.data((ring.lead or ring).mbarriers)}" + f", multicast to {ring.copy.ranks}" * (
                ring.copy.ranks > 1
            )
        else:
            copy = f"cp.async of {ring.copy.width} in {self.data(ring.copy.layout)}"
        lead = f", with the slots of {ring.lead.name}" if ring.lead else ""
        return f"{ring.stages} stages of {self.data(ring.storage)} by {copy}{lead}"

    def uses(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def definitions(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.name(value)}: {self.type(value.type)}" for value in values)

    def comment(self, values: Iterable[Value], op: Op | None = None) -> str:
        notes = []
        for value in values:
            facts = value.facts
            if facts is not None and value.constant is None:
                bounds = f"{facts.low}..{facts.high}" * ((facts.low, facts.high) != limits(value.dtype))
                notes.append(f"{bounds}{f' by {facts.divisor}' * (facts.divisor > 1)}".strip() or "any")
            else:
                notes.append("any")
        parts = [", ".join(notes)] * (set(notes) > {"any"} or bool(notes and "any" not in notes))
        parts += [str(op.location)] if self.locations and op is not None and op.location else []
        return "  # " + "; ".join(parts) if parts else ""

    def data(self, item: Any) -> str:
        if isinstance(item, str | int | float | DType | None):
            return repr(item)
        if isinstance(item, Buffer):
            return self.buffers.setdefault(item, f"{item.name}.{len(self.buffers)}")
        if isinstance(item, Ring):
            return self.rings.setdefault(item, f"{item.name}.{len(self.rings)}")
        if isinstance(item, Layout | SharedTile):
            return self.forms.setdefault(item, f"#{'layout' if isinstance(item, Layout) else 'tile'}{len(self.forms)}")
        if isinstance(item, Storage):
            return f"{self.data(item.tile)} in {self.data(item.buffer)}"
        if isinstance(item, Index):
            place = f" {item.axis}" * (item.axis is not None) + f" by {item.step}" * (item.step > 1)
            return item.kind + place + " inside" * item.inside + " flush" * item.flush
        if isinstance(item, Value):
            return self.name(item)
        if isinstance(item, Enum | Mma | Staging):
            return str(item)
        if isinstance(item, np.ndarray | np.generic):
            return self.data(item.tolist())
        if isinstance(item, tuple | list):
            return f"({', '.join(map(self.data, item))})"
        if isinstance(item, set | frozenset):
            return f"{{{', '.join(sorted(map(self.data, item)))}}}"
        if isinstance(item, Mapping):
            return ", ".join(f"{key}={self.data(value)}" for key, value in sorted(item.items()))
        if dataclasses.is_dataclass(item) and not callable(item):
            return (
                f"{type(item).__name__}({self.data({f.name: getattr(item, f.name) for f in dataclasses.fields(item)})})"
            )
        return getattr(item, "__qualname__", type(item).__name__) if callable(item) else repr(item)

    def block(self, block: Block, indent: str) -> None:
        for op in block.ops:
            results = self.definitions(op.results) + " = " * bool(op.results)
            arguments = ", ".join(filter(None, [self.uses(op.operands), self.data(op.attrs) * (op.name != "roles")]))
            self.lines.append(f"{indent}{results}{op.name}({arguments}){self.comment(op.results, op)}")
            for i, inner in enumerate(op.blocks):
                label = ("then", "else")[i] if op.name == "if" else f"do({self.definitions(inner.params)})"
                label = _role(op.attrs["roles"][i]) if op.name == "roles" else label
                self.lines.append(f"{indent}{label}:{self.comment(inner.params)}")
                self.block(inner, indent + "  ")
        if block.yields:
            self.lines.append(f"{indent}yield {self.uses(block.yields)}")
