"""Copying, searching and rewriting programs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pantile.ir.builder import Builder
from pantile.ir.core import Axis, Block, Op, Type, Value
from pantile.ir.dtypes import DType
from pantile.ir.layout import Layout
from pantile.ir.program import Program, Stride, TensorParam

if TYPE_CHECKING:
    from pantile.ir.scheduled import Storage


class Rewriter(Builder):
    """Builds ops into the blocks of a program that exists."""

    @contextmanager
    def rewriting(self, block: Block) -> Iterator[list[Op]]:
        """Empties a block and builds into it. Gives the ops that it had."""
        ops, block.ops = block.ops, []
        with self.inside(block):
            yield ops

    def before_each(self, body: Block, names: Container[str]) -> Iterator[Op]:
        """Gives each such op, those of outer blocks first. What is built meanwhile goes in front of it."""
        for block in list(blocks(body)):
            ops, block.ops = block.ops, []
            for op in ops:
                if op.name in names:
                    self.location = op.location
                    with self.inside(block):
                        yield op
                block.ops.append(op)

    def keep(self, *ops: Op) -> None:
        self.block.ops += ops

    def define(self, name: str, operands: Sequence[Value], /, *results: Value, **attrs: Any) -> Op:
        """Appends an op whose results are values that exist, so that their users need not change."""
        op = Op(name, list(operands), attrs, list(results), location=self.location)
        for result in results:
            result.op = op
        self.keep(op)
        return op


def like(value: Value, layout: Layout | None = None, storage: Storage | None = None) -> Value:
    """A new value for all or part of a tile, in that layout or storage, whose shape it takes."""
    layout = layout or value.type.layout
    axes, shape = value.type.axes, storage.tile.shape if storage else layout.shape
    if shape != value.shape:
        axes = tuple(axes[i] if value.shape[i : i + 1] == (size,) else Axis(size) for i, size in enumerate(shape))
    return Value(Type(value.dtype, axes, layout, storage), name=value.name)


def _fresh(value: Value, op: Op | None, mapping: dict[Value, Value]) -> Value:
    type_ = value.type
    if any(axis.extent for axis in type_.axes):
        axes = tuple(replace(a, extent=mapping.get(a.extent, a.extent)) if a.extent else a for a in type_.axes)
        type_ = Type(value.dtype, axes)
    mapping[value] = Value(type_, op, value.facts, value.name)
    return mapping[value]


def clone_ops(ops: Iterable[Op], mapping: dict[Value, Value]) -> list[Op]:
    """Copies of the ops, with operands replaced through `mapping`, to which their own values are added."""
    copies = []
    for op in ops:
        copy = Op(op.name, [mapping.get(value, value) for value in op.operands], dict(op.attrs), location=op.location)
        copy.blocks = [clone_block(block, mapping) for block in op.blocks]
        copy.results = [_fresh(value, copy, mapping) for value in op.results]
        copies.append(copy)
    return copies


def clone_block(block: Block, mapping: dict[Value, Value]) -> Block:
    params = [_fresh(value, None, mapping) for value in block.params]
    ops = clone_ops(block.ops, mapping)
    return Block(params, ops, [mapping.get(value, value) for value in block.yields])


def clone(program: Program) -> Program:
    return replace(program, body=clone_block(program.body, {}), grid=list(program.grid), notes=list(program.notes))


def with_vectors(program: Program, added: Mapping[str, tuple[DType, int]]) -> Program:
    """A copy that also takes, and may write, tensors of these dtypes and lengths."""
    copy = replace(clone(program), tensors=dict(program.tensors), dims=dict(program.dims))
    for name, (dtype, size) in added.items():
        copy.tensors[name] = TensorParam(name, dtype, (str(size),), (Stride.UNIT,), True, True)
        copy.dims[str(size)] = size
    return copy


def blocks(block: Block) -> Iterator[Block]:
    """A block, and then each one inside it."""
    yield block
    for op in block.ops:
        for inner in op.blocks:
            yield from blocks(inner)


def inputs(op: Op) -> set[Value]:
    """The values that an op or anything inside it uses."""
    used = set(op.operands)
    for block in op.blocks:
        used.update(block.yields, *(inputs(inner) for inner in block.ops))
    return used


def users(body: Block) -> dict[Value, list[Op | Block]]:
    """For each value, the ops that take it and the blocks that yield it, once for each use."""
    found: dict[Value, list[Op | Block]] = defaultdict(list)
    for block in blocks(body):
        for op in block.ops:
            for value in op.operands:
                found[value].append(op)
        for value in block.yields:
            found[value].append(block)
    return found


def substitute(body: Block, mapping: Mapping[Value, Value]) -> None:
    for block in blocks(body):
        block.yields = [mapping.get(value, value) for value in block.yields]
        for op in block.ops:
            op.operands = [mapping.get(value, value) for value in op.operands]


def insert_at_definitions(body: Block, followers: Mapping[Value, Sequence[Op]]) -> None:
    """Puts each value's ops right after its definition, so that they run once if a loop does not change it."""
    for block in list(blocks(body)):
        ops = [new for param in block.params for new in followers.get(param, ())]
        for op in block.ops:
            ops += [op, *(new for result in op.results for new in followers.get(result, ()))]
        block.ops = ops


def slice_for(block: Block, wanted: Iterable[Value]) -> list[Op]:
    """The ops of a block that the wanted values are computed from, in order."""
    needed, found = set(wanted), []
    for op in reversed(block.ops):
        if needed.intersection(op.results):
            needed |= inputs(op)
            found.append(op)
    return found[::-1]
