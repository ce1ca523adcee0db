"""The exchange of partials through a cluster's distributed shared memory.

A block writes its own, the cluster meets, and each block reads what it needs. The barrier at the kernel's end keeps a
block alive until its peers have done so.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.shared import runs
from pantile.compiler.lower.threads import Threads, vector
from pantile.ir import integers
from pantile.ir.core import Op, Type, Value
from pantile.ir.dtypes import int32
from pantile.ir.program import ALIGNMENT


def initialise(b: Threads, sync: Op) -> None:
    buffer = sync.attrs["buffer"]
    b.op("mbarrier_init", [b.address(buffer)], count=_ranks(b), buffer=buffer)


def _ranks(b: Threads) -> int:
    return max(axis.cluster for axis in b.program.grid)


def _accesses(b: Threads, op: Op, tile: Value, starts: Sequence[Value]) -> tuple[Value, Value, list[int], int]:
    """This thread's first address and the others' offsets, the registers in the order of access, and the width."""
    layout, strides, size = tile.type.layout, op.attrs["strides"], tile.dtype.bytes
    inner, width = next((i for i, step in enumerate(strides) if step == 1 and tile.shape[i] > 1), 0), 1
    if tile.shape and strides[inner] == 1:
        edges = [*strides[:inner], *(integers.facts(start).divisor for start in starts[inner : inner + 1])]
        width = math.gcd(layout.run(inner), ALIGNMENT // size, *edges)
    order = runs(layout, inner, width)
    corner = [b.add(at, *starts[axis : axis + 1]) for axis, at in enumerate(b.origin(layout))]
    first = b.add(b.address(op.attrs["buffer"]), *(b.mul(at, step * size) for at, step in zip(corner, strides)))
    offsets = layout.offsets[order[::width]] @ np.array(strides, np.int64) * size
    return first, b.constant(offsets.tolist()), order, width


@rule("write_partial")
def _write_partial(s: Scope, op: Op, data: Value) -> None:
    b, buffer, (tile,) = s.b, op.attrs["buffer"], op.operands
    if any(ring.lifetime == "kernel" and ring.overlaps(buffer) for ring in buffer.reuses):
        b.barrier()  # other warps may still be reading the ring
    first, offsets, order, width = _accesses(b, op, tile, ())
    operands = [b.add(first, offsets), b.owns(tile.type.layout), b.take([data], order)]
    b.op("store_shared", operands, buffer=buffer, width=width)


@rule("cluster_sync")
def _cluster_sync(s: Scope, op: Op) -> None:
    """A cluster's barrier counts every thread, so a block with a producer sends one arrival to each peer's mbarrier."""
    b, buffer = s.b, op.attrs.get("buffer")
    if buffer is None:
        b.op("cluster_barrier", orders=op.attrs["orders"], whole_role=True)
        return
    b.barrier()
    with b.when(b.apply("lt", b.thread, _ranks(b))):
        b.op("cluster_arrive", [b.address(buffer), b.thread], buffer=buffer, orders=op.attrs["orders"])
    b.op("cluster_wait", [b.address(buffer), b.constant(0)], buffer=buffer)


@rule("read_partial")
def _read_partial(s: Scope, op: Op, rank: Value, *starts: Value) -> Value:
    b = s.b
    first, offsets, order, width = _accesses(b, op, op.result, starts)
    addresses = b.add(b.value("cluster_address", [first, rank], Type(int32)), offsets)
    type_ = vector(op.result.dtype, len(order))
    data = b.value("load_cluster", [addresses, b.constant(True)], type_, buffer=op.attrs["buffer"], width=width)
    return b.take([data], np.argsort(order).tolist())
