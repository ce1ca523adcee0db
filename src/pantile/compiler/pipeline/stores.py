"""Sends stores through shared memory and TMA, which writes them while the warps go on.

The staging buffer takes what shared memory has left. If that is less than the tile, the tile leaves in pieces.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from pantile.compiler import allocation
from pantile.compiler.layout.blocked import contiguous_axis, split_threads
from pantile.compiler.options import Options
from pantile.compiler.pipeline import tma
from pantile.compiler.pipeline.roles import consumer
from pantile.compiler.tile.masks import accessed
from pantile.ir.core import Op
from pantile.ir.dtypes import bfloat16, float16, float32
from pantile.ir.layout import Layout
from pantile.ir.program import Buffer, Program
from pantile.ir.rewrite import users
from pantile.ir.scheduled import WARPGROUP, Staging
from pantile.ir.shared_tile import SharedTile
from pantile.targets import Target

_ALIGN = 1024


def stage_stores(program: Program, options: Options) -> bool:
    target, groups = options.target, options.threads // WARPGROUP
    if not (parts := candidates(program, target)):
        return False
    room = (target.shared_bytes - allocation.taken(program.body)) // groups // _ALIGN * _ALIGN
    parts = {op: part for op, part in parts.items() if part.tile.panel_bytes <= room}
    share = min(room, max((part.tile.bytes for part in parts.values()), default=0))
    buffer, staged = Buffer("staging", _rounded(share) * groups, _ALIGN, elastic=True), False
    for op, part in parts.items():
        if staging := _in_pieces(op, program, part, share, target):
            access = {name: op.attrs[name] for name in ("tensor", "index", "cut")}
            op.attrs = {**access, "staging": staging, "buffer": buffer, "add": op.name == "atomic"}
            op.name, op.results, staged = "async_store", [], True
    if staged:
        consumer(program)[1].ops.append(Op("store_wait", [], {}, location=program.location))
    return staged


def wanted_bytes(program: Program, target: Target) -> int:
    """The size of a staging buffer that would hold whole tiles."""
    largest = max((part.tile.bytes for part in candidates(program, target).values()), default=0)
    return largest and _rounded(largest) * (consumer(program)[0].threads // WARPGROUP)


def _rounded(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


def candidates(program: Program, target: Target) -> dict[Op, Staging]:
    """The writes that TMA may make. It does not order them, so a tensor must be written once, or only added to."""
    if not any(op.name == "async_dot" for op in program.body.walk()):
        return {}
    used, accesses = users(program.body), defaultdict(list)
    for op, around in program.body.nested():
        if "tensor" in op.attrs:
            accesses[op.attrs["tensor"]].append((op, any(outer.name in ("for", "while") for outer in around)))

    def only_adds(op: Op) -> bool:
        if op.name != "atomic" or (op.attrs["kind"], op.attrs["order"]) != ("add", "relaxed"):
            return bool(op.attrs.get("add"))
        unobserved = not used[op.result] and op.attrs["scope"] != "system"
        return op.result.dtype in (float32, float16, bfloat16) and unobserved and "window" not in op.attrs

    found: dict[Op, Staging] = {}
    for (first, in_loop), *rest in accesses.values():
        ops = [first, *(op for op, _ in rest)]
        if (first.name in ("store", "async_store") and not in_loop and not rest) or all(map(only_adds, ops)):
            found |= {op: part for op in ops if (part := _part(op, program, target))}
    return found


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
    for slots in (2, 1):
        for panels in range(share // slots // tile.panel_bytes, 0, -1):
            piece = whole.part.resize(tile.inner, panels * tile.panel)
            if piece is not None and tile.columns // tile.panel % panels == 0:
                smaller = replace(tile, shape=piece.shape)
                boxes = target.tma and tma.boxes(op, program, smaller, target.tma)
                return replace(whole, piece=piece, tile=smaller, slots=slots, boxes=boxes) if boxes else None
    return None
