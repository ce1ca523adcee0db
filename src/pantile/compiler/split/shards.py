"""Holds a long whole dimension across a cluster: each block has one shard of every tile that lies along it.

Every block runs the whole kernel. Tiles without that axis are replicated, and a reduction along it ends with an
all-reduce through distributed shared memory, which gives every block the same bits.
"""

from __future__ import annotations

import math
from dataclasses import replace

from pantile.compiler.analysis.sharding import obstacle, sharded_dimension
from pantile.compiler.options import Options
from pantile.compiler.tile.masks import accessed, extents
from pantile.ir import integers
from pantile.ir.core import Block, Op, Type, Value
from pantile.ir.dtypes import int32, int64
from pantile.ir.errors import CompileError
from pantile.ir.program import ALIGNMENT, Buffer, GridAxis, Program
from pantile.ir.rewrite import Rewriter, blocks


def shard_tiles(program: Program, options: Options) -> bool:
    found = sharded_dimension(program, options.schedule)
    if found is None or (count := min(found[2], options.target.largest_cluster)) == 1:
        return False
    dim, size, _ = found
    if problem := obstacle(program, size, count):
        raise CompileError(f"Schedule: {dim!r} cannot be held across a cluster: {problem.reason}", problem.location)
    b = Rewriter(program)
    with b.rewriting(program.body) as ops:
        index = b.value("program_index", (), Type(program.index_dtype), axis=len(program.grid))
        rank = b.cast(integers.assume(index, 0, count - 1), int32)
        _Sharder(b, rank, size, count, bool(options.schedule.persistent)).build(ops)
    for block in blocks(program.body):
        for value in (*block.params, *(result for op in block.ops for result in op.results)):
            if size in value.shape:
                axes = (replace(axis, size=size // count) if axis.size == size else axis for axis in value.type.axes)
                value.type = Type(value.dtype, tuple(axes))
    program.dims = {**program.dims, str(count): count}
    program.grid.append(GridAxis(str(count), 1, cluster=count))
    return True


class _Sharder:
    """Builds the ops again, with the types that they had."""

    def __init__(self, b: Rewriter, rank: Value, size: int, count: int, repeats: bool) -> None:
        self.b, self.rank, self.size, self.count, self.repeats = b, rank, size, count, repeats
        self.each = size // count
        self.rows: dict[str, tuple[int, Value, Value]] = {}  # each tensor's sharded dimension, its start and extent
        self.offset = b.apply("mul", rank, self.each)

    def build(self, ops: list[Op]) -> None:
        b = self.b
        for op in ops:
            b.location = op.location
            if op.name in ("load", "store", "atomic", "mask"):
                self.narrow(op, op.result if op.results else accessed(op))
            if op.name in ("store", "atomic") and self.size not in accessed(op).shape:
                self.write_once(op)
                continue
            b.keep(op)
            for inner in op.blocks:
                self.enter(inner, op.name != "if")
            if op.name == "iota" and self.size in op.result.shape:
                whole = _detach(op)
                b.define("add", [op.result, self.offset], whole)
            elif op.name == "reduce" and op.operands[0].shape[op.attrs["axis"]] == self.size:
                self.all_reduce(op)

    def enter(self, block: Block, is_loop: bool) -> None:
        outer, self.repeats = self.repeats, self.repeats or is_loop
        with self.b.rewriting(block) as ops:
            self.build(ops)
        self.repeats = outer

    def write_once(self, op: Op) -> None:
        """By the block whose shard of the tensor has the element, if any does, and otherwise by the first."""
        b, row = self.b, self.rows.get(op.attrs["tensor"])
        if row is None or op.attrs.get("peeled"):
            with b.when(b.apply("eq", self.rank, 0)):
                b.keep(op)
            return
        dim, start, extent = row
        index, position = list(op.attrs["index"]), b.cast(op.operands[dim], int64)
        along = b.apply("sub", position, b.cast(start, int64))
        is_within = b.apply("and", b.apply("ge", along, 0), b.apply("lt", along, b.cast(extent, int64)))
        owner = b.cast(b.apply("where", is_within, b.apply("floordiv", along, self.each), 0), int32)
        op.operands[dim] = b.apply("where", b.apply("eq", owner, self.rank), position, -1)
        index[dim] = replace(index[dim], inside=False)
        op.attrs["index"] = tuple(index)
        b.keep(op)

    def narrow(self, op: Op, tile: Value) -> None:
        """Moves an access or a mask to this block's shard."""
        b, cut = self.b, op.attrs["cut"]
        for i, entry in enumerate(op.attrs.get("index", ())):
            if entry.kind == "span" and tile.shape[entry.axis] == self.size:
                extent = extents(op).get(entry.axis) or b.constant(self.size)
                self.rows[op.attrs["tensor"]] = i, op.operands[i], extent
                offset = b.apply("mul", b.cast(self.offset, op.operands[i].dtype), entry.step)
                op.operands[i] = b.apply("add", op.operands[i], offset)
        for i, axis in enumerate(cut, len(op.operands) - len(cut)):
            if tile.shape[axis] == self.size:
                rest = b.apply("maximum", b.apply("sub", op.operands[i], self.offset), 0)
                divisor = math.gcd(integers.facts(op.operands[i]).divisor, self.each)
                op.operands[i] = integers.assume(b.apply("minimum", rest, self.each), 0, self.each, divisor)

    def all_reduce(self, op: Op) -> None:
        whole, part, slots = _detach(op), op.result, 1 + self.repeats
        size = -(-self.count * part.type.count * part.dtype.bytes // ALIGNMENT) * ALIGNMENT
        buffers = Buffer("inbox", slots * size, space="cluster"), Buffer("inbox_barriers", 8 * slots, 8)
        self.b.define("cluster_reduce", [part], whole, kind=op.attrs["kind"], buffers=buffers, slots=slots)


def _detach(op: Op) -> Value:
    """Gives an op a new result, and returns the old one."""
    old, op.results = op.result, [replace(op.result)]
    return old
