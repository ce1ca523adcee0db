"""Whether the tiles of a whole dimension can be shared out among the blocks of a cluster.

Every axis as long as that dimension's tile is cut alike, so nothing may move an element along one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from pantile.compiler.analysis.views import axis_after_reshape
from pantile.compiler.tile.masks import accessed
from pantile.ir.core import Op, Value
from pantile.ir.errors import Location
from pantile.ir.ops import OPS, Effect
from pantile.ir.program import Program
from pantile.ir.rewrite import users
from pantile.ir.schedule import Schedule

_IN_PLACE = ("broadcast", "pad", "mask", "iota", "load", "store", "atomic", "reduce", "transpose", "exponent")
_ALONG_ONE_AXIS = ("scan", "slice", "concatenate")


class Obstacle(NamedTuple):
    reason: str
    location: Location | None


class Place(NamedTuple):
    """The tensor's dimension along which an access is sharded, and its start and step there."""

    dim: int
    start: Value | int
    step: int


def sharded_dimension(program: Program, schedule: Schedule) -> tuple[str, int, int] | None:
    """The whole dimension that a schedule's cluster names, its tile, and the number of blocks."""
    for dim, count in schedule.cluster.items():
        if dim not in program.tiles and dim not in (axis.dim for axis in program.grid):
            axes = (axis for op in program.body.walk() for x in op.results for axis in x.type.axes)
            if sizes := [axis.size for axis in axes if axis.name == dim]:
                return dim, max(sizes), count
    return None


def is_sharded(program: Program, schedule: Schedule) -> bool:
    """Whether `shard_tiles` has given a program its axis of shards."""
    return bool(program.grid) and program.grid[-1].cluster > 1 and sharded_dimension(program, schedule) is not None


def held_bytes(program: Program) -> int:
    """The most that a block's tiles take while it waits for a reduction, or else its largest load."""
    places = list(program.body.nested())
    order = {op: position for position, (op, _) in enumerate(places)}
    ends = {outer: position for position, (_, around) in enumerate(places) for outer in around}
    starts: dict[Value, int] = {}
    lasts: dict[Value, int] = {}
    for position, (op, around) in enumerate(places):
        starts |= dict.fromkeys((x for block in op.blocks for x in block.params), position)
        starts |= dict.fromkeys(op.results, ends.get(op, position))
        for x in op.operands:
            loops = (ends[outer] for outer in around if outer.name != "if" and order[outer] > starts[x])
            lasts[x] = max(lasts.get(x, 0), position, *loops)
        lasts |= {x: ends.get(op, position) for block in op.blocks for x in block.yields}
    waits = [position for position, (op, _) in enumerate(places) if op.name == "cluster_reduce"]
    loads = [op.result for op, _ in places if op.name == "load"]
    live = (_bytes(x for x, last in lasts.items() if starts[x] < wait < last and x.shape) for wait in waits)
    return max([*live, *(_bytes([x]) for x in loads)], default=0)


def _bytes(tiles: Iterable[Value]) -> int:
    return sum(x.type.count * x.dtype.bytes for x in tiles)


def obstacle(program: Program, size: int, count: int = 1) -> Obstacle | None:
    """What keeps the axes of this size from being cut into `count` shards."""
    if size % count or size < 2 * count:
        return Obstacle(f"its tile of {size} does not divide into {count} shards", program.location)
    used, accesses = users(program.body), defaultdict[str, list[Op]](list)
    for op in program.body.walk():
        counts = [x.shape.count(size) for x in (*op.operands, *op.results)]
        if max(counts, default=0) > 1:
            return Obstacle("a tile has two axes of that length", op.location)
        if any(counts) and not _stays_in_shard(op, size):
            return Obstacle(f"this {op.name} needs elements of other blocks", op.location)
        if op.name == "atomic" and used[op.result]:
            return Obstacle("this atomic's old values are used", op.location)
        if "index" in op.attrs:
            accesses[op.attrs["tensor"]] += [] if op.attrs.get("peeled") == "rim" else [op]
        elif OPS[op.name].effects not in (Effect.NONE, Effect.NESTED) and not op.blocks:
            return Obstacle(f"every block would run this {op.name}", op.location)
    for name, ops in accesses.items():
        if any(op.name != "load" for op in ops) and not _are_apart(ops, size, program.body.ops):
            return Obstacle(f"one block may touch what another writes of {name}", ops[-1].location)
    return None


def _stays_in_shard(op: Op, size: int) -> bool:
    if op.name == "reshape":
        before, after = op.operands[0].shape, op.result.shape
        return size in before and axis_after_reshape(before, after, before.index(size)) is not None
    if op.name in _ALONG_ONE_AXIS:
        return all(x.shape[op.attrs["axis"]] != size for x in (*op.operands, *op.results))
    return OPS[op.name].elementwise or op.name in _IN_PLACE or bool(op.blocks)


def _are_apart(accesses: list[Op], size: int, outermost: list[Op]) -> bool:
    """Whether each element of a written tensor is touched by only one block of a cluster."""
    rows = [op for op in accesses if place(op, size)]
    others = [op for op in accesses if op not in rows]
    if any(op.name == "load" or size in accessed(op).shape for op in others):
        return len(accesses) == 1
    if not (rows and others):
        return len({place(op, size) for op in rows}) <= 1
    # Single elements may be written after their row, by the block that has them.
    (first, *more), found = rows, place(rows[0], size)
    if more or not found or found.step != 1 or first is not accesses[0] or first not in outermost:
        return False
    return all(op.attrs["index"][found.dim].kind != "span" for op in others)


def place(op: Op, size: int) -> Place | None:
    for dim, (entry, start) in enumerate(zip(op.attrs["index"], op.operands)):
        if entry.kind == "span" and accessed(op).shape[entry.axis] == size:
            return Place(dim, start if start.constant is None else start.constant, entry.step)
    return None
