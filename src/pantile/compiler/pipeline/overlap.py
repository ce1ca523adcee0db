"""Puts off a loop's last product until the next step's first has started.

When a step ends with `acc = dot(a, b, acc)` and starts with another product, whatever lies between the two leaves the
tensor cores idle. Here the first step is peeled, and each later one starts its first product, then the last product of
the step before, and does its other work while that runs. The statements and their operands stay as they were.
"""

from __future__ import annotations

from pantile.compiler.analysis.dependence import Dependence
from pantile.compiler.pipeline.prefetch import at_step, early_loads
from pantile.compiler.rewrite import blocks, clone_ops, inputs, slice_for, substitute, users
from pantile.ir.builder import Builder
from pantile.ir.core import Block, Op, Value
from pantile.ir.program import Program


def apply(program: Program) -> None:
    dependence, used = Dependence(program), users(program.body)
    for block in list(blocks(program.body)):
        for loop in list(block.ops):
            loads = early_loads(loop, program, dependence)
            dots = [op for op in loop.blocks[0].ops if op.name == "dot"] if loads else []
            if len(dots) < 2 or len(dots[-1].operands) < 3 or used[dots[-1].result] != loop.blocks:
                continue
            (body,) = loop.blocks
            place = body.yields.index(dots[-1].result)
            first = body.ops.index(dots[0])
            if not any(body.params[1 + place] in inputs(op) for op in body.ops[: first + 1]):
                late = {op.result for op in loads if op not in slice_for(body, dots[0].results)}
                _rotate(program, block, loop, first, dots[-1], late)


def _rotate(program: Program, block: Block, loop: Op, first: int, last: Op, loads: set[Value]) -> None:
    (body,), (count, *initial) = loop.blocks, loop.operands
    place = body.yields.index(last.result)
    # An operand that is only a load is made again a step later. One that is computed is carried there.
    remade = [x for x in last.operands[:2] if all(_is_load(op, loads) for op in slice_for(body, [x])) and x.op]
    remade = [x for x in remade if not any(p in inputs(op) for op in slice_for(body, [x]) for p in body.params[1:])]
    kept = [x for x in last.operands[:2] if x not in remade]
    yields = [*(last.operands[2] if value is last.result else value for value in body.yields), *kept]
    rest = [op for op in body.ops[first + 1 :] if op is not last]
    # The product reads its operands' registers until it is waited for, so their next values are made last.
    needed = {value for op in rest for value in inputs(op)}
    rest.sort(key=lambda op: any(value in kept and value not in needed for value in op.results))
    b = Builder(program)
    b.location = loop.location

    def finish(step: Value, acc: Value, operands: list[Value]) -> Value:
        mapping = {**dict(zip(kept, operands, strict=True)), last.operands[2]: acc}
        mapping.update(zip(remade, at_step(b, body, remade, step), strict=True))
        b.block.ops += clone_ops([last], mapping)
        return mapping[last.result]

    def run(step: Value, state: list[Value], before: Value | None) -> list[Value]:
        mapping = dict(zip(body.params, [step, *state], strict=False))
        b.block.ops += clone_ops(body.ops[: first + 1], mapping)
        if before is not None:
            mapping[body.params[1 + place]] = finish(before, state[place], state[len(initial) :])
        b.block.ops += clone_ops(rest, mapping)
        return [mapping.get(value, value) for value in yields]

    def rotated() -> list[Value]:
        state = run(b.constant(0, count.dtype), initial, None)
        steps = b.apply("sub", count, 1)
        state = b.loop(steps, state, lambda i, *values: run(b.apply("add", i, 1), list(values), i), **loop.attrs)
        state[place] = finish(steps, state[place], state[len(initial) :])
        return state[: len(initial)]

    with b.inside(Block()) as replacement:
        results = b.branch(b.apply("gt", count, 0), rotated, lambda: initial)
    for op in replacement.ops:
        if op.name == "if":
            op.attrs["pipelined"] = True  # the peeled steps use the loop's rings
    position = block.ops.index(loop)
    block.ops[position : position + 1] = replacement.ops
    substitute(program.body, dict(zip(loop.results, results, strict=True)))


def _is_load(op: Op, loads: set[Value]) -> bool:
    return op.name in ("transpose", "concatenate") or all(value in loads or not value.shape for value in op.results)
