"""Copying, searching, rewriting and pruning programs."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pantile.ir.builder import Builder
from pantile.ir.core import Axis, Block, Op, Type, Value
from pantile.ir.layout import Layout
from pantile.ir.ops import OPS, Effect
from pantile.ir.program import Program

if TYPE_CHECKING:
    from pantile.ir.scheduled import Storage


@functools.cache
def _lasts(name: str) -> bool:
    return bool(OPS[name].effects & (Effect.WRITE_GLOBAL | Effect.WRITE_SHARED | Effect.ORDERED))


class Rewriter(Builder):
    """Builds ops into the blocks of a program that exists."""

    @contextmanager
    def rewriting(self, block: Block) -> Iterator[list[Op]]:
        """Empties a block and builds into it. Gives the ops that it had."""
        ops, block.ops = block.ops, []
        with self.inside(block):
            yield ops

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


def blocks(block: Block) -> Iterator[Block]:
    """A block, and then each one inside it."""
    yield block
    for op in block.ops:
        for inner in op.blocks:
            yield from blocks(inner)


def nested(block: Block, around: tuple[Op, ...] = ()) -> Iterator[tuple[Op, tuple[Op, ...]]]:
    """Every op with the ops that contain it, outermost first."""
    for op in block.ops:
        yield op, around
        for inner in op.blocks:
            yield from nested(inner, (*around, op))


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


def carried(op: Op) -> list[list[Value]]:
    """For each result of a control-flow op, the values that share its place: the result, then parameter and feeds."""
    if op.name not in ("for", "while"):
        return [list(group) for group in zip(op.results, *(block.yields for block in op.blocks), strict=True)]
    (body,) = op.blocks
    params, yields = (body.params[1:], body.yields) if op.name == "for" else (body.params, body.yields[1:])
    return [list(group) for group in zip(op.results, params, op.operands[1:], yields, strict=True)]


def slice_for(block: Block, wanted: Iterable[Value]) -> list[Op]:
    """The ops of a block that the wanted values are computed from, in order."""
    needed, found = set(wanted), []
    for op in reversed(block.ops):
        if needed.intersection(op.results):
            needed |= inputs(op)
            found.append(op)
    return found[::-1]


def lasts(op: Op) -> bool:
    """Whether an op, or one inside it, does more than give its results."""
    inside = (inner for block in op.blocks for inner in block.walk())
    return any(_lasts(each.name) for each in (op, *inside))


def remove_dead(body: Block) -> None:
    """Drops ops, and values carried by control flow, that nothing lasting depends on. Types must hold no extents."""
    parent: dict[Op, Op | None] = {}
    feeds: dict[Value, tuple[Op, list[Value]]] = {}
    for op, around in nested(body):
        parent[op] = around[-1] if around else None
        for group in carried(op) if op.blocks else ():
            feeds.update(dict.fromkeys(group[: 1 if op.name == "if" else 2], (op, group)))
    live: set[Op | Value] = set()
    pending: list[Op | Value | None] = [op for op in parent if _lasts(op.name)]
    while pending:
        item = pending.pop()
        if item is None or item in live:
            continue
        live.add(item)
        if isinstance(item, Value):
            pending.extend((feeds[item][0], *feeds[item][1]) if item in feeds else (item.op,))
        else:
            pending.extend((parent[item], *item.operands[: 1 if item.blocks else None]))
            pending.extend(item.blocks[0].yields[:1] if item.name == "while" else ())
    for block in blocks(body):
        block.ops = [op for op in block.ops if op in live]
        for op in block.ops:
            if op.blocks and op.results:
                _keep_carried(op, [result in live for result in op.results])


def _keep_carried(op: Op, keep: list[bool]) -> None:
    def pruned(values: list[Value]) -> list[Value]:
        lead = len(values) - len(keep)
        return values[:lead] + [value for value, kept in zip(values[lead:], keep, strict=True) if kept]

    op.results = pruned(op.results)
    for block in op.blocks:
        block.yields = pruned(block.yields)
        if op.name != "if":
            block.params, op.operands = pruned(block.params), pruned(op.operands)
