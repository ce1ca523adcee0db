"""Puts a cluster's partials in shared memory, where each block writes its own and reads its peers'."""

from __future__ import annotations

import math
from collections.abc import Mapping

from pantile.compiler.allocation import buffers_of
from pantile.compiler.options import Options
from pantile.compiler.pipeline.roles import consumer
from pantile.compiler.split import IN_CLUSTER
from pantile.compiler.tile.masks import accessed
from pantile.ir.core import Op
from pantile.ir.program import ALIGNMENT, Buffer, Program
from pantile.ir.rewrite import blocks


def exchange_partials(program: Program, options: Options) -> bool:
    """They may overwrite the rings that the kernel has finished with."""
    if not any(name.startswith(IN_CLUSTER) for name in program.tensors):
        return False
    role, region = consumer(program)
    order = {op: position for position, op in enumerate(region.walk())}
    rings = {op.attrs["ring"].storage.buffer for op in order if op.name == "slot_tile"}
    last_use = {buffer: position for op, position in order.items() for buffer in buffers_of(op) if buffer in rings}
    places: dict[str, dict[str, object]] = {}
    stores: dict[str, Op] = {}  # the last of each stage
    for op in (op for op in order if op.attrs.get("tensor", "").startswith(IN_CLUSTER)):
        name = op.attrs["tensor"]
        if op.name == "store":
            free = frozenset(buffer for buffer, position in last_use.items() if position < order[op])
            places[name], stores[name.partition("_")[0]] = _place(op, free), op
            op.name, op.operands = "write_partial", [accessed(op)]
        else:
            op.name = "read_partial"
        op.attrs = dict(places[name])
    for block in blocks(region):
        for op in [op for op in block.ops if op in stores.values()]:
            sync = Op("cluster_sync", [], {"orders": _orders(program, order, op)}, location=op.location)
            sync.attrs |= {"buffer": Buffer("partials_barrier", 8, 8)} if role.barrier else {}
            block.ops.insert(block.ops.index(op) + 1, sync)
    program.tensors = {name: x for name, x in program.tensors.items() if not name.startswith(IN_CLUSTER)}
    return True


def _orders(program: Program, order: Mapping[Op, int], meeting: Op) -> str:
    """Global memory counts only if a tensor that the kernel writes is touched on both sides of the meeting."""
    written = [op for op in order if "tensor" in op.attrs and program.tensors[op.attrs["tensor"]].writable]
    before, after = ({op.attrs["tensor"] for op in written if (order[op] < order[meeting]) == side} for side in (1, 0))
    return "all" if before & after else "shared"


def _place(store: Op, free: frozenset[Buffer]) -> dict[str, object]:
    """Row-major. The rows are padded so that those which a warp writes at once fall in different banks."""
    tile = accessed(store)
    sides, long = list(tile.shape), [axis for axis, size in enumerate(tile.shape) if size > 1]
    if len(long) > 1 and sides[long[-1]] * tile.dtype.bytes >= 8 * ALIGNMENT:
        sides[long[-1]] += min(tile.type.layout.run(long[-1]), 2) * ALIGNMENT // tile.dtype.bytes
    size = -(-math.prod(sides) * tile.dtype.bytes // ALIGNMENT) * ALIGNMENT
    strides = tuple(math.prod(sides[axis + 1 :]) for axis in range(len(sides)))
    return {"buffer": Buffer("partials", size, lifetime="rest", space="cluster", reuses=free), "strides": strides}
