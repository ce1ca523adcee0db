"""The register pipeline: loads each step's tiles during the step before, where no ring takes them."""

from __future__ import annotations

from pantile.compiler.analysis.dependence import Dependence
from pantile.compiler.analysis.views import untransposed
from pantile.compiler.options import Options
from pantile.compiler.pipeline.loops import Loop, loops
from pantile.ir.core import Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu, float16
from pantile.ir.program import Program
from pantile.ir.rewrite import substitute

_MOST_SCALES = 32  # of one load, for each thread


def prefetch_to_registers(program: Program, options: Options) -> bool:
    """Beside rings it takes only block scales, whose rows are too short for one, and which the MMA has to wait for."""
    scales = _scales(program, options)
    chosen = [loop for loop in loops(program) if not loop.has_rings() or scales.intersection(loop.body.ops)]
    if options.stages == 1 or not chosen:
        return False
    dependence = Dependence(program)
    changed = False
    for loop in chosen:
        if loads := [op for op in loop.early_loads(dependence) if op in scales or not loop.has_rings()]:
            prefetch(loop, [op.result for op in loads])
            changed = True
    remove_dead(program.body)
    return changed


def _scales(program: Program, options: Options) -> set[Op]:
    """The small loads of 8-bit floats, or of their bits, that no ring takes; and 16-bit vectors that cannot ride."""
    found = set()
    if options.schedule.lockstep and all(len(op.operands) == 2 for op in program.body.walk() if op.name == "dot"):
        loads = (op for op in program.body.walk() if op.name == "load" and "ring" not in op.attrs)
        found = {op for op in loads if len(op.result.shape) == 1 and op.result.dtype in (bfloat16, float16)}
    for op in program.body.walk():
        if op.name in ("load", "bitcast") and op.result.dtype in (float8_e8m0fnu, float8_e4m3fn):
            load = op if op.name == "load" else untransposed(op.operands[0])[0].op
            if load and load.name == "load" and "ring" not in load.attrs:
                found |= {load} if load.result.type.count <= _MOST_SCALES * options.threads else set()
    return found


def prefetch(loop: Loop, tiles: list[Value]) -> None:
    """Has each step make these tiles for the next."""
    if not tiles:
        return
    with loop.before() as b:
        first = b.branch(
            loop.has_steps(b),
            lambda: loop.at_step(b, tiles, b.constant(0, loop.count.dtype)),
            lambda: [b.value("broadcast", [b.constant(0, tile.dtype)], tile.type) for tile in tiles],
        )
    with loop.inserting(loop.body, 0) as b:
        step = loop.clamp(b, b.apply("add", loop.index, 1))
        step.facts = loop.index.facts if step.constant is None else step.facts
        following = loop.at_step(b, tiles, step)
    params = [loop.carry(value) for value in first]
    substitute(loop.body, dict(zip(tiles, params, strict=True)))
    for param, value in zip(params, following, strict=True):
        param.name = value.name
        loop.feed(param, value)
