"""Whether the tiles of a whole dimension can be shared out among the blocks of a cluster.

Every axis as long as that dimension's tile is cut alike, so nothing may move an element along one.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from pantile.compiler.analysis.views import axis_after_reshape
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
    live = ([x for x, last in lasts.items() if starts[x] < wait < last and x.shape] for wait in waits)
    loads = ([op.result] for op, _ in places if op.name == "load")
    return max((sum(x.type.count * x.dtype.bytes for x in tiles) for tiles in (*live, *loads)), default=0)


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
        if any(op.name != "load" for op in ops) and not _are_apart(ops, size):
            return Obstacle(f"one block may touch what another writes of {name}", ops[-1].location)
    return None


def _stays_in_shard(op: Op, size: int) -> bool:
    if op.name == "reshape":
        before, after = op.operands[0].shape, op.result.shape
        return size in before and axis_after_reshape(before, after, before.index(size)) is not None
    if op.name in _ALONG_ONE_AXIS:
        return all(x.shape[op.attrs["axis"]] != size for x in (*op.operands, *op.results))
    return OPS[op.name].elementwise or op.name in _IN_PLACE or bool(op.blocks)


def _are_apart(accesses: list[Op], size: int) -> bool:
    """Whether the blocks of a cluster touch different elements of a tensor, or in any order."""
    places = {_place(op, size) for op in accesses}
    if None in places:  # only one block makes a write with no sharded axis
        return len(accesses) == 1 or (places == {None} and all(_is_replicated_write(op, size) for op in accesses))
    return len(places) == 1


def _is_replicated_write(op: Op, size: int) -> bool:
    return op.name != "load" and not any(size in x.shape for x in op.operands)


def _place(op: Op, size: int) -> tuple[int, object, int] | None:
    """The tensor's dimension along which an access is sharded, and its start and step there."""
    tile = op.result if op.results else op.operands[len(op.attrs["index"])]
    for dim, (entry, start) in enumerate(zip(op.attrs["index"], op.operands)):
        if entry.kind == "span" and tile.shape[entry.axis] == size:
            return dim, start if start.constant is None else start.constant, entry.step
    return None
