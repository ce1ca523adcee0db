"""Finds the dimensions whose loops several blocks can share, as in split-K.

Each loop that carries values ends a stage of the kernel: its parts meet there to combine their partials. Within a
stage nothing orders the parts, so no element may be written by one and touched by another.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from pantile.compiler.analysis.accumulators import Rule, recognise
from pantile.compiler.analysis.algebra import Doubtful, Use
from pantile.compiler.analysis.running import separate_totals
from pantile.compiler.analysis.steps import are_disjoint
from pantile.compiler.analysis.views import Users
from pantile.compiler.instrument import checking
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import lasts, remove_dead
from pantile.ir.flow import Flow, closure, controls
from pantile.ir.ops import OPS
from pantile.ir.program import Program
from pantile.ir.rewrite import blocks, clone, users
from pantile.targets import Feature, Target

MOST_IN_CLUSTER = 8

_WRITES = ("store", "atomic")
_COMMUTING = ("add", "max", "min", "and", "or", "xor")


class Splittable(NamedTuple):
    """What splitting a dimension takes.

    Attributes:
        in_cluster: Whether up to MOST_IN_CLUSTER parts can be one cluster, in one launch.
        launches: For any other number of parts: one more than there are loops that carry values. Large partials that
            one block needs whole take another.
        partials: The elements that each part of a program leaves to be combined.
        loops: How many loops are split.
        scans: Whether one of them reads its running totals, and so runs twice: first only to make those.
    """

    in_cluster: bool
    launches: int
    partials: int
    loops: int
    scans: bool = False


@dataclass(eq=False)
class Nest:
    """A loop to split, or one that only passes its carried values through the `loops` inside it that are split.

    Attributes:
        partials: Its results, each after any reduction of its own kind that is its only use.
        last: The op after which all of those exist.
        totals: The nest that makes the last values that this one carries, for which it has no rules of its own.
    """

    op: Op
    loops: list[Op]
    rules: list[Rule]
    uses: list[Use]
    partials: list[Value]
    last: Op
    totals: Nest | None = None


@dataclass(eq=False)
class Split:
    """A copy of a program, with what a rewrite needs to know of it.

    Attributes:
        home: The block in which the nests stand.
        tail: The ops that follow the last of them there, unless the block yields something.
        stages: For each op, how many nests that carry values end before it.
    """

    program: Program
    home: Block
    nests: list[Nest]
    tail: list[Op]
    stages: dict[Op, int]

    @property
    def reductions(self) -> list[Nest]:
        return [nest for nest in self.nests if nest.rules]

    def summary(self, target: Target) -> Splittable:
        partials = [value for nest in self.nests for value in nest.partials]
        fits = sum(x.type.count * x.dtype.bytes for x in partials) <= target.shared_bytes * 3 // 4
        in_cluster = bool(partials) and fits and target.has(Feature.CLUSTERS)
        elements, scans = sum(x.type.count for x in partials), any(nest.totals for nest in self.nests)
        return Splittable(in_cluster, len(self.reductions) + 1, elements, len(self.nests), scans)


def splittable(program: Program, target: Target) -> dict[str, Splittable]:
    """The dimensions of a traced program that can be split."""
    found = {}
    for dim in stepped(program) if target.dialect != "pallas" else ():
        try:
            found[dim] = analyse(program, dim).summary(target)
        except Doubtful:
            continue
    return found


def stepped(program: Program) -> list[str]:
    """The dimensions that loops walk."""
    names = (dimension_of(program, op) for op in program.body.walk()) if program.level == "tile" else ()
    return [*dict.fromkeys(filter(None, names))]


def dimension_of(program: Program, loop: Op) -> str | None:
    """A loop with a tile of a fixed size has no name of its own, so it takes that of the first dimension it indexes.

    A `range` is named for the first dimension whose size it counts by, unless `pt.steps` walks that too.
    """
    if loop.name != "for":
        return None
    if not loop.attrs.get("pipelined"):
        sources = closure(loop.operands[:1], lambda x: x.op.operands if x.op and OPS[x.op.name].elementwise else ())
        sizes = {x.op.attrs["dim"] for x in sources if x.op and x.op.name == "size"}
        sizes -= {dimension_of(program, op) for op in program.body.walk() if sizes and op.attrs.get("pipelined")}
        return next((dim for dim in program.dims if dim in sizes), None)
    if name := loop.attrs.get("dim"):
        return str(name)
    flow, index = Flow(loop.blocks[0]), loop.blocks[0].params[0]
    for op in (op for op in loop.blocks[0].walk() if "index" in op.attrs):
        for entry, start, dim in zip(op.attrs["index"], op.operands, program.tensors[op.attrs["tensor"]].dims):
            if entry.kind == "span" and index in flow.before([start]):
                return dim
    return None


def analyse(traced: Program, dim: str) -> Split:
    """Raises Doubtful if the dimension cannot be split."""
    if dim not in (names := stepped(traced)):
        others = f", only over {', '.join(names)}" if names else ""
        raise Doubtful(f"no loop without a `break` runs over it{others}", traced.location)
    program = clone(checking.for_chips(traced))
    remove_dead(program.body)
    loops: dict[Op, list[Op]] = defaultdict(list)
    for op, around in program.body.nested():
        if dimension_of(program, op) == dim and not any(
            outer in loops.get(top, ()) for outer in around for top in around
        ):
            loops[next(outer for outer in (*around, op) if outer.name != "if")].append(op)
    if not loops:
        raise Doubtful("nothing that the kernel writes depends on its loop", traced.location)
    home = next(block for block in blocks(program.body) if next(iter(loops)) in block.ops)
    for op in loops:
        if op not in home.ops:
            raise Doubtful("its loops stand in different branches", op.location)
    nests = [nest for op, inner in loops.items() for nest in _nests(program, home, op, inner)]
    ends = {[*Block(ops=[nest.last]).walk()][-1] for nest in nests if nest.rules}
    stages, stage = {}, 0
    for op in program.body.walk():
        stages[op] = stage
        stage += op in ends
    split = Split(program, home, nests, [] if home.yields else home.ops[home.ops.index(nests[-1].last) + 1 :], stages)
    _check_memory(split, users(program.body))
    return split


def _nests(program: Program, home: Block, op: Op, loops: list[Op]) -> list[Nest]:
    if op not in loops:
        _check_outer(op, loops)
    try:
        return [_nest(program, home, op, loops, None)]
    except Doubtful:
        if op not in loops or (first := separate_totals(program, home, op)) is None:
            raise
    totals = Nest(first, [first], *recognise(program, first), list(first.results), first)
    return [totals, _nest(program, home, op, loops, totals)]


def _nest(program: Program, home: Block, op: Op, loops: list[Op], totals: Nest | None) -> Nest:
    rules, uses = recognise(program, op, len(totals.rules) if totals else 0)
    partials, moved, used = op.results[: len(rules)], [], users(program.body)
    for place, rule in enumerate(rules):
        if rule.leader is None and all(other.leader != place for other in rules):
            moved += (chain := _reductions_after(partials[place], rule.kind, home, used))
            partials[place] = chain[-1].result if chain else partials[place]
    home.ops = [each for each in home.ops if each not in moved]
    position = home.ops.index(op) + 1
    home.ops[position:position] = moved
    return Nest(op, loops, rules, uses, partials, [op, *moved][-1], totals)


def _reductions_after(value: Value, kind: str, home: Block, used: Users) -> list[Op]:
    """Each part can make them before it is combined, which leaves less to combine."""
    chain: list[Op] = []
    while len(used[value]) == 1 and isinstance(user := used[value][0], Op) and user in home.ops:
        if not (user.name == "reshape" or (user.name == "reduce" and user.attrs["kind"] == kind)):
            break
        chain.append(user)
        value = user.result
    while chain and chain[-1].name != "reduce":
        chain.pop()
    return chain


def _check_outer(outer: Op, loops: Collection[Op]) -> None:
    """Every part runs all of it, so what it does beside the split loops must not count."""
    inside = {op for loop in loops for op in loop.blocks[0].walk()}
    beside = [op for op in Block(ops=[outer]).walk() if op not in inside]
    needed = Flow(Block(ops=[outer])).before(x for op in beside for x in (controls(op) if op.blocks else op.operands))
    results = {*outer.blocks[0].params[1:], *(result for loop in loops for result in loop.results)}
    if outer.name != "for" or needed & results or any(op.name in _WRITES for op in beside):
        raise Doubtful("its loop is inside another, which does more than pass the accumulators on", outer.location)


def commute(accesses: Collection[Op], used: Users) -> bool:
    """Whether all are atomics of one kind whose order cannot be told."""
    kinds = {op.attrs["kind"] if op.name == "atomic" and not used.get(op.result) else None for op in accesses}
    return len(kinds) == 1 and kinds <= {*_COMMUTING}


def _check_memory(split: Split, used: Users) -> None:
    nest_of = {op: nest for nest in split.nests for op in nest.op.blocks[0].walk()}
    tail = set(Block(ops=split.tail).walk())
    writes: dict[str, list[Op]] = defaultdict(list)
    for op in split.stages:
        if op.name in _WRITES:
            writes[op.attrs["tensor"]].append(op)
        elif lasts(op.name) and op.name != "check":
            raise Doubtful(f"every part would run this {op.name}", op.location)
        if op.name == "atomic" and (op.attrs["order"] != "relaxed" or (used[op.result] and op not in tail)):
            raise Doubtful("the kernel relies on the order of this atomic", op.location)
    accesses: dict[tuple[str, int], list[Op]] = defaultdict(list)
    for op, stage in split.stages.items():
        if (tensor := op.attrs.get("tensor")) in writes:
            accesses[tensor, stage].append(op)
            if op.name not in _WRITES and op not in nest_of and op not in tail:
                # Each launch loads it again, so no launch but the last may write it, and that one must have no parts.
                last = split.nests[-1]
                if not (last.rules and stage <= split.stages[last.op] and tail.issuperset(writes[tensor])):
                    raise Doubtful(f"every part would read {tensor} here, which the kernel also writes", op.location)
    for (tensor, _), ops in accesses.items():
        nest, *others = {nest_of.get(op) for op in ops}
        if not any(op.name in _WRITES for op in ops) or commute(ops, used) or (nest is None and not others):
            continue
        if nest is None or others or nest.loops != [nest.op] or not are_disjoint(nest.op, ops):
            write = next(op for op in ops if op.name in _WRITES)
            raise Doubtful(
                f"an element of {tensor} that one part writes here may be touched by another", write.location
            )
