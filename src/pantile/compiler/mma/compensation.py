"""Keeps a loop of float32 dots as accurate as one dot, by Kahan's summation.

Each dot is summed apart and then added to the accumulator. What that addition rounds away, the residue, starts the
next dot's own sum, so it waits in registers that are there anyway.
"""

from __future__ import annotations

import math
from dataclasses import replace

from pantile.compiler.mma.emulation import MENDED_AT_ONCE, Emulation, Residue
from pantile.compiler.options import Options
from pantile.ir.core import Block, Op, Type, Value
from pantile.ir.dtypes import DType, bool_, float32, int32
from pantile.ir.ops.tile import is_exact
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, like, users

_LOOPS = ("for", "while")
_RUN = 64  # products, which FMAs sum before the five instructions of a compensated addition


def expand_float32_dots(program: Program, options: Options) -> bool:
    """Also emulates those that are to run on the tensor cores."""
    if not any(_kind(op) == "emulated" or (op.name in _LOOPS and _sums(op)) for op in program.body.walk()):
        return False
    _rewrite(Rewriter(program), program.body, {}, options)
    return True


def _kind(op: Op) -> str | None:
    if op.name not in ("dot", "batched_dot") or not is_exact(op):
        return None
    return "emulated" if "emulated" in op.attrs else "on FMAs"


def _rewrite(b: Rewriter, block: Block, residues: dict[Value, Residue], options: Options) -> None:
    """`residues` has those of the accumulators that this block only passes from one dot to the next."""
    links = {link for x in residues for end in block.yields for link in _chain(block, x, end) or ()}
    with b.rewriting(block) as ops:
        for op in ops:
            b.location = op.location
            if op.name in _LOOPS:
                _carry(b, op, residues, links, options)
            elif op.name == "if":
                _branch(b, op, residues, links, options)
            elif _kind(op) == "emulated":
                residue = Emulation(b, op, options).build(residues[op.operands[2]] if op.result in links else None)
                residues.update({op.result: residue} if residue else {})
            elif _kind(op) and op.result in links:
                residues[op.result] = _on_fmas(b, op, residues[op.operands[2]])
            else:
                b.keep(op)
                for inner in op.blocks:
                    _rewrite(b, inner, {}, options)


def _carry(b: Rewriter, loop: Op, residues: dict[Value, Residue], links: set[Value], options: Options) -> None:
    (body,), sums, inside = loop.blocks, _sums(loop), dict[Value, Residue]()
    params, step = _carried(loop)[0], body.params[0] if loop.name == "for" else None
    periods = {place: _period(body, place) if step else 1 for place in sums}
    for place, kind in sums.items():
        initial, param, result = loop.operands[1 + place], params[place], loop.results[place]
        first = residues[initial] if result in links else _start(b, param, kind)
        inside[param] = first._replace(tile=like(param), step=step, period=periods[place])
        residues[result] = Residue(Value(result.type, loop), first.stash)
        loop.operands.append(first.tile)
        body.params.append(inside[param].tile)
        loop.results.append(residues[result].tile)
    b.keep(loop)
    _rewrite(b, body, inside, options)
    body.yields += [inside[body.yields[place + (step is None)]].tile for place in sums]
    for place in (place for place in sums if periods[place] > 1):
        result, loop.results[place] = loop.results[place], Value(loop.results[place].type, loop)
        residues[result] = Residue(_added(b, loop.results[place], residues[result].tile, result)[1])


def _branch(b: Rewriter, branch: Op, residues: dict[Value, Residue], links: set[Value], options: Options) -> None:
    starts = {place: _branched(branch, place)[1] for place, x in enumerate(branch.results) if x in links}
    b.keep(branch)
    for block in branch.blocks:
        inside = {x: residues[x] for x in starts.values()}
        _rewrite(b, block, inside, options)
        block.yields += [inside[block.yields[place]].tile for place in starts]
    for place, start in starts.items():
        branch.results.append(Value(branch.results[place].type, branch))
        residues[branch.results[place]] = residues[start]._replace(tile=branch.results[-1])


