"""What a scheduled program takes of a multiprocessor."""

from __future__ import annotations

from collections.abc import Set

from pantile.compiler import allocation
from pantile.compiler.pipeline import stores
from pantile.ir.core import Block, Value
from pantile.ir.program import Program
from pantile.ir.rewrite import blocks, inputs
from pantile.targets import Target
from pantile.targets.occupancy import Footprint, occupancy


def footprint(scheduled: Program, target: Target) -> Footprint:
    launch, ops = scheduled.launch, list(scheduled.body.walk())
    assert launch is not None
    least = allocation.needed(scheduled.body)
    rings = {op.attrs["ring"] for op in ops if op.name == "async_copy" and op.attrs["ring"].pipelined}
    stage = sum(ring.tile.slot_bytes + 16 * (ring.has_producer and not ring.lead) for ring in rings)
    registers = peak_registers(scheduled.body)
    roles = [role for op in ops for role in op.attrs.get("roles", ())]
    taken = sum(role.threads * (role.registers or min(registers, 255)) for role in roles) // launch.threads
    resident = max(occupancy(target, launch.threads, taken, least).blocks, 1) if least <= target.shared_bytes else 0
    return Footprint(launch.threads, least, stage, stores.wanted_bytes(scheduled, target), registers, resident)


def peak_registers(block: Block, live: Set[Value] = frozenset()) -> int:
    """The most registers that a thread's tiles take between two ops, with those that are `live` after the block."""
    live = {x for x in (*live, *block.yields) if words(x)}
    peak = sum(map(words, live))
    for op in reversed(block.ops):
        live -= {*op.results}
        needed = inputs(op)
        for inner in op.blocks:
            needed -= {x for each in inner.walk() for x in each.results} | {x for b in blocks(inner) for x in b.params}
            repeats = op.name in ("for", "while")
            peak = max(peak, peak_registers(inner, live | (needed - {*op.operands} if repeats else set())))
        live |= {x for x in needed if words(x)}
        peak = max(peak, sum(map(words, live)))
    return peak


def words(x: Value) -> int:
    return 0 if x.type.storage or not x.shape else -(-x.type.layout.count * x.dtype.bytes // 4)
