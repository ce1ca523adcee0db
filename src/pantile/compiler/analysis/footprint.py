"""What a scheduled program takes of a multiprocessor."""

from __future__ import annotations

from collections import Counter
from itertools import accumulate, count

from pantile.compiler import allocation
from pantile.compiler.pipeline import stores
from pantile.ir.core import Block, Value
from pantile.ir.program import Program
from pantile.ir.scheduled import Boxes
from pantile.targets import Target
from pantile.targets.occupancy import Footprint, occupancy


def footprint(scheduled: Program, target: Target) -> Footprint:
    launch, ops = scheduled.launch, list(scheduled.body.walk())
    assert launch is not None
    least = allocation.needed(scheduled.body)
    rings = {op.attrs["ring"] for op in ops if op.name == "async_copy" and op.attrs["ring"].pipelined}
    stage = sum(ring.tile.slot_bytes + 16 * (isinstance(ring.copy, Boxes) and not ring.lead) for ring in rings)
    registers = peak_registers(scheduled.body)
    roles = [role for op in ops for role in op.attrs.get("roles", ())]
    taken = sum(role.threads * (role.registers or min(registers, 255)) for role in roles) // launch.threads
    blocks = max(occupancy(target, launch.threads, taken, least).blocks, 1) if least <= target.shared_bytes else 0
    return Footprint(launch.threads, least, stage, stores.wanted_bytes(scheduled, target), registers, blocks)


def peak_registers(body: Block) -> int:
    """The most registers that a thread's tiles take between two ops."""
    born: dict[Value, tuple[int, int]] = {}  # its position, and how many loops are around it
    dies: dict[Value, int] = {}
    clock = count()

    def visit(block: Block, loops: list[list[Value]]) -> None:
        """Each of `loops` collects the values from outside it, which live until it ends."""

        def use(values: list[Value]) -> None:
            now = next(clock)
            for value in values:
                dies[value] = now
                if len(loops) > born[value][1]:
                    loops[born[value][1]].append(value)

        born.update(dict.fromkeys(block.params, (next(clock), len(loops))))
        for op in block.ops:
            use(op.operands)
            outside: list[Value] = []
            for inner in op.blocks:
                visit(inner, [*loops, outside] if op.name in ("for", "while") else loops)
            use(outside)
            born.update(dict.fromkeys(op.results, (next(clock), len(loops))))
        use(block.yields)

    visit(body, [])
    changes: Counter[int] = Counter()
    for value, end in dies.items():
        if value.shape and not value.type.storage:
            words = -(-value.type.layout.count * value.dtype.bytes // 4)
            changes[born[value][0]] += words
            changes[end] -= words
    return max(accumulate(changes[position] for position in sorted(changes)), default=0)
