"""Puts off a loop's last dot until the next step's first has started, as FlashAttention-3 does within a warpgroup.

When a step ends with `acc = dot(a, b, acc)` and starts with another dot, whatever lies between the two leaves the
tensor cores idle. Here the first step is peeled, and each later one starts its first dot, then the last dot of the
step before, and does its other work while that runs. The statements and their operands stay as they were.
"""

from __future__ import annotations

from collections.abc import Iterator

from pantile.compiler.analysis.dependence import Dependence
from pantile.compiler.options import Options
from pantile.compiler.pipeline.loops import Loop, loops
from pantile.compiler.tile.accumulation import accumulate_in_dots
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.ops import OPS
from pantile.ir.program import Program
from pantile.ir.rewrite import clone, clone_ops, inputs, slice_for, substitute, users


def can_overlap(traced: Program) -> bool:
    """Whether `Schedule(overlap=True)` changes a loop of a traced program, with no loaded tile to carry."""
    if sum(op.name == "dot" and bool(around) for op, around in traced.body.nested()) < 2:
        return False
    accumulate_in_dots(program := clone(traced))
    return any(_is_remade(last.operands[1], loop.body, loads) for loop, _, last, loads in _candidates(program))


def overlap_dots(program: Program, options: Options) -> bool:
    if not (options.schedule.overlap and options.may_have_producer and options.target.has_async_mma):
        return False
    for candidate in _candidates(program):
        _rotate(*candidate)
    remove_dead(program.body)
    return True


def _candidates(program: Program) -> Iterator[tuple[Loop, int, Op, set[Value]]]:
    """Each loop with the position of its first dot, its last dot, and the loads that the first does not need."""
    dependence, used = Dependence(program), users(program.body)
    for loop in loops(program):
        body, loads = loop.body, loop.early_loads(dependence)
        dots = [op for op in body.ops if op.name == "dot" and loads]
        if len(dots) < 2 or len(dots[-1].operands) < 3 or used[dots[-1].result] != [body]:
            continue
        place, first = body.yields.index(dots[-1].result), body.ops.index(dots[0])
        if not any(body.params[1 + place] in inputs(op) for op in body.ops[: first + 1]):
            yield loop, first, dots[-1], {op.result for op in loads if op not in slice_for(body, dots[0].results)}


def _is_remade(x: Value, body: Block, loads: set[Value]) -> bool:
    """An operand that is only a load is made again a step later. One that is computed is carried there."""
    ops = slice_for(body, [x])
    return bool(x.op) and all(_is_load(op, loads) and inputs(op).isdisjoint(body.params[1:]) for op in ops)


def _postponed(ops: list[Op], acc: Value) -> list[Op]:
    """The ops, with those that only scale the accumulator last: the first of them waits for the dot."""
    late, values = [], {acc}
    for op in ops:
        if not values.isdisjoint(inputs(op)):
            late.append(op)
            values.update(op.results)
    is_pure = not any(OPS[op.name].effects for op in late)
    return sorted(ops, key=lambda op: is_pure and op in late)


def _rotate(loop: Loop, first: int, last: Op, loads: set[Value]) -> None:
    body, initial = loop.body, loop.op.operands[1:]
    place = body.yields.index(last.result)
    remade = [x for x in last.operands[:2] if _is_remade(x, body, loads)]
    kept = [x for x in last.operands[:2] if x not in remade]
    yields = [*(last.operands[2] if value is last.result else value for value in body.yields), *kept]
    rest = _postponed([op for op in body.ops[first + 1 :] if op is not last], body.params[1 + place])
    # The dot reads its operands' registers until it is waited for, so their next values are made last.
    needed = {value for op in rest for value in inputs(op)}
    rest.sort(key=lambda op: any(value in kept and value not in needed for value in op.results))

    def finish(step: Value, acc: Value, operands: list[Value]) -> Value:
        mapping = {**dict(zip(kept, operands, strict=True)), last.operands[2]: acc}
        mapping.update(zip(remade, loop.at_step(b, remade, step), strict=True))
        b.keep(*clone_ops([last], mapping))
        return mapping[last.result]

    def run(step: Value, state: list[Value], before: Value | None) -> list[Value]:
        mapping = dict(zip(body.params, [step, *state], strict=False))
        b.keep(*clone_ops(body.ops[: first + 1], mapping))
        if before is not None:
            mapping[body.params[1 + place]] = finish(before, state[place], state[len(initial) :])
        b.keep(*clone_ops(rest, mapping))
        return [mapping.get(value, value) for value in yields]

    def rotated() -> list[Value]:
        state = run(b.constant(0, loop.count.dtype), initial, None)
        steps = b.apply("sub", loop.count, 1)
        state = b.loop(steps, state, lambda i, *values: run(b.apply("add", i, 1), list(values), i), **loop.op.attrs)
        state[place] = finish(steps, state[place], state[len(initial) :])
        return state[: len(initial)]

    with loop.before() as b:
        results = b.branch(loop.has_steps(b), rotated, lambda: initial)
    for op in b.block.ops:
        if op.name == "if":
            op.attrs["pipelined"] = True  # the peeled steps use the loop's rings
    loop.outer.ops.remove(loop.op)
    substitute(loop.program.body, dict(zip(loop.op.results, results, strict=True)))


def _is_load(op: Op, loads: set[Value]) -> bool:
    return op.name in ("transpose", "concatenate") or all(value in loads or not value.shape for value in op.results)
