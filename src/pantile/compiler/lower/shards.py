"""The all-reduce of a sharded tile's partials.

Each block sends its own to every block's inbox by `st.async`, and waits on its own mbarrier for theirs. No block can
then exit with something on its way to it, so the cluster need not meet at the end.
"""

from __future__ import annotations

import math

import numpy as np

from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.threads import Threads, vector
from pantile.ir.core import Op, Value
from pantile.ir.program import ALIGNMENT


def initialise(b: Threads, op: Op) -> None:
    _, mbarriers = op.attrs["buffers"]
    for slot in range(op.attrs["slots"]):
        b.op("mbarrier_init", [b.add(b.address(mbarriers), 8 * slot)], count=1, buffer=mbarriers)


@rule("cluster_reduce")
def _cluster_reduce(s: Scope, op: Op, data: Value) -> Value:
    """An inbox has the partials of one element side by side, in the order of their ranks."""
    b, (inbox, mbarriers), tile = s.b, op.attrs["buffers"], op.result
    ranks, size, layout = b.program.grid[-1].cluster, tile.dtype.bytes, tile.type.layout
    slot, phase = _advance(s, op)
    steps = [math.prod(tile.shape[axis + 1 :]) * ranks * size for axis in range(len(tile.shape))]
    start = b.add(b.address(inbox), b.mul(slot, inbox.size // op.attrs["slots"]))
    first = b.add(start, *map(b.mul, b.origin(layout), steps))
    offsets, mbarrier = layout.offsets @ np.array(steps, np.int64), b.add(b.address(mbarriers), b.mul(slot, 8))
    with b.when(b.apply("eq", b.thread, 0)):
        b.op("mbarrier_expect", [mbarrier], bytes=ranks * tile.type.count * size, buffer=mbarriers)
    own = b.add(first, b.mul(b.mod(b.special("block_id"), ranks), size))
    by_lanes = layout.holders == 1  # every thread has it all, so each block gets it from another
    with b.when(b.apply("lt", b.thread, ranks) if by_lanes else b.owns(layout)):
        for rank in [b.thread] if by_lanes else map(b.constant, range(ranks)):
            for register, offset in enumerate(offsets.tolist()):
                operands = [b.add(own, offset), mbarrier, rank, b.take([data], [register])]
                b.op("store_async", operands, buffer=inbox)
    b.op("mbarrier_wait", [mbarrier, phase], buffer=mbarriers)
    width = math.gcd(ranks, ALIGNMENT // size)
    addresses = b.add(first, b.constant((offsets[:, None] + np.arange(0, ranks, width) * size).ravel().tolist()))
    type_ = vector(tile.dtype, layout.count * ranks)
    parts = b.value("load_shared", [addresses, b.constant(True)], type_, buffer=inbox, width=width)
    while (count := parts.type.count) > layout.count:
        parts = b.apply(op.attrs["kind"], *(b.take([parts], range(side, count, 2)) for side in (0, 1)))
    return parts


def _advance(s: Scope, op: Op) -> tuple[Value, Value]:
    """Two slots take turns. A peer fills one again only after this block's next send, which follows every read."""
    b = s.b
    if op.attrs["slots"] == 1:
        return b.constant(0), b.constant(0)
    turn = b.read(s.turns[op])
    b.op("write", [s.turns[op], b.mod(b.add(turn, 1), 4)])
    b.barrier()
    return b.mod(turn, 2), b.div(turn, 2)