def _carried(loop: Op) -> tuple[list[Value], list[Value]]:
    """What a step takes and gives, without its number and its condition."""
    (body,) = loop.blocks
    return (body.params[1:], body.yields) if loop.name == "for" else (body.params[:], body.yields[1:])


def _period(body: Block, place: int) -> int:
    """The steps that a sum may go without its last terms. If nothing else reads it, short dots on FMAs add up first."""
    param, last, used = body.params[1 + place], body.yields[place], users(body)
    if not (dot := last.op) or _kind(dot) != "on FMAs" or used[param] != [dot] or used[last] != [body]:
        return 1
    return max(_RUN // dot.operands[0].shape[-1], 1)


def _sums(loop: Op) -> dict[int, str]:
    """The places where a loop carries what only dots of one kind change, and that kind."""
    chains = (_chain(loop.blocks[0], param, end) for param, end in zip(*_carried(loop), strict=False))
    return {place: next(iter(chain.values())) for place, chain in enumerate(chains) if chain}


def _chain(block: Block, first: Value, last: Value) -> dict[Value, str] | None:
    """Each sum after `first` up to `last`, with the kind of its dots, if all are of one kind and one layout."""
    chain, start = _back_from(block, last)
    is_uniform = all(x.type.layout == first.type.layout for x in chain) and len(set(chain.values())) == 1
    return chain if start is first and is_uniform else None


def _back_from(block: Block, last: Value) -> tuple[dict[Value, str], Value]:
    """The sums in the block that lead to a value, and what the first of them adds to."""
    chain: dict[Value, str] = {}
    while (op := last.op) is not None and op in block.ops:
        place = op.results.index(last)
        if op.name == "if":
            kind, before = _branched(op, place)
        elif op.name in _LOOPS:
            kind, before = _sums(op).get(place), op.operands[1 + place]
        else:
            kind, before = (_kind(op), op.operands[2]) if len(op.operands) == 3 else (None, last)
        if not kind:
            break
        chain[last], last = kind, before
    return chain, last


def _branched(branch: Op, place: int) -> tuple[str | None, Value]:
    """The kind of the dots, if each side only adds such to one and the same sum, and that sum."""
    (first, start), (second, other) = (_back_from(block, block.yields[place]) for block in branch.blocks)
    kinds, layouts = {*first.values(), *second.values()}, {x.type.layout for x in (*first, *second, start)}
    return kinds.pop() if start is other and len(kinds) == len(layouts) == 1 else None, start


def _start(b: Rewriter, model: Value, kind: str) -> Residue:
    zeros = b.define("broadcast", [b.constant(0.0)], like(model)).result
    if kind != "emulated":
        return Residue(zeros)
    count = model.type.layout.count
    counts = tuple(min(count - start, MENDED_AT_ONCE) for start in range(0, count, MENDED_AT_ONCE))
    stash = Value(Type(int32)), *(Value(Type(float32)) for _ in counts)
    b.define("open_stash", [], *stash, counts=counts)
    return Residue(zeros, stash)


def _on_fmas(b: Rewriter, dot: Op, residue: Residue) -> Residue:
    (left, right, before), total = dot.operands, dot.result
    term = b.define(dot.name, [left, right, residue.tile], like(total), **dot.attrs, seeded=True).result
    if residue.period == 1:
        return Residue(_added(b, before, term, total)[1])
    assert residue.step is not None
    with b.inside(Block()) as due:
        due.yields = [*_added(b, before, term, like(total))]
    is_due = b.apply("eq", b.apply("mod", residue.step, residue.period), residue.period - 1)
    branch = b.define("if", [is_due], total, like(total))
    branch.blocks = [due, Block(yields=[before, term])]
    return Residue(branch.results[1])


def _added(b: Rewriter, before: Value, term: Value, total: Value) -> tuple[Value, Value]:
    """Defines `total`, and gives it with its residue. An infinite sum has none, which would be NaN."""

    def apply(name: str, *operands: Value, dtype: DType = float32) -> Value:
        return b.define(name, operands, Value(replace(total.type, dtype=dtype))).result

    b.define("add", [before, term], total)
    is_finite = apply("lt", apply("abs", total), b.constant(math.inf), dtype=bool_)
    return total, apply("where", is_finite, apply("add", apply("sub", before, total), term), b.constant(0.0))
