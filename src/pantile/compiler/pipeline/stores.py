"""Sends stores through shared memory and TMA, which writes them while the warps go on.

The staging buffer takes what shared memory has left. If that is less than the tile, it lies over the rings that the
block has finished with, or else the tile leaves in pieces.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product

from pantile.compiler import allocation
from pantile.compiler.analysis.steps import are_disjoint
from pantile.compiler.layout.blocked import contiguous_axis, split_threads
from pantile.compiler.options import Options
from pantile.compiler.pipeline import tma
from pantile.compiler.pipeline.roles import consumer
from pantile.compiler.tile.masks import accessed
from pantile.ir.core import Block, Op
from pantile.ir.dtypes import bfloat16, float16, float32
from pantile.ir.layout import Layout
from pantile.ir.program import Buffer, Program
from pantile.ir.rewrite import users
from pantile.ir.scheduled import WARPGROUP, Boxes, Staging
from pantile.ir.shared_tile import SharedTile
from pantile.targets import Target

_ALIGN = 1024
_LEAST_PIECE = 2048  # bytes, if a piece has only some of the rows


def stage_stores(program: Program, options: Options) -> bool:
    target, groups = options.target, options.threads // WARPGROUP
    if not (parts := candidates(program, target)):
        return False
    room = (target.shared_bytes - allocation.taken(program.body)) // groups // _ALIGN * _ALIGN
    share, rings = max(part.tile.bytes for part in parts.values()), _finished_rings(program, options, parts)
    buffer, staged = Buffer("staging", _rounded(share) * groups, _ALIGN, reuses=rings), False
    if share <= room or not rings or not _fits(program, buffer, target):
        parts = {op: part for op, part in parts.items() if min(part.tile.panel_bytes, _LEAST_PIECE) <= room}
        share = min(room, max((part.tile.bytes for part in parts.values()), default=0))
        buffer = Buffer("staging", _rounded(share) * groups, _ALIGN, elastic=True)
    for op, part in parts.items():
        if staging := _in_pieces(op, program, part, share, target):
            access = {name: op.attrs[name] for name in ("tensor", "index", "cut")}
            op.attrs = {**access, "staging": staging, "buffer": buffer, "add": op.name == "atomic"}
            op.name, op.results, staged = "async_store", [], True
    if staged:
        consumer(program)[1].ops.append(Op("store_wait", [], {}, location=program.location))
    return staged


def _finished_rings(program: Program, options: Options, stores: Collection[Op]) -> frozenset[Buffer]:
    """Those that a block has no more use for by its first store. Warpgroups that ping-pong should not meet there."""
    places = list(consumer(program)[1].nested())
    first, around = next((position, around) for position, (op, around) in enumerate(places) if op in stores)
    if options.schedule.persistent or options.schedule.turns or any(op.name in ("for", "while") for op in around):
        return frozenset()
    rings = (op.attrs["ring"] for op, _ in places if op.name == "slot_tile")
    later = {buffer for op, _ in places[first:] for buffer in allocation.buffers_of(op)}
    taken = {buffer for op, _ in places for each in allocation.buffers_of(op) for buffer in each.reuses}
    return frozenset(ring.storage.buffer for ring in rings if isinstance(ring.copy, Boxes)) - later - taken


def _fits(program: Program, buffer: Buffer, target: Target) -> bool:
    trial = Block(ops=[Op("async_store", [], {"buffer": buffer}), *program.body.ops])
    return max(allocation.allocate(trial), allocation.taken(trial)) <= target.shared_bytes


def wanted_bytes(program: Program, target: Target) -> int:
    """The size of a staging buffer that would hold whole tiles."""
    largest = max((part.tile.bytes for part in candidates(program, target).values()), default=0)
    return largest and _rounded(largest) * (consumer(program)[0].threads // WARPGROUP)


def _rounded(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


def candidates(program: Program, target: Target) -> dict[Op, Staging]:
    """The writes that TMA may make. It does not order them, so an element must be written once, or only added to."""
    if not any(op.name == "async_dot" for op in program.body.walk()):
        return {}
    used, accesses = users(program.body), defaultdict(list)
    for op, around in program.body.nested():
        if "tensor" in op.attrs:
            accesses[op.attrs["tensor"]].append((op, [outer for outer in around if outer.name in ("for", "while")]))

    def only_adds(op: Op) -> bool:
        if op.name != "atomic" or (op.attrs["kind"], op.attrs["order"]) != ("add", "relaxed"):
            return bool(op.attrs.get("add"))
        unobserved = not used[op.result] and op.attrs["scope"] != "system"
        return op.result.dtype in (float32, float16, bfloat16) and unobserved and "window" not in op.attrs

    found: dict[Op, Staging] = {}
    for (first, loops), *rest in accesses.values():
        ops, is_alone = [first, *(op for op, _ in rest)], first.name in ("store", "async_store") and not rest
        if (is_alone and _steps_are_disjoint(first, loops)) or all(map(only_adds, ops)):
            found |= {op: part for op in ops if (part := _part(op, program, target))}
    return found


def _steps_are_disjoint(store: Op, loops: list[Op]) -> bool:
    """Steps of an inner loop could meet those of another round, so there may be one loop at most."""
    return not loops or (len(loops) == 1 and loops[0].name == "for" and are_disjoint(loops[0], [store]))


def _part(op: Op, program: Program, target: Target) -> Staging | None:
    """The staging in which each warpgroup's part leaves at once."""
    value = accessed(op)
    inner = contiguous_axis(op, program.tensors[op.attrs["tensor"]])
    if inner is None or min(value.shape[inner], value.type.count // value.shape[inner]) < 8:
        return None
    if target.tma is None or tma.obstacle(op, program, target.tma):
        return None
    axes = [split_threads(axis, WARPGROUP) for axis in value.type.layout.axes]
    outer = [i for i, axis in enumerate(axes) if axis and axis[-1].over_threads and axis[-1].stride >= WARPGROUP]
    groups = tuple((i, axes[i].pop()) for i in outer)
    layout = Layout.of(*axes)
    if math.prod(factor.size for _, factor in groups) * WARPGROUP != consumer(program)[0].threads:
        return None
    if any(factor.size * factor.stride > WARPGROUP for _, _, factor in layout.digits(over_threads=True)):
        return None
    tile = SharedTile.swizzled(value.dtype, layout.shape, inner)
    boxes = tma.boxes(op, program, tile, target.tma) if tile.swizzle else None
    return Staging(layout, groups, layout, tile, 1, boxes) if boxes else None


def _in_pieces(op: Op, program: Program, whole: Staging, share: int, target: Target) -> Staging | None:
    """A staging of which each warpgroup's slots fit in `share` bytes."""
    if (tile := whole.tile).bytes <= share:
        return whole
    for slots, piece in product((2, 1), _pieces(whole)):
        if slots * (smaller := replace(tile, shape=piece.shape)).bytes <= share:
            boxes = target.tma and tma.boxes(op, program, smaller, target.tma)
            return replace(whole, piece=piece, tile=smaller, slots=slots, boxes=boxes) if boxes else None
    return None


def _pieces(whole: Staging) -> Iterator[Layout]:
    """The equal pieces into which registers alone cut a part, largest first: some panels, then some of their rows."""
    tile, count = whole.tile, whole.tile.columns // whole.tile.panel
    widths = (panels * tile.panel for panels in range(count, 0, -1) if count % panels == 0)
    yield from (pieces := [piece for width in widths if (piece := whole.part.resize(tile.inner, width))])
    for rows in range(tile.rows // 16 * 8, 0, -8) if pieces and len(tile.shape) == 2 else ():
        piece = None if tile.rows % rows else pieces[-1].resize(1 - tile.inner, rows)
        if piece and math.prod(piece.shape) * tile.dtype.bytes >= _LEAST_PIECE:
            yield piece
