"""Keeps reductions across threads out of loops.

Where a loop only adds to a value that it carries, or scales it, or only takes a max or a min with it, each thread
carries its own partial. A step then reduces within a thread's registers, with no shuffle or barrier, and the threads'
partials are combined once, after the loop.
"""

from __future__ import annotations

from pantile.compiler.analysis.softmax import keeps_order
from pantile.compiler.analysis.views import Users
from pantile.compiler.tile.partials import Partials, Reduction, term_places
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.flow import carried, closure, controls, passed_on
from pantile.ir.layout import Layout
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, blocks, users

_CHOICES = ("where", "mask", "reshape")
_LINEAR = {
    "add": ("add", "sub", "neg", "mul", "div", *_CHOICES),
    "maximum": ("maximum", *_CHOICES),
    "minimum": ("minimum", *_CHOICES),
}


def defer_reductions(program: Program, _: object = None) -> bool:
    changed = False
    for outer, loop in reducing_loops(program):
        used = users(program.body)
        for place in carried(loop):
            if _defer(program, outer, loop, place, used):
                remove_dead(program.body)
                used, changed = users(program.body), True
    return changed


def reducing_loops(program: Program) -> list[tuple[Block, Op]]:
    """Each loop that carries something and has a reduction, outer ones first, after the block that it stands in."""
    loops = [(block, op) for block in blocks(program.body) for op in block.ops if op.name in ("for", "while")]
    return [(block, op) for block, op in loops if op.results and any(x.name == "reduce" for x in op.blocks[0].walk())]


def _defer(program: Program, outer: Block, loop: Op, place: list[Value], used: Users) -> bool:
    result, param, *_ = place
    if result not in loop.results or result.dtype.is_narrow:
        return False
    inside = set(loop.blocks[0].walk())
    becomes = passed_on(inside)

    def readers(x: Value) -> list[Value]:
        return [*becomes[x], *(y for op in used[x] if isinstance(op, Op) and not op.blocks for y in op.results)]

    web = closure([param], readers)
    feeds = [each[3] for each in carried(loop) if each[0] is not result]
    if web.intersection([*feeds, *controls(*(op for op in (loop, *inside) if op.blocks))]):
        return False
    ops = {op for x in web for op in used[x] if isinstance(op, Op) and not op.blocks}
    kind = next((kind for kind in _LINEAR if all(_is_linear(op, kind, web) for op in ops)), None)
    if kind is None or not ops:
        return False
    terms = [op.operands[i] for op in ops for i in term_places(op)]
    terms += [x for op in inside if op.blocks for each in carried(op) if each[0] in web for x in each[1:]]
    order = {op: position for position, op in enumerate(loop.blocks[0].walk())}
    paths = [path for x in terms if x not in web for path in _paths(x, kind, result, inside, used)]
    if not paths:
        return False
    paths.sort(key=lambda path: (-path[0].x.type.count, order[path[0].op]))
    partials = Partials(Rewriter(program), paths[0][0].layout)
    paths = [path for path in paths if _is_alike(path[0].layout, partials.layout)]
    held = web.union(*(values for _, values in paths))
    total, parts = take_result(loop, result)
    for value in (*held, parts):
        partials.widen(value)
    held.add(parts)
    partials.rewrite(outer, held, dict.fromkeys(held, kind), {reduction.op: reduction for reduction, _ in paths})
    with partials.b.rewriting(outer) as old:
        partials.b.keep(*old[: old.index(loop) + 1])
        partials.b.location = paths[0][0].op.location
        partials.b.define("reshape", [partials.combined(parts, kind)], total)
        partials.b.keep(*old[old.index(loop) + 1 :])
    return True


def take_result(loop: Op, result: Value) -> tuple[Value, Value]:
    """The value that later ops use, which must be defined again, and the loop's new result."""
    at = loop.results.index(result)
    loop.results[at] = Value(result.type, loop, name=result.name)
    return result, loop.results[at]


def _is_alike(layout: Layout, other: Layout) -> bool:
    return layout.shape[-1] == other.shape[-1] and layout.reshape(other.shape) == other


def _is_linear(op: Op, kind: str, held: set[Value]) -> bool:
    """Whether an op may be applied to each partial of its `held` operands."""
    if op.name not in _LINEAR[kind] or (op.name == "reshape" and not keeps_order(op)):
        return False
    places = [i for i, x in enumerate(op.operands) if x in held]
    if op.name != "reshape" and any(op.operands[i].shape != op.result.shape for i in places):
        return False
    return places in {"mul": ([0], [1]), "div": ([0],)}.get(op.name, ()) or set(places) <= set(term_places(op))


def _paths(x: Value, kind: str, total: Value, inside: set[Op], used: Users) -> list[tuple[Reduction, list[Value]]]:
    """The reductions across threads that a term is made from, each with the values on the way, its alone."""
    op = x.op
    if op is None or op not in inside or op.blocks or len(used[x]) != 1 or x.type.count != total.type.count:
        return []
    if op.name == "reduce" and op.attrs["kind"] == kind:
        reduction = Reduction.ending_in(op)
        return [(reduction, [x])] if reduction.layout.shape[-1] > 1 else []
    found: list[tuple[Reduction, list[Value]]] = []
    for operand in op.operands if op.name in _LINEAR[kind] else ():
        if _is_linear(op, kind, {operand}) and not (found and op.name == "mul"):
            found += [(reduction, [*values, x]) for reduction, values in _paths(operand, kind, total, inside, used)]
    return found
