"""Walks a lowered program, and writes one function. What differs between vendors is asked of a `Dialect`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pantile.backends.codegen import members
from pantile.backends.codegen.artifacts import Outline, Parameter, Source
from pantile.backends.codegen.writer import Term, Terms, Writer, identifier
from pantile.ir.core import Block, Op, Value
from pantile.ir.dtypes import DType
from pantile.ir.errors import CompileError
from pantile.ir.ops import OPS, Effect
from pantile.ir.program import Program
from pantile.targets import Target

Handler = Callable[["Emitter", Op], "Terms | None"]
"""Writes an op. It returns the registers of a single result, or binds several itself."""

_CTYPES = {"bool": "bool", "int32": "int", "int64": "i64", "uint64": "u64", "float32": "float"}
_ELEMENTS = {1: "u8", 2: "u16"}
_TYPEDEFS = """\
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;"""
_PARAMETER_ORDER = ("map", "pointer", "stride", "size", "scalar")


def ctype(dtype: DType) -> str:
    """The C type of a register. Narrow elements are packed in words, lowest first; bits left over hold anything."""
    return _CTYPES.get(dtype.name, "u32")


def register_count(value: Value) -> int:
    return -(-value.type.count * value.dtype.bytes // 4) if value.dtype.is_narrow else value.type.count


class Access(NamedTuple):
    """A load or store of `size` bytes, held in `registers` of `ctype`. Under 4 bytes, those are the lowest of one."""

    space: str  # "global" or "shared"
    ctype: str
    registers: int
    size: int
    masked: bool
    cache: str | None = None


class Dialect(NamedTuple):
    """A vendor's spelling.

    Attributes:
        preamble: Defines `DEVICE`, which starts the definition of each helper function.
        library: Helper functions by name. Only those that a kernel calls are written out.
        handlers: How to write each op.
        qualifiers: Gives what stands before the entry function's name.
        load: Names a helper `(registers*, address[, mask])`. An address is a pointer, or an `int` in shared memory.
        store: Names a helper `(address, registers...[, mask])`.
        atomic: Given a space and a dtype, names a helper `(address, value[, expected])` that returns the old value.
        block_id: The block's index in its launch, for a kernel with lists.
        map_type: Of a parameter that is a tensor map, if its handlers make any.
        table_qualifier: Of a parameter that is indexed at run time.
        vector_add: Names a helper `(address, registers...[, mask])` that adds atomically, if a target has such.
        scheduling_fence: A statement that does nothing, and that the vendor's compiler moves no code across.
    """

    preamble: str
    library: Mapping[str, str]
    handlers: Mapping[str, Handler]
    qualifiers: Callable[[Emitter], str]
    load: Callable[[Emitter, Access], str]
    store: Callable[[Emitter, Access], str]
    atomic: Callable[[Emitter, Op, str, DType], str]
    block_id: str = ""
    map_type: str = ""
    table_qualifier: str = "const"
    vector_add: Callable[[Emitter, Op, Access], str] | None = None
    scheduling_fence: str = ""


class Emitter(Writer):
    def __init__(self, program: Program, target: Target, dialect: Dialect) -> None:
        super().__init__()
        if program.launch is None:
            raise ValueError(f"{program.name} must be lowered before it is emitted")
        self.program, self.launch, self.target, self.dialect = program, program.launch, target, dialect
        self.used = _used_values(program.body)
        self._registers: dict[Value, Terms] = {}
        self._helpers: dict[str, str] = {}
        self._parameters: dict[Parameter, str] = {}

    def __getitem__(self, value: Value) -> Terms:
        return self._registers[value]

    def __setitem__(self, value: Value, terms: Terms) -> None:
        assert len(terms) == register_count(value)
        self._registers[value] = terms

    def scalar(self, value: Value) -> str:
        (term,) = self[value]
        return term.text

    def error(self, message: str) -> CompileError:
        return CompileError(message, self.location)

    def helper(self, name: str, definition: str | None = None) -> str:
        """Has a function defined ahead of the kernel, after those of the library that it uses."""
        if name not in self._helpers:
            definition = definition or self.dialect.library.get(name)
            if definition is None:
                raise self.error(f"{self.target} has no instruction for {name.replace('_', ' ')}")
            for word in dict.fromkeys(re.findall(r"(?<![.\w])\w+(?=[(\[&])", definition)):
                if word != name and word in self.dialect.library:
                    self.helper(word)
            self._helpers[name] = definition
        return name

    def caller(self, name: str) -> Callable[..., str]:
        """Turns arguments into a call of that helper."""
        self.helper(name)
        return lambda *arguments: f"{name}({', '.join(arguments)})"

    def parameter(self, parameter: Parameter) -> Term:
        if parameter not in self._parameters:
            suffix = {"pointer": "data", "scalar": "value", "size": "size"}.get(parameter.kind)
            name = f"{identifier(parameter.name)}_{suffix or parameter.kind + str(parameter.number)}"
            while name in self._parameters.values():
                name += "x"
            self._parameters[parameter] = name
        return Term(self._parameters[parameter], ctype(parameter.dtype))

    def pointer_type(self, tensor: str) -> str:
        param = self.program.tensors[tensor]
        return ("" if param.writable else "const ") + _ELEMENTS.get(param.dtype.bytes, ctype(param.dtype)) + "*"

    def block(self, block: Block) -> list[Terms]:
        """Writes the ops, and gives the registers that the block yields."""
        for op in block.ops:
            if not _is_needed(op, self.used):
                continue
            self.location = op.location or self.location
            if op.name not in self.dialect.handlers:
                raise self.error(f"{op.name} cannot be emitted for {self.target}")
            if self.program.has_lists and op.name in members.IDS:
                self[op.result] = [Term(members.IDS[op.name], "int")]
                continue
            terms = self.dialect.handlers[op.name](self, op)
            if terms is not None:
                self[op.result] = terms
        return [self[value] for value in block.yields]

    def source(self) -> Source:
        self.block(self.program.body)
        entry = f"{identifier(self.program.name)}_kernel"
        ordered = sorted(self._parameters, key=lambda each: _PARAMETER_ORDER.index(each.kind))
        parameters, prologue, table = {each: self._declaration(each) for each in ordered}, "", None
        if self.program.has_lists:
            table = members.table(self.program, ordered)
            self.helper("Members", members.types(table, ctype))
            prologue, parameters = members.entry(table, parameters, self.dialect.block_id, self.dialect.table_qualifier)
        declarations = ",".join(f"\n    {declaration}" for declaration in parameters.values())
        heading = f"{self.dialect.qualifiers(self)} {entry}({declarations}) {{{prologue}"
        preamble = f"{_TYPEDEFS}\n{self.dialect.preamble}"
        parts = [preamble, "", *self._helpers.values(), "", heading, *self.lines, "}", ""]
        body = [(text, self.places[number]) for number, text in enumerate(self.lines) if number in self.places]
        outline = Outline(preamble, self._helpers, heading, body)
        return Source("\n".join(parts), entry, tuple(parameters), self.launch.shared_bytes, False, outline, table)

    def _declaration(self, parameter: Parameter) -> str:
        name = self._parameters[parameter]
        if parameter.kind == "map":
            return f"{self.dialect.map_type} {name}"
        return f"{self.pointer_type(parameter.name) if parameter.kind == 'pointer' else ctype(parameter.dtype)} {name}"


def _is_needed(op: Op, used: set[Value]) -> bool:
    return OPS[op.name].effects != Effect.NONE or any(result in used for result in op.results)


def _used_values(body: Block) -> set[Value]:
    used: set[Value] = set()
    ops = list(body.walk())
    used.update(value for op in ops for block in op.blocks for value in block.yields)
    for op in reversed(ops):
        if _is_needed(op, used):
            used.update(op.operands[1:] if op.name == "asm" else op.operands)  # its text replaces the portable value
    return used
