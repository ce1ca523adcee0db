"""What code generation produces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pantile.ir.dtypes import DType
from pantile.ir.errors import Location


class ToolchainError(RuntimeError):
    """The vendor's compiler is missing, or refused the source."""


@dataclass(frozen=True)
class Parameter:
    """One parameter of the entry function.

    Attributes:
        kind: What the launcher passes.
        name: The tensor, dimension or scalar that it belongs to.
        dtype: Of the value, or for a pointer or a map of the tensor's elements.
        index: The axis of a stride, or the position of a map in `Launch.tensor_maps`.
    """

    kind: Literal["map", "pointer", "stride", "size", "scalar"]
    name: str
    dtype: DType
    index: int = 0


class Outline(NamedTuple):
    """The parts of a source, with the Python that each line of the entry function came from."""

    preamble: str
    helpers: Mapping[str, str]
    heading: str
    body: Sequence[tuple[str, Location | None]]


@dataclass(frozen=True)
class Source:
    """C++ that needs no header, and the function in it to launch."""

    text: str
    entry: str
    parameters: tuple[Parameter, ...]
    shared_bytes: int = 0  # that the launch must provide
    line_info: bool = False  # whether the machine code is to name the Python lines that it came from
    outline: Outline | None = field(default=None, compare=False, repr=False)  # only as it leaves the emitter


@dataclass(frozen=True)
class Resources:
    """What a kernel needs.

    Attributes:
        registers: For each thread, at entry.
        spill_bytes: Spill stores and loads of each thread.
        stack_bytes: Local memory of each thread.
        shared_bytes: For each block.
        notices: The assembler's warnings that it gave up an optimisation, such as overlapping matrix products.
        resident_warps: How many a multiprocessor holds at once. Only AMD's targets give it.
    """

    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int
    notices: tuple[str, ...] = ()
    resident_warps: int | None = None


@dataclass(frozen=True)
class Binary:
    """Machine code that a driver can load."""

    image: bytes
    resources: Resources
    log: str


class Instruction(NamedTuple):
    """A machine instruction, with its place in the line table. `file` is None where that names none."""

    text: str
    file: str | None
    line: int
