"""Checks that a program is well formed, at any level. `scheduled.verifier` adds that level's own checks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from pantile.ir.core import Block, Op, Type, Value
from pantile.ir.dtypes import int32
from pantile.ir.errors import CompileError
from pantile.ir.ops import OPS, Effect
from pantile.ir.program import Program

_BLOCKS = {"for": 1, "while": 1, "if": 2, "programs": 1}
_GLOBAL = Effect.READ_GLOBAL | Effect.WRITE_GLOBAL
_LEVELS = {"tile": ("tile",), "thread": ("thread",)}
_CUTS = ("broadcast", "concatenate", "slice")  # with elementwise ops: the result is never live for longer


def verify(program: Program) -> None:
    """Raises CompileError, at the line of the first op that is wrong."""
    Verifier(program).run()


class Verifier:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.level = program.level
        self.levels = ("both", *_LEVELS.get(self.level, ("tile", "scheduled")))
        self.visible: set[Value] = set()
        self.defined: set[Value] = set()

    def run(self) -> None:
        program = self.program
        for dim in [*(d for x in program.tensors.values() for d in x.dims), *(axis.dim for axis in program.grid)]:
            self.require(None, dim in program.dims, f"uses the dimension {dim}, which it does not have")
        self.require(None, not program.body.params and not program.body.yields, "has parameters or yields")
        self.block(program.body, None)

    def require(self, op: Op | None, condition: object, problem: str) -> None:
        if not condition:
            location = (op.location if op else None) or self.program.location
            raise CompileError(f"invalid program: {op.name if op else self.program.name} {problem}", location)

    def block(self, block: Block, owner: Op | None) -> None:
        self.define(owner, block.params)
        for op in block.ops:
            self.op(op)
        self.use(owner, block.yields)
        self.visible.difference_update(block.params, *(op.results for op in block.ops))

    def use(self, op: Op | None, values: Iterable[Value]) -> None:
        for value in values:
            if value not in self.visible:
                origin = value.name or (f"a result of {value.op.name}" if value.op else "a block's parameter")
                self.require(op, False, f"uses {origin}, which is not in scope")

    def define(self, op: Op | None, values: Iterable[Value]) -> None:
        for value in values:
            self.require(op, value not in self.defined, "defines a value for the second time")
            if value.type.axes:
                self.type(op, value.type)
            self.defined.add(value)
            self.visible.add(value)

    def type(self, op: Op | None, type_: Type) -> None:
        extents = [axis.extent for axis in type_.axes if axis.extent is not None]
        self.require(op, min(type_.shape) >= 1, "has an empty axis")
        self.require(op, self.level != "thread" or (len(type_.axes) == 1 and not extents), "gives a tile to a thread")
        self.require(op, all(extent.type == Type(int32) for extent in extents), "has an extent that is no int32 scalar")
        self.use(op, extents)

    def op(self, op: Op) -> None:
        self.require(op, op.name in OPS, "is not an op")
        declaration = OPS[op.name]
        self.require(op, declaration.level in self.levels, "does not belong at this level")
        if op.attrs or declaration.attributes:
            self.attributes(op, declaration.attributes)
        self.require(
            op, len(op.blocks) == _BLOCKS.get(op.name, len(op.attrs.get("roles", ()))), "has the wrong number of blocks"
        )
        self.require(op, all(result.op is op for result in op.results), "has a result that names another op")
        self.use(op, op.operands)
        try:
            declaration.rule(op)
            if op.attrs:
                self.names(op)
            if ("tensor" in op.attrs or "map" in op.attrs) and declaration.effects & _GLOBAL:
                self.access(op, Effect.WRITE_GLOBAL in declaration.effects)
        except (KeyError, IndexError, ValueError) as problem:
            self.require(op, False, f"lacks an operand, a result or an attribute ({problem})")
        if any(value.type.axes for value in op.operands):
            self.tiles(op)
        for block in op.blocks:
            self.block(block, op)
        self.define(op, op.results)

    def attributes(self, op: Op, types: Mapping[str, Any]) -> None:
        for name in types.keys() | op.attrs.keys():
            if name not in types or not isinstance(op.attrs.get(name), types[name]):
                self.require(op, name in op.attrs, f"lacks the attribute {name}")
                self.require(op, False, f"cannot have {name}={op.attrs[name]!r}")

    def tiles(self, op: Op) -> None:
        """What a level asks of an op's tile operands."""
        if self.level != "tile" or not (OPS[op.name].elementwise or op.name in _CUTS):
            return
        for operand in op.operands:
            for i, (own, given) in enumerate(zip(operand.type.axes, op.result.type.axes, strict=False)):
                grows = own.extent is not None and given.extent is None and i != op.attrs.get("axis")
                self.require(op, not grows, "makes elements live without padding them")

    def names(self, op: Op) -> None:
        """What an op refers to in the program exists, with the right dtype."""
        program, attrs, launch = self.program, op.attrs, self.program.launch
        if op.name == "argument":
            self.require(op, program.scalars.get(attrs["name"]) is op.result.dtype, "names no scalar of its dtype")
        elif op.name == "size":
            self.require(op, attrs["dim"] in program.dims, "names no dimension")
            self.require(op, op.result.dtype is program.index_dtype, "does not have the index dtype")
        elif op.name == "program_index":
            self.require(op, launch is None or self.level != "thread", "is left in a lowered program")
            self.require(op, 0 <= attrs["axis"] < len(program.grid), "names no axis of the grid")
        elif op.name == "stride":
            tensor = program.tensors.get(attrs["tensor"])
            self.require(op, tensor and 0 <= attrs["axis"] < len(tensor.dims), "names no axis of a tensor")
        if "map" in attrs and (launch or isinstance(attrs["map"], int)):
            self.require(op, launch and 0 <= attrs["map"] < len(launch.tensor_maps), "names no tensor map")
        buffer = attrs.get("buffer")
        if buffer is not None and launch is not None:
            placed = 0 <= buffer.offset <= launch.shared_bytes - buffer.size and buffer.offset % buffer.align == 0
            self.require(op, placed, f"uses {buffer.name}, which has no aligned place in shared memory")

    def access(self, op: Op, writes: bool) -> None:
        name = self.program.tensor_of(op)
        self.require(op, name in self.program.tensors, f"names {name}, which is not a tensor")
        tensor = self.program.tensors[name]
        self.require(op, tensor.writable or not writes, f"writes {name}, which is read-only")
        if "map" in op.attrs or op.name in ("copy_async", "async_copy"):
            return
        index = op.attrs.get("index")
        data = [*op.results, *op.operands[3 if index is None else len(index) : -len(op.attrs.get("cut", ())) or None]]
        data = data[:1] if "pieces" in op.attrs else data
        self.require(op, all(x.dtype is tensor.dtype for x in data), f"moves data that is not {tensor.dtype}")
        if index is not None:
            self.require(op, len(index) == len(tensor.dims), f"needs {len(tensor.dims)} indices for {name}")
            axes = [entry.axis for entry in index if entry.kind == "span"]
            distinct = len(set(axes)) == len(axes) and set(axes) <= set(range(len(data[0].shape)))
            self.require(op, distinct, "needs an axis of the tile for each span")
