"""The register pipeline: loads each step's tiles during the step before, where no ring takes them."""

from __future__ import annotations

from pantile.compiler.analysis.dependence import Dependence
from pantile.compiler.options import Options
from pantile.compiler.pipeline.loops import Loop, loops
from pantile.ir.core import Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.program import Program
from pantile.ir.rewrite import substitute


def prefetch_to_registers(program: Program, options: Options) -> bool:
    plain = [loop for loop in loops(program) if options.stages > 1 and not loop.has_rings()]
    if not plain:
        return False
    dependence = Dependence(program)
    changed = False
    for loop in plain:
        if loads := loop.early_loads(dependence):
            prefetch(loop, [op.result for op in loads])
            changed = True
    remove_dead(program.body)
    return changed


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
