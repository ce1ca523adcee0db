"""Atomics and fences, which order threads without making them wait."""

from __future__ import annotations

import numpy as np

from pantile.ir.core import Op
from pantile.ir.ops.indexing import rounds
from pantile.ir.ops.tile import SCOPES, UPDATES
from pantile.simulator.arrays import Array
from pantile.simulator.clocks import join
from pantile.simulator.errors import SimulationError
from pantile.simulator.ops.memory import Active, locate, named_tensor
from pantile.simulator.ops.table import Action, means
from pantile.simulator.state import Run, Strand


def _apply(run: Run, active: Active, memory: Array, places: Array, order: Array, operands: tuple[Array, ...]) -> Array:
    """Makes the updates one after another in `order`, and gives the old values."""
    dtype, kind = operands[0].dtype, active.op.attrs["kind"]
    data = [active.data(value, dtype.itemsize) for value in operands]
    olds = np.empty_like(data[0])
    for positions in rounds(places[order]):
        rows = order[positions]
        old = olds[rows] = memory[places[rows]]
        new = UPDATES[kind](old.view(dtype), *(each[rows].view(dtype) for each in data)).view(old.dtype)
        memory[places[rows]] = new
        run.world.changes += new.tobytes() != old.tobytes()
    return olds


def _shuffled(run: Run, active: Active) -> Array:
    """Threads in a seeded order, each with its own accesses in program order."""
    turns = np.random.default_rng(run.random.getrandbits(32)).permutation(run.agents.threads)
    return np.argsort(turns[active.ids], kind="stable")


def _within(run: Run, scope: str) -> tuple[str, ...]:
    """A scope, and the narrower ones. With one GPU, the system is no wider than the device."""
    return SCOPES[: min(SCOPES.index(scope) + 1, 2 if run.device is None else 3)]


def _synchronise(run: Run, active: Active, addresses: Array, order: Array) -> None:
    """Passes clocks through the addresses. A relaxed atomic carries what fences before and after it order."""
    op, block = active.op, active.strand.block
    ordering = op.attrs.get("order", "relaxed")
    if ordering == "relaxed" and "fence" not in run.names:
        return
    scopes = _within(run, op.attrs.get("scope", "block"))
    for thread, address in zip(active.ids[order].tolist(), addresses[order].tolist()):
        me = np.array([thread])
        for scope in scopes:
            key = address, {"block": block, "device": run.device, "system": "all"}[scope]
            if found := run.world.published.get(key):
                if ordering in ("acquire", "acq_rel"):
                    block.clocks.acquire(me, found)
                else:
                    block.observed[thread, scope] = join(block.observed.get((thread, scope), {}), found)
            sent = block.clocks.release(me) if ordering in ("release", "acq_rel") else block.fenced.get((thread, scope))
            if sent:
                run.world.published[key] = join(found or {}, sent)


@means("atomic_global")
def _atomic_global(run: Run, op: Op) -> Action:
    """A vector is aligned as a whole, and each of its elements is updated atomically by itself."""
    dtype, width = op.operands[3].dtype, op.attrs["width"]
    tensor = named_tensor(run, op, dtype.bytes)
    if width > run.target.atomic_add_width(dtype):
        raise SimulationError("illegal", f"{run.target} has no atomic on {width} elements of {dtype}", op.location)

    def update(strand: Strand, base: Array, offsets: Array, mask: Array, *operands: Array) -> Array:
        if not (active := Active(op, strand, base + offsets, mask)):
            return np.zeros_like(operands[0])
        places, ranks = locate(tensor, active)
        tensor.check_writable(op)
        assert tensor.shadow is not None
        tensor.shadow.update(active.access, tensor.cells(ranks, width), tensor.name)
        if width > 1:
            elements = (base + offsets).repeat(width, 1) + np.tile(np.arange(width), offsets.shape[1])
            active = Active(op, strand, elements, mask.repeat(width, 1) if mask.shape[1] > 1 else mask)
            places = (places[:, None] + np.arange(width)).reshape(-1)
        order = _shuffled(run, active)
        _synchronise(run, active, tensor.low + places * tensor.itemsize, order)
        olds = _apply(run, active, tensor.runs(1), places, order, operands)
        return active.result(olds) if op.results else olds

    return update


@means("atomic_shared")
def _atomic_shared(run: Run, op: Op) -> Action:
    size = op.operands[2].dtype.bytes

    def update(strand: Strand, addresses: Array, mask: Array, *operands: Array) -> Array:
        if not (active := Active(op, strand, addresses, mask)):
            return np.zeros_like(operands[0])
        shared, order = strand.block.shared, _shuffled(run, active)
        shared.check_update(active.access, active.addresses, size)
        _synchronise(run, active, active.addresses, order)
        olds = _apply(run, active, shared.items(size), active.addresses // size, order, operands)
        return active.result(olds) if op.results else olds

    return update


@means("fence")
def _fence(run: Run, op: Op) -> Action:
    scopes = _within(run, op.attrs["scope"])

    def fence(strand: Strand) -> None:
        block = strand.block
        for thread in strand.ids.tolist():
            me = np.array([thread])
            for scope in scopes:
                if found := block.observed.pop((thread, scope), None):
                    block.clocks.acquire(me, found)
            block.fenced.update(dict.fromkeys([(thread, scope) for scope in scopes], block.clocks.release(me)))

    return fence


@means("clock")
def _clock(run: Run, op: Op) -> Action:
    return lambda strand: np.full((1, 1), run.world.nanoseconds, np.int64)
