"""A program as text. The text is deterministic, and has everything that decides the generated code."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

import numpy as np

from pantile.ir.core import Axis, Block, Op, Type, Value
from pantile.ir.dtypes import DType, limits
from pantile.ir.ops.tile import Index
from pantile.ir.program import Buffer, Program


def show(program: Program, *, axis_names: bool = True) -> str:
    """The program's text. A comment gives what is known of an integer."""
    return Printer(axis_names).program(program)


class Printer:
    def __init__(self, axis_names: bool = True) -> None:
        self.axis_names = axis_names
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}
        self.buffers: dict[Buffer, str] = {}

    def program(self, program: Program) -> str:
        self.block(program.body, "  ")
        head = [f"kernel {program.name} ({program.level} level, {program.index_dtype} indices)"]
        for tensor in program.tensors.values():
            axes = ", ".join(f"{dim}: {stride.value}" for dim, stride in zip(tensor.dims, tensor.strides, strict=True))
            flags = " aligned" * tensor.aligned + " written" * tensor.writable + " listed" * tensor.listed
            flags += f" rows by {tensor.grain}" * bool(tensor.grain)
            head.append(f"  tensor {tensor.name}: {tensor.dtype}[{axes}]{flags}")
        head += [f"  scalar {name}: {dtype}" for name, dtype in program.scalars.items()]
        head.append("  dims " + ", ".join(dim + f" % {n}" * (n > 1) for dim, n in program.dims.items()))
        for axis in program.grid:
            extra, clusters = f" + {axis.extra}" * (axis.extra is not None), f" in clusters of {axis.cluster}"
            head.append(f"  grid {axis.dim} by {axis.tile}{extra}{clusters * (axis.cluster > 1)}")
        head += [f"  threads {program.threads}"] * (program.threads is not None)
        head += [f"  {self.data(program.launch)}"] * (program.launch is not None)
        return "\n".join([*head, *(f"  {line}" for line in self.declarations()), "", *self.lines, ""])

    def declarations(self) -> list[str]:
        buffers = self.buffers.items()
        return [f"{x.space} {name}: {x.size} bytes at {x.offset}, aligned to {x.align}" for x, name in buffers]

    def name(self, value: Value) -> str:
        if value not in self.names:
            self.names[value] = f"%{value.name + '.' if value.name else ''}{len(self.names)}"
        return self.names[value]

    def type(self, type_: Type) -> str:
        return type_.dtype.name + (f"[{', '.join(map(self.axis, type_.axes))}]" if type_.axes else "")

    def axis(self, axis: Axis) -> str:
        name = f"{axis.name}: " if axis.name and self.axis_names else ""
        return name + (f"{self.name(axis.extent)} of {axis.size}" if axis.extent else str(axis.size))

    def uses(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def definitions(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.name(value)}: {self.type(value.type)}" for value in values)

    def comment(self, values: Iterable[Value]) -> str:
        notes = []
        for value in values:
            facts = value.facts
            if facts is not None and value.constant is None:
                bounds = f"{facts.low}..{facts.high}" * ((facts.low, facts.high) != limits(value.dtype))
                notes.append(f"{bounds}{f' by {facts.divisor}' * (facts.divisor > 1)}".strip() or "any")
            else:
                notes.append("any")
        return "  # " + ", ".join(notes) if set(notes) - {"any"} else ""

    def data(self, item: Any) -> str:
        if isinstance(item, str | int | float | DType | None):
            return repr(item)
        if isinstance(item, Buffer):
            return self.buffers.setdefault(item, f"{item.name}.{len(self.buffers)}")
        if isinstance(item, Index):
            place = f" {item.axis}" * (item.axis is not None) + f" by {item.step}" * (item.step > 1)
            return item.kind + place + " inside" * item.inside + " flush" * item.flush
        if isinstance(item, Value):
            return self.name(item)
        if isinstance(item, Enum):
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
            fields = {f.name: getattr(item, f.name) for f in dataclasses.fields(item)}
            return f"{type(item).__name__}({self.data(fields)})"
        return getattr(item, "__qualname__", type(item).__name__) if callable(item) else repr(item)

    def arguments(self, op: Op) -> str:
        return ", ".join(filter(None, [self.uses(op.operands), self.data(op.attrs)]))

    def label(self, op: Op, block: Block) -> str:
        return ("then", "else")[op.blocks.index(block)] if op.name == "if" else f"do({self.definitions(block.params)})"

    def block(self, block: Block, indent: str) -> None:
        for op in block.ops:
            results = self.definitions(op.results) + " = " * bool(op.results)
            self.lines.append(f"{indent}{results}{op.name}({self.arguments(op)}){self.comment(op.results)}")
            for inner in op.blocks:
                self.lines.append(f"{indent}{self.label(op, inner)}:{self.comment(inner.params)}")
                self.block(inner, indent + "  ")
        if block.yields:
            self.lines.append(f"{indent}yield {self.uses(block.yields)}")
