"""Skips a mask, by a branch, in the steps of a loop where it would change nothing.

A mask is a `where` on comparisons of indices, the addition or multiplication by one, or the compiler's own for padding.
Masks that follow each other share one branch. A branch, unlike a second copy of the loop, leaves rings, overlap and
ping-pong as they are.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pantile.compiler.analysis.softmax import made_by, number
from pantile.compiler.analysis.views import Users, rematerialisable
from pantile.compiler.options import Options
from pantile.compiler.tile.bounds import Bounds
from pantile.compiler.tile.masks import extents
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import lasts, remove_dead
from pantile.ir.dtypes import bool_
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, inputs, users

LEAST = 16
"""Elements in a thread from which a branch pays."""


@dataclass(frozen=True)
class Link:
    """An op whose result is x, if `test` is true."""

    op: Op
    x: Value
    test: Value


def skip_masks(program: Program, options: Options) -> bool:
    def is_large(op: Op) -> bool:
        return op.name == "where" and op.result.dtype.is_float and op.result.type.count >= LEAST * options.threads

    blocks = [block for block in steps(program.body) if any(is_large(op) or _converts_mask(op) for op in block.ops)]
    if not blocks:
        return False
    used, free, changed = users(program.body), rematerialisable(program), False
    for block in blocks:
        links = find_links(program, block, options)
        taken = {op for op in links if op.result in free}
        for first in links.values():
            chain = [] if first.op in taken else [first, *following(first.op.result, links, used)]
            taken.update(link.op for link in chain)
            if any(link.op.name not in ("mask", "if") for link in chain):
                skip(program, block, chain)
                changed = True
    remove_dead(program.body)
    return changed


def steps(block: Block, repeats: bool = False) -> Iterator[Block]:
    """The blocks that run in the steps of loops, but for those that a branch of the kernel's own skips as a mask."""
    if repeats:
        yield block
    for op in block.ops:
        for inner in op.blocks if _passed_by(op) is None else ():
            yield from steps(inner, repeats or op.name != "if" or bool(op.attrs.get("pipelined")))


def find_links(program: Program, block: Block, options: Options) -> dict[Op, Link]:
    """Builds a test in front of each op of a block that may change nothing."""
    b, found = Rewriter(program), {}
    with b.rewriting(block) as ops:
        bounds = Bounds(b)
        for op in ops:
            b.location = op.location
            if len(op.results) == 1 and op.result.dtype.is_float and op.result.type.count >= LEAST * options.threads:
                for x, test in _tests(op, bounds):
                    if x.shape == op.result.shape and test.constant is not False and op not in found:
                        found[op] = Link(op, x, test)
            b.keep(op)
    return found


def following(value: Value, links: dict[Op, Link], used: Users) -> list[Link]:
    """The links that take a value one after the other, each being the only reader of what it takes."""
    for link in links.values():
        inside = [link.op, *link.op.blocks, *(op for block in link.op.blocks for op in block.walk())]
        if link.x is value and all(user in inside for user in used[value]):
            return [link, *following(link.op.result, links, used)]
    return []


def skip(program: Program, block: Block, chain: list[Link]) -> Value:
    """Moves a chain of links into a branch, where the last stood. Gives the condition on which they are skipped."""
    b, ops, last = Rewriter(program), [link.op for link in chain], chain[-1].op
    result, test = last.result, chain[0].test
    last.results = [Value(result.type, last, name=result.name)]
    with b.rewriting(block) as old:
        b.keep(*(op for op in old[: old.index(last)] if op not in ops))
        b.location = last.location
        for link in chain[1:]:
            test = b.apply("and", test, link.test)
        b.define("if", [test], result).blocks = [Block([], [], [chain[0].x]), Block([], ops, [last.result])]
        b.keep(*old[old.index(last) + 1 :])
    return test


def _converts_mask(op: Op) -> bool:
    return op.name == "cast" and op.operands[0].dtype is bool_ and op.result.dtype.is_float


def _passed_by(op: Op) -> int | None:
    """The side of a branch that does nothing but give back a tile that the other side changes."""
    if op.name != "if" or len(op.results) != 1 or any(lasts(x.name) or x.name == "dot" for x in Block(ops=[op]).walk()):
        return None
    for side, (own, other) in enumerate((op.blocks, op.blocks[::-1])):
        if not own.ops and any(own.yields[0] in inputs(inner) for inner in other.ops):
            return side
    return None


def _tests(op: Op, bounds: Bounds) -> Iterator[tuple[Value, Value]]:
    """Values that an op's result may equal, each with a test that it does."""
    b = bounds.b
    if op.name == "where":
        for x, truth in zip(op.operands[1:], (True, False), strict=True):
            if number(x) is None:
                yield x, bounds.all_are(op.operands[0], truth)
    elif op.name == "mask":
        test = b.constant(True)
        for axis, extent in extents(op).items():
            test = b.apply("and", test, b.apply("ge", extent, op.result.shape[axis]))
        yield op.operands[0], test
    elif op.name in ("add", "mul"):
        for x, other in (op.operands, op.operands[::-1]):
            if op.name == "mul" or _is_product(x):
                yield x, _all_equal(other, float(op.name == "mul"), bounds)
    elif (side := _passed_by(op)) is not None:
        yield op.blocks[side].yields[0], bounds.all_are(op.operands[0], side == 0)


def _is_product(x: Value) -> bool:
    """Whether x comes from a dot, whose zeros have either sign. Adding 0.0 to any other -0.0 must give 0.0."""
    while op := made_by(x, "mul", "div", "add", "sub", "where"):
        x = max(op.operands[op.name == "where" :], key=lambda each: each.type.count)
    return made_by(x, "dot") is not None


def _all_equal(x: Value, neutral: float, bounds: Bounds) -> Value:
    if x.op and _converts_mask(x.op):
        return bounds.all_are(x.op.operands[0], neutral == 1)
    if choice := made_by(x, "where"):
        for chosen, truth in zip(choice.operands[1:], (True, False), strict=True):
            if number(chosen) == neutral:
                return bounds.all_are(choice.operands[0], truth)
    return bounds.b.constant(False)
