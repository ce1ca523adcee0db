"""What code generation produces.

Every first call imports this, and a NamedTuple is quicker to define than a dataclass.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from pantile.ir.dtypes import BY_NAME, DType
from pantile.ir.errors import Location
from pantile.ir.program import GridAxis, Launch, TensorMap


class ToolchainError(RuntimeError):
    """The vendor's compiler is missing, or refused the source."""


class Parameter(NamedTuple):
    """One parameter of the entry function.

    Attributes:
        kind: What the launcher passes.
        name: The tensor, dimension or scalar that it belongs to.
        dtype: Of the value, or for a pointer or a map of the tensor's elements.
        number: The axis of a stride, or the position of a map in `Launch.tensor_maps`.

    "addresses" and "members" are the two parts of a `Table`.
    """

    kind: Literal["map", "pointer", "stride", "size", "scalar", "addresses", "members"]
    name: str
    dtype: DType
    number: int = 0


class Table(NamedTuple):
    """What differs among the members of a kernel's lists, for up to `capacity` of them.

    One parameter has each member's address of each of `tensors`. Another has an array for each of `columns`, and then
    `bounds` of int32: where each member's blocks start, and from there on the number of blocks.
    """

    capacity: int
    tensors: tuple[str, ...]
    columns: tuple[Parameter, ...]

    @property
    def bounds(self) -> int:
        """A power of two, for a binary search."""
        return 1 << self.capacity.bit_length()


class Outline(NamedTuple):
    """The parts of a source, with the Python that each line of the entry function came from."""

    preamble: str
    helpers: Mapping[str, str]
    heading: str
    body: Sequence[tuple[str, Location | None]]


class Source(NamedTuple):
    """C++ that needs no header, and the function in it to launch."""

    text: str
    entry: str
    parameters: tuple[Parameter, ...]
    shared_bytes: int = 0  # that the launch must provide
    line_info: bool = False  # whether the machine code is to name the Python lines that it came from
    outline: Outline | None = None  # only as it leaves the emitter
    table: Table | None = None


@dataclass(frozen=True)
class Resources:
    """What a kernel needs.

    Attributes:
        registers: For each thread, at entry.
        spill_bytes: Spill stores and loads of each thread.
        stack_bytes: Local memory of each thread.
        shared_bytes: For each block.
        notices: Warnings from ptxas that it gave up an optimisation, such as overlapping wgmmas.
        resident_warps: How many a multiprocessor holds at once. Only AMD's targets give it.
    """

    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int
    notices: tuple[str, ...] = ()
    resident_warps: int | None = None


class Binary(NamedTuple):
    """Machine code that a driver can load."""

    image: bytes
    resources: Resources
    log: str


class Instruction(NamedTuple):
    """A machine instruction, with its place in the line table. `file` is None where that names none."""

    text: str
    file: str | None
    line: int


class MachineCode(NamedTuple):
    """A compiled kernel, with all that a launch needs. `messages` are those of its `pt.print`s, as JSON data."""

    name: str
    target: str
    source: Source
    binary: Binary
    launch: Launch
    grid: tuple[GridAxis, ...]
    notes: tuple[tuple[str, Location | None], ...] = ()
    messages: Sequence[Any] = ()

    def as_data(self) -> dict[str, Any]:
        """All but the image, as JSON data."""
        source = self.source
        return {
            "name": self.name,
            "target": self.target,
            "source": {name: getattr(source, name) for name in ("text", "entry", "shared_bytes", "line_info")},
            "parameters": _rows(source.parameters),
            "table": source.table and [source.table.capacity, source.table.tensors, _rows(source.table.columns)],
            "resources": asdict(self.binary.resources),
            "log": self.binary.log,
            "launch": asdict(self.launch),
            "grid": [asdict(axis) for axis in self.grid],
            "notes": [[text, place and asdict(place)] for text, place in self.notes],
            "messages": self.messages,
        }

    @staticmethod
    def from_data(data: dict[str, Any], image: bytes) -> MachineCode:
        table = data["table"] and Table(data["table"][0], tuple(data["table"][1]), _parameters(data["table"][2]))
        maps = tuple(TensorMap(**_frozen(each)) for each in data["launch"]["tensor_maps"])
        return MachineCode(
            data["name"],
            data["target"],
            Source(parameters=_parameters(data["parameters"]), table=table, **data["source"]),
            Binary(image, Resources(**_frozen(data["resources"])), data["log"]),
            Launch(**_frozen({**data["launch"], "tensor_maps": maps})),
            tuple(GridAxis(**axis) for axis in data["grid"]),
            tuple((text, _location(place)) for text, place in data["notes"]),
            tuple(data["messages"]),
        )


def _rows(parameters: Sequence[Parameter]) -> list[list[Any]]:
    return [[each.kind, each.name, each.dtype.name, each.number] for each in parameters]


def _parameters(rows: Sequence[Sequence[Any]]) -> tuple[Parameter, ...]:
    return tuple(Parameter(kind, name, BY_NAME[dtype], number) for kind, name, dtype, number in rows)


def _frozen(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def _location(fields: dict[str, Any] | None) -> Location | None:
    return None if fields is None else Location(**{**fields, "caller": _location(fields["caller"])})
