"""Loads each step's tiles into registers during the step before, where no ring buffer takes them."""

from __future__ import annotations

from collections.abc import Collection

from pantile.compiler.analysis.dependence import MEMORY, Dependence
from pantile.compiler.rewrite import blocks, clone_ops, lasts, slice_for, substitute
from pantile.ir.builder import Builder
from pantile.ir.core import Block, Op, Value
from pantile.ir.program import Program


def early_loads(loop: Op, program: Program, dependence: Dependence) -> list[Op]:
    """The loads of a pipelined loop that can be made for any step at any time."""
    if loop.name != "for" or not loop.attrs.get("pipelined"):
        return []
    (body,) = loop.blocks
    barred = {MEMORY, *body.params[1:]}
    loads = [op for op in body.ops if op.name == "load" and op.result.shape]

    def can_repeat(op: Op) -> bool:
        """A branch or a loop that gives an address is run again as a whole, with whatever else it does."""
        return not lasts(op) and not barred & dependence.of(op.results)

    return [op for op in loads if all(map(can_repeat, slice_for(body, op.results)))]


def at_step(b: Builder, body: Block, wanted: list[Value], step: Value) -> list[Value]:
    """Computes values of a loop's body again, for another step."""
    mapping = {body.params[0]: step}
    b.block.ops += clone_ops(slice_for(body, wanted), mapping)
    return [mapping.get(value, value) for value in wanted]


def apply(program: Program, taken: Collection[Op]) -> None:
    dependence = Dependence(program)
    for block in list(blocks(program.body)):
        for loop in list(block.ops):
            loads = early_loads(loop, program, dependence)
            if loads and not any(op in taken for op in loop.blocks[0].walk()):
                _rotate(program, block, loop, [op.result for op in loads])


def _rotate(program: Program, block: Block, loop: Op, tiles: list[Value]) -> None:
    (body,), count = loop.blocks, loop.operands[0]
    b = Builder(program)
    b.location = loop.location
    with b.inside(Block()) as before:
        first = b.branch(
            b.apply("gt", count, 0),
            lambda: at_step(b, body, tiles, b.constant(0, count.dtype)),
            lambda: [b.value("broadcast", [b.constant(0, tile.dtype)], tile.type) for tile in tiles],
        )
    with b.inside(Block()) as ahead:
        # The last step loads its own tiles again: a branch here would make the step wait for them.
        step = b.apply("minimum", b.apply("add", body.params[0], 1), b.apply("sub", count, 1))
        step.facts = body.params[0].facts if step.constant is None else step.facts
        following = at_step(b, body, tiles, step)
    params = [Value(tile.type, name=tile.name) for tile in tiles]
    substitute(body, dict(zip(tiles, params, strict=True)))
    body.ops[:0] = ahead.ops
    body.params += params
    body.yields += following
    loop.operands += first
    loop.results += [Value(tile.type, loop) for tile in tiles]
    position = block.ops.index(loop)
    block.ops[position:position] = before.ops
