"""Distributed shared memory: reading and writing another block's, in the same cluster."""

from __future__ import annotations

from functools import partial

import numpy as np

from pantile.ir.core import Op
from pantile.simulator.arrays import Array
from pantile.simulator.errors import SimulationError
from pantile.simulator.ops.memory import Active
from pantile.simulator.ops.synchronisation import mbarrier, peer
from pantile.simulator.ops.table import Action, agreed, means
from pantile.simulator.races import Access
from pantile.simulator.state import Run, Strand

_WINDOW = 1 << 24  # of addresses for each block. The first is whichever block uses it, as a `shared::cta` address is.


@means("cluster_address")
def _cluster_address(run: Run, op: Op) -> Action:
    return lambda strand, address, rank: (address % _WINDOW + (rank + 1) * _WINDOW).astype(np.int32)


@means("load_cluster")
def _load_cluster(run: Run, op: Op) -> Action:
    size = op.attrs["width"] * op.result.dtype.bytes

    def load(strand: Strand, addresses: Array, mask: Array) -> Array:
        if not (active := Active(op, strand, addresses % _WINDOW, mask)):
            return np.zeros((1, op.result.type.count), op.result.dtype.numpy)
        try:
            window = agreed(op, (addresses // _WINDOW).reshape(-1, 1), "the block")
        except SimulationError:
            raise SimulationError("unsupported", f"one {op.name} reads several blocks", op.location) from None
        block = peer(op, strand.block, window - 1 if window else strand.block.rank)
        items = block.shared.load(active.access, active.addresses, size)
        if block is not strand.block:
            block.owed[active.ids] = run.agents.now
        return active.result(items)

    return load


@means("store_async")
def _store_async(run: Run, op: Op) -> Action:
    size = op.operands[3].dtype.bytes

    def store(strand: Strand, *operands: Array) -> None:
        for row in range(strand.count):
            me, (address, signal, rank, x) = strand.ids[row : row + 1], (each[row % len(each)] for each in operands)
            block = peer(op, strand.block, rank.item())
            barrier = mbarrier(op, block, signal.item(), me)
            access = Access(op, strand.clocks, me[:, None], np.array([[barrier.agent]]))
            block.shared.store(access, address, np.ascontiguousarray(x).view(f"V{size}"))
            block.owed[barrier.agent] = run.agents.now
            barrier.receive(op, strand.clocks.release(me))
            run.late.append(partial(barrier.land, op, size))

    return store
