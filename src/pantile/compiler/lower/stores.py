"""Stores through shared memory and TMA.

Each warpgroup stages its own part of the tile in its own part of one buffer. Its first thread issues the copies, and
waits for TMA to have read the buffer before the warpgroup writes it again.
"""

from __future__ import annotations

from itertools import product

import numpy as np

from pantile.compiler.lower import shared
from pantile.compiler.lower.memory import lowered_extents
from pantile.compiler.lower.rings import coordinates
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.threads import STAGING_BARRIERS, Threads
from pantile.ir.core import Op, Value
from pantile.ir.scheduled import WARPGROUP, Staging


def _leads(b: Threads) -> Value:
    return b.elected(b.apply("eq", b.mod(b.warp, 4), 0))


@rule("async_store")
def _async_store(s: Scope, op: Op, *operands: Value) -> None:
    b, index, buffer = s.b, op.attrs["index"], op.attrs["buffer"]
    staging: Staging = op.attrs["staging"]
    starts, data, extents = operands[: len(index)], operands[len(index)], lowered_extents(s, op)
    part, piece, tile, slots = staging.part, staging.piece, staging.tile, staging.slots
    group, leader = b.div(b.warp, 4), _leads(b)
    # TMA clips a store at the far edges only.
    live = b.all(s.live, *(b.apply("ge", x, 0) for x, entry in zip(starts, index, strict=True) if not entry.inside))
    if any(ring.overlaps(buffer) for ring in buffer.reuses):
        b.barrier()  # other warpgroups may still be reading the ring
    corner = [b.constant(0) for _ in part.shape]
    for axis, factor in staging.groups:
        corner[axis] = b.mul(b.digit(factor), part.shape[axis])
    shifts = product(*(range(0, size, step) for size, step in zip(part.shape, piece.shape, strict=True)))
    for number, shift in enumerate(shifts):
        mine = b.mul(group, buffer.size * WARPGROUP // b.count)
        home = shared.Home(tile, buffer, b.add(b.address(buffer), mine, number % slots * tile.bytes))
        if number == 0 or number >= slots:
            with b.when(leader):
                b.op("tma_wait", pending=slots - 1 if number else 0)
            b.op("barrier", [b.add(group, STAGING_BARRIERS)], threads=WARPGROUP)
        picks = part.registers_at(piece.offsets + np.array(shift))
        shared.write(b, home, b.take([data], picks or ()), piece, among=WARPGROUP)
        b.op("proxy_fence")
        b.op("barrier", [b.add(group, STAGING_BARRIERS)], threads=WARPGROUP)
        with b.when(b.all(leader, live)):
            for origin in staging.boxes.origins:
                within = [b.add(at, shift[axis] + origin[axis]) for axis, at in enumerate(corner)]
                address = b.add(home.address, int(tile.linear(np.array(origin))))
                place = [address, *coordinates(b, op, staging.boxes.map, starts, extents, within)]
                b.op("tma_store", place, map=b.map_number(staging.boxes.map), buffer=buffer, add=op.attrs["add"])
            b.op("tma_commit")


@rule("store_wait")
def _store_wait(s: Scope, op: Op) -> None:
    with s.b.when(_leads(s.b)):
        s.b.op("tma_wait", pending=0)
