"""Spends spare shared memory on second buffers for the operands of asynchronous dots.

An operand that a loop writes there needs two barriers a step: before the write, until all have read the last tile, and
after it. With two buffers in turn the second is enough, since every warp has waited for a step's dots before it comes
to the next step's barrier.

An operand that a persistent block loads once in each program, as attention does its queries, holds the producer up
until the last program has let go of it. With two slots, the next program's loads start while this one ends.
"""

from __future__ import annotations

from pantile.compiler import allocation
from pantile.compiler.options import Options
from pantile.compiler.pipeline import stores
from pantile.compiler.pipeline.loops import loops
from pantile.compiler.pipeline.roles import consumer
from pantile.ir.core import Block, Facts, Op
from pantile.ir.program import Program
from pantile.ir.scheduled import Ring

_RESERVED = 1024  # bytes that each block takes beyond its own
_LEAST_STAGING = 16 << 10  # bytes through which stores still leave about as fast as whole tiles


def double_buffer_operands(program: Program, options: Options) -> bool:
    """It never costs a block its place on a multiprocessor."""
    bodies, target = [loop.body for loop in loops(program)], options.target
    writes = [op for body in bodies for op in body.ops if op.name == "write_shared" and _is_operand(op, body, program)]
    rings = _loaded_once(program) if options.schedule.persistent else []
    if not writes and not rings:
        return False
    staged = stores.wanted_bytes(program, target)
    blocks = 1 if consumer(program)[0].registers else target.shared_bytes // (allocation.taken(program.body) + staged)
    room, changed = target.shared_bytes // max(blocks, 1) - _RESERVED * (blocks > 1), False
    for op in writes:
        storage = op.result.type.storage
        assert storage is not None
        buffer = storage.buffer
        single, buffer.size = buffer.size, 2 * storage.tile.slot_bytes
        buffer.doubled = allocation.taken(program.body) + staged <= room
        buffer.size = buffer.size if buffer.doubled else single
        changed |= buffer.doubled
    staged = staged if writes else min(staged, _LEAST_STAGING)
    more = sum(ring.tile.slot_bytes + 16 for ring in rings)
    if rings and allocation.taken(program.body) + more + staged <= room:
        _add_slots(program, rings)
        changed = True
    return changed


def _is_operand(write: Op, body: Block, program: Program) -> bool:
    """Whether the dots of every step read what it writes, and nothing else does."""
    buffer, *others = allocation.buffers_of(write)
    readers = [op for op in program.body.walk() if op is not write and buffer in allocation.buffers_of(op)]
    names = {op.name if op in body.ops else None for op in readers}
    return not others and "async_dot" in names and names <= {"matrix_view", "async_dot", "dot_wait"}


def _loaded_once(program: Program) -> list[Ring]:
    advanced = dict.fromkeys(op.attrs["ring"] for op in consumer(program)[1].walk() if op.name == "advance")
    read = {buffer for op in program.body.walk() if op.name == "async_dot" for buffer in allocation.buffers_of(op)}
    alone = (ring for ring in advanced if not (ring.pipelined or ring.kept or ring.followed_bytes))
    return [ring for ring in alone if ring.stages == 1 and ring.storage.buffer in read]


def _add_slots(program: Program, rings: list[Ring]) -> None:
    for ring in rings:
        ring.storage.buffer.size, ring.mbarriers.size = 2 * ring.tile.slot_bytes, ring.mbarriers.size + 16
        ring.stages = 2
    for op in program.body.walk():
        if op.name == "advance" and op.attrs["ring"] in rings:
            op.results[0].facts = Facts(0, 1)
