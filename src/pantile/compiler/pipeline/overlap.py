"""Puts off a loop's last dot until the next step's first has started, as FlashAttention-3 does within a warpgroup.

When a step ends with `acc = dot(a, b, acc)` and starts with another dot, whatever lies between the two leaves the
tensor cores idle. Here the first step is peeled, and each later one starts its first dot, then the last dot of the
step before, and does its other work while that runs. The statements and their operands stay as they were.

Where all of a loop's dots only accumulate, what leaves the tensor cores idle is computing their left operands. They are
then all put off, and a step computes its operands while the dots of the step before run. Those are still waited for
within the step: ptxas reuses the operand registers of a wgmma that is in flight when its loop comes round.
"""

from __future__ import annotations

from collections.abc import Iterator

from pantile.compiler.analysis.dependence import Dependence
from pantile.compiler.analysis.views import Users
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
    if not _is_asked(options):
        return False
    for loop, first, last, loads in _candidates(program):
        _rotate(loop, first + 1, [last], loads)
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
        if len(_accumulating(loop, used)) == len(dots):
            continue  # no work waits for any of them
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


def can_overlap_operands(traced: Program) -> bool:
    """Whether a loop of a traced program computes an operand that `Schedule(overlap=True)` would make a step early."""
    if not any(op.name == "dot" and around for op, around in traced.body.nested()):
        return False
    accumulate_in_dots(program := clone(traced))
    return any(len(sides) == 1 for _, _, _, sides in _computing(program))


def overlap_operands(program: Program, options: Options) -> bool:
    if not _is_asked(options) or options.schedule.lockstep:
        return False
    changed = False
    for loop, dots, loads, sides in _computing(program):
        if sides == {0} and all(op.attrs["mma"].async_instruction for op in dots):
            for op in dots:
                op.attrs["copy_left"] = True
            _rotate(loop, 0, dots, loads)
            changed = True
    if changed:
        remove_dead(program.body)
    return changed


def _computing(program: Program) -> Iterator[tuple[Loop, list[Op], set[Value], set[int]]]:
    """Each loop whose dots only accumulate, with those, its early loads, and the sides on which it computes factors."""
    dependence, used = Dependence(program), users(program.body)
    for loop in loops(program):
        body, dots = loop.body, _accumulating(loop, used)
        if not dots or len(dots) < sum(op.name == "dot" for op in body.walk()):
            continue
        loads = {op.result for op in loop.early_loads(dependence)}
        factors = {x for op in dots for x in op.operands[:2]}
        computed = {x for x in factors if not _is_remade(x, body, loads)}
        rest = slice_for(body, [*computed, *(x for x in body.yields if x.op not in dots)])
        loaded_twice = any(op in rest for op in slice_for(body, factors - computed) if _has_tile(op))
        if computed and not loaded_twice and all(x.op in body.ops for x in computed):
            yield loop, dots, loads, {side for op in dots for side in (0, 1) if op.operands[side] in computed}


def _has_tile(op: Op) -> bool:
    return any(x.shape for x in op.results)


def _is_asked(options: Options) -> bool:
    return bool(options.schedule.overlap) and options.may_have_producer and options.target.has_async_mma


def _accumulating(loop: Loop, used: Users) -> list[Op]:
    """The dots whose results go only to the next step, and there only to the same dot."""
    places = zip(loop.body.params[1:], loop.body.yields, strict=True)
    alone = {x.op for param, x in places if used[x] == [loop.body] and used[param] == [x.op]}
    dots = [op for op in loop.body.ops if op.name == "dot" and op in alone]
    return [op for op in dots if op.operands[2:] and op.operands[2] in loop.body.params]


def _rotate(loop: Loop, leading: int, deferred: list[Op], loads: set[Value]) -> None:
    """Each step runs its `leading` ops, then the `deferred` dots of the step before, and then its other ops."""
    body, initial = loop.body, loop.op.operands[1:]
    places = [body.yields.index(op.result) for op in deferred]
    factors = list(dict.fromkeys(x for op in deferred for x in op.operands[:2]))
    remade = [x for x in factors if _is_remade(x, loop.body, loads)]
    kept = [x for x in factors if x not in remade]
    yields = [*(value.op.operands[2] if value.op and value.op in deferred else value for value in body.yields), *kept]
    rest = _postponed([op for op in body.ops[leading:] if op not in deferred], body.params[1 + places[-1]])
    # The dot reads its operands' registers until it is waited for, so their next values are made last.
    needed = {value for op in rest for value in inputs(op)}
    rest.sort(key=lambda op: any(value in kept and value not in needed for value in op.results))

    def finish(step: Value, state: list[Value]) -> list[Value]:
        mapping = dict(zip(kept, state[len(initial) :], strict=True))
        mapping.update({op.operands[2]: state[place] for op, place in zip(deferred, places, strict=True)})
        mapping.update(zip(remade, loop.at_step(b, remade, step), strict=True))
        b.keep(*clone_ops(deferred, mapping))
        return [mapping[op.result] for op in deferred]

    def run(step: Value, state: list[Value], before: Value | None) -> list[Value]:
        mapping = dict(zip(body.params, [step, *state], strict=False))
        b.keep(*clone_ops(body.ops[:leading], mapping))
        if before is not None:
            mapping.update(zip((body.params[1 + place] for place in places), finish(before, state), strict=True))
        b.keep(*clone_ops(rest, mapping))
        return [mapping.get(value, value) for value in yields]

    def rotated() -> list[Value]:
        state = run(b.constant(0, loop.count.dtype), initial, None)
        steps = b.apply("sub", loop.count, 1)
        state = b.loop(steps, state, lambda i, *values: run(b.apply("add", i, 1), list(values), i), **loop.op.attrs)
        for place, total in zip(places, finish(steps, state), strict=True):
            state[place] = total
        return state[: len(initial)]

    with loop.before() as b:
        results = b.branch(loop.has_steps(b), rotated, lambda: initial)
    for op in b.block.ops:
        if op.name == "if":
            op.attrs["pipelined"] = True  # the peeled steps use the loop's rings
    loop.outer.ops.remove(loop.op)
    substitute(loop.program.body, dict(zip(loop.op.results, results, strict=True)))


def _is_load(op: Op, loads: set[Value]) -> bool:
    only_moves = op.name in ("transpose", "reshape", "concatenate")
    return only_moves or all(value in loads or not value.shape for value in op.results)
