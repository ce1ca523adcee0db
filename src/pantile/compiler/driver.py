"""From a traced kernel to the thread-level program of one target."""

from __future__ import annotations

from pantile.ir.errors import CompileError
from pantile.ir.program import Program
from pantile.ir.schedule import Schedule
from pantile.targets import Feature, Target
from pantile.targets.occupancy import Footprint


def footprint(program: Program, schedule: Schedule, target: Target) -> Footprint:
    from pantile.compiler import plan
    from pantile.compiler.instrument import checking
    from pantile.compiler.lower import _roles
    from pantile.compiler.lower.allocation import buffers_of
    from pantile.compiler.lower.staging import Staging
    from pantile.targets.occupancy import occupancy

    made = plan.make(checking.for_chips(program), schedule, target)
    staging = Staging(made, 1 << 30)
    lowered = _roles(made, staging)
    assert lowered.launch is not None
    used = {buffer for op in lowered.body.walk() for buffer in buffers_of(op)}
    wanted = staging.buffer.size * (staging.buffer in used)
    stage = sum(ring.tile.slot_bytes + 16 for ring in set(made.rings.values()) if ring.stages == schedule.stages)
    stage += sum(stream.tile.slot_bytes for stream in made.streams.values())
    threads, least = lowered.launch.threads, lowered.launch.shared_bytes - wanted
    return Footprint(threads, least, stage, wanted, 0, occupancy(target, threads, 0, least).blocks)


def lower(program: Program, schedule: Schedule, target: Target) -> Program:
    """The program as `target` runs it. `schedule` is complete, and `program` was traced with its tiles."""
    from pantile.compiler import lower as lowering
    from pantile.compiler import plan
    from pantile.compiler.instrument import checking  # a cached call needs none of these
    from pantile.compiler.lower import contraction, pairing
    from pantile.compiler.lower.allocation import buffers_of

    program = checking.for_chips(program)
    if program.level == "thread":
        lowered = lowering.thread_program(program, schedule, target)
    else:
        lowered = lowering.tile_program(plan.make(program, schedule, target))
    if target.has(Feature.PAIRED_ARITHMETIC):
        pairing.apply(lowered)
    contraction.apply(lowered)
    assert lowered.launch is not None
    if lowered.launch.shared_bytes > target.shared_bytes:
        buffers = {buffer for op in lowered.body.walk() for buffer in buffers_of(op)}
        largest = ", ".join(f"{b.name} {b.size}" for b in sorted(buffers, key=lambda b: (-b.size, b.name))[:4])
        raise CompileError(
            f"{program.name} needs {lowered.launch.shared_bytes} bytes of shared memory and {target} has "
            f"{target.shared_bytes} ({largest}): use smaller tiles or fewer stages",
            program.location,
        )
    return lowered
