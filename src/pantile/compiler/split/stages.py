"""Rewrites a program into one launch of a split.

A cluster runs all the stages in one launch. Otherwise each stage is a launch, which computes again what it needs of
the earlier ones, taking their loops' results from the workspace. Writes outside the split loops are part 0's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from pantile.compiler.analysis.algebra import number_of
from pantile.compiler.analysis.splitting import Nest, Split
from pantile.compiler.split import IN_WORKSPACE, PARTS
from pantile.compiler.split.partials import Partials
from pantile.compiler.split.slices import Group, Piece, Tail
from pantile.compiler.split.windows import Cut, Windows, counts, pieces, whole
from pantile.ir import integers, limits
from pantile.ir.core import Block, Facts, Op, Type, Value
from pantile.ir.dead_code import lasts, remove_dead
from pantile.ir.dtypes import int32
from pantile.ir.ops.tile import identity
from pantile.ir.program import GridAxis, Program
from pantile.ir.rewrite import Rewriter
from pantile.ir.verifier import verify

MANY = 16
"""Above this many parts, the launches that combine them take another form."""

_CLUSTER_SLICE, _FEW_SLICE = 128, 1024  # the elements that one block finishes
_MANY_SLICES = (16, 64)  # the least and the most. A narrower slice takes more parts in a step
_ENOUGH = 128  # blocks


def sharers(count: int, elements: int) -> int:
    """How many blocks share so many elements in a launch of their own."""
    least, most = _MANY_SLICES
    return elements // (min(max(elements // _ENOUGH, least), most) if count > MANY else _FEW_SLICE)


def _detached(value: Value) -> Value:
    """Gives its op a new result in its place."""
    assert value.op is not None
    value.op.results[value.op.results.index(value)] = own = replace(value)
    return own


class Rewrite:
    """Makes the launch of one stage, or with None that of a cluster."""

    def __init__(self, split: Split, count: int, stage: int | None, folded: Collection[int] = ()) -> None:
        self.split, self.count, self.stage, self.program = split, count, stage, split.program
        self.program.tensors, self.program.dims = dict(self.program.tensors), dict(self.program.dims)
        self.b, self.many = Rewriter(self.program), count > MANY
        self.nests = [nest for nest in split.nests if self.runs(nest.op)]
        self.partials = {
            nest: Partials(self.b, nest, number, count if stage is None else None, self.many)
            for number, nest in enumerate(split.reductions[: None if stage is None else stage + 1])
        }
        self.folded = {
            nest: Partials(self.b, nest, number, None, self.many, folded=True)
            for number, nest in enumerate(split.reductions)
            if number in folded
        }
        self.finishes = stage in (None, len(split.reductions))

    def runs(self, op: Op) -> bool:
        return self.stage in (None, self.split.stages.get(op))

    def blocks_for(self, elements: int) -> int:
        if self.stage is None:
            return min(self.count, elements // _CLUSTER_SLICE)
        return sharers(self.count, elements)

    def groups(self) -> list[Group]:
        self.tail = Tail(self.split)
        return self.tail.groups(self.blocks_for) if self.finishes and (self.stage is None or not self.nests) else []

    def run(self) -> Program:
        b, program = self.b, self.program
        groups = self.groups()
        slices = max((group.blocks for group in groups), default=1)
        axis = self.grid_axis(slices)
        with b.rewriting(program.body) as ops:
            self.number = b.constant(0)
            if axis is not None:
                index = b.value("program_index", (), Type(program.index_dtype), axis=len(program.grid))
                last = int(axis.dim) - 1 if axis.dim.isdigit() else limits.PARTS - 1
                self.number = b.cast(integers.assume(index, 0, last), int32)
            self.windows = Windows(b, self.number)
            self.block(program.body, ops, groups)
        remove_dead(program.body)
        if axis is not None:
            self.add_axis(axis)
        self.trim_tensors()
        verify(program)
        return program

    def grid_axis(self, slices: int) -> GridAxis | None:
        if self.stage is None:
            return GridAxis(str(self.count), 1, cluster=self.count)
        if self.nests:
            self.program.dims[PARTS] = 1
            return GridAxis(PARTS, 1)
        return GridAxis(str(slices), 1) if slices > 1 else None

    def add_axis(self, axis: GridAxis) -> None:
        """Parts are the slowest axis, which leaves the order of the kernel's own. Slices are the fastest."""
        program = self.program
        program.dims.setdefault(axis.dim, int(axis.dim) if axis.dim.isdigit() else 1)
        if not self.nests:
            program.grid.append(axis)
            return
        program.grid.insert(0, axis)
        for op in (op for op in program.body.walk() if op.name == "program_index"):
            op.attrs["axis"] = (op.attrs["axis"] + 1) % len(program.grid)

    def trim_tensors(self) -> None:
        """A launch takes only the workspace that it uses, and may write only what it does write."""
        ops = [op for op in self.program.body.walk() if "tensor" in op.attrs]
        used, written = {op.attrs["tensor"] for op in ops}, {op.attrs["tensor"] for op in ops if lasts(op.name)}
        self.program.tensors = {
            name: replace(tensor, writable=name in written)
            for name, tensor in self.program.tensors.items()
            if name in used or not name.startswith(IN_WORKSPACE)
        }

    def block(self, block: Block, ops: list[Op], groups: list[Group]) -> None:
        """Builds the ops of a block outside the nests again, without the effects that are not this block's."""
        b, split = self.b, self.split
        starts, ends = {nest.op: nest for nest in split.nests}, {nest.last: nest for nest in split.reductions}
        tail = split.tail if block is split.home else []
        for op in ops[: len(ops) - len(tail)]:
            b.location = op.location
            if op in starts:
                self.nest(starts[op])
            elif op.name in ("store", "atomic") and self.runs(op):
                with b.when(b.apply("eq", self.number, 0)):
                    b.keep(op)
            elif not lasts(op.name) or self.runs(op):
                b.keep(op)
                for inner in op.blocks:
                    with b.rewriting(inner) as inside:
                        self.block(inner, inside, groups)
            if (nest := ends.get(op)) in self.partials and nest is not None:
                self.end(nest, combines=not (tail and nest is split.nests[-1]))
        if tail and self.finishes:
            self.finish(groups)

    def end(self, nest: Nest, combines: bool) -> None:
        """A launch that ends with this nest has no use for what follows it."""
        is_last = self.stage is not None and self.runs(nest.op)
        own = nest.partials if is_last else [*map(_detached, nest.partials)]
        if self.runs(nest.op):
            items = {(place, whole(value)): value for place, value in enumerate(own)}
            self.partials[nest].store(items, self.number, self.windows)
        if combines and not is_last:
            self.combine(nest)

    def combine(self, nest: Nest) -> None:
        """The values that the rest of the kernel uses become those of all the parts."""
        items = [(place, whole(value)) for place, value in enumerate(nest.partials)]
        for (place, _), value in (self.partials | self.folded)[nest].combine(items, self.windows).items():
            self.b.define("broadcast", [value], nest.partials[place])

    def finish(self, groups: list[Group]) -> None:
        b = self.b
        for group in groups:
            with b.when(b.apply("lt", self.number, group.blocks)):
                combined = {}
                for nest, partials in (self.partials | self.folded).items():
                    items = [(nest.partials.index(x), window) for x, window in group.partials if x in nest.partials]
                    for (place, window), value in partials.combine(items, self.windows).items() if items else ():
                        combined[nest.partials[place], window] = value
                self.tail.finish(group, b, self.windows, combined)
        if not groups:
            with b.when(b.apply("eq", self.number, 0)):
                if (last := self.split.nests[-1]).rules:
                    self.combine(last)
                b.keep(*self.split.tail)

    def nest(self, nest: Nest) -> None:
        """One that another launch runs leaves its initial values, of which nothing here makes use."""
        b, op = self.b, nest.op
        if not self.runs(op):
            for result, initial in zip(op.results, op.operands[1:], strict=True):
                b.define("broadcast", [initial], result)
            return
        for i, rule in enumerate(nest.rules, 1):
            if rule.kind == "add" and number_of(op.operands[i]) != 0:
                op.operands[i] = b.apply("where", b.apply("eq", self.number, 0), op.operands[i], 0)
        self.guard_exponents(nest)
        if nest.totals is not None:
            self.start_from_totals(op, nest.totals)
        if op in nest.loops:
            self.narrow(op)
        for loop in b.before_each(op.blocks[0], ["for"]) if op not in nest.loops else ():
            if loop in nest.loops:
                self.narrow(loop)
        b.keep(op)

    def start_from_totals(self, loop: Op, totals: Nest) -> None:
        """Each part but the first takes up the running values where the parts before it leave them."""
        b, items = self.b, [(place, whole(value)) for place, value in enumerate(totals.partials)]
        before = self.partials[totals].combine(items, self.windows, b.apply("maximum", self.number, 1))
        for i, item in enumerate(items, len(loop.operands) - len(items)):
            loop.operands[i] = b.apply("where", b.apply("eq", self.number, 0), loop.operands[i], before[item])

    def guard_exponents(self, nest: Nest) -> None:
        """A part may meet only -inf at first, though the whole loop would not, and `-inf - -inf` is NaN."""
        b, body = self.b, nest.op.blocks[0]
        for op in b.before_each(body, {use.op.name for use in nest.uses}):
            for use in (use for use in nest.uses if use.op is op):
                new = op.operands[use.position]
                empty = identity(nest.rules[use.place].kind, new.dtype)
                if number_of(nest.op.operands[1 + use.place]) in (None, empty):
                    op.operands[use.position] = b.apply("where", b.apply("eq", new, empty), 0.0, new)

    def narrow(self, loop: Op) -> None:
        """Each part takes a run of the steps. The lengths of the runs differ by at most 1."""
        b, (body,) = self.b, loop.blocks
        count = b.apply("maximum", loop.operands[0], 0)
        parts = b.constant(self.count) if self.stage is None else integers.assume(b.size(PARTS), 1)
        part, parts, most = b.cast(self.number, count.dtype), b.cast(parts, count.dtype), integers.facts(count).high
        each = b.apply("floordiv", count, parts)
        longer = integers.assume(b.apply("sub", count, b.apply("mul", each, parts)), 0, most)
        first = integers.assume(b.apply("add", b.apply("mul", part, each), b.apply("minimum", part, longer)), 0, most)
        extra = b.cast(b.apply("lt", part, longer), count.dtype)
        loop.operands[0] = integers.assume(b.apply("add", each, extra), 0, most)
        index, body.params[0] = body.params[0], Value(count.type, facts=Facts(0, max(most - 1, 0)))
        with b.rewriting(body) as ops:
            b.define("add", [first, body.params[0]], index)
            b.keep(*ops)


class Fold(Rewrite):
    """Makes the launch that only combines the partials of the stage before, a slice in each block."""

    def __init__(self, split: Split, count: int, stage: int, folded: Collection[int]) -> None:
        super().__init__(split, count, stage, folded)
        self.own, self.nests, self.finishes = split.reductions[stage - 1], [], False
        self.result = Partials(self.b, self.own, stage - 1, None, self.many, folded=True)

    def runs(self, op: Op) -> bool:
        return False

    def groups(self) -> list[Group]:
        found: dict[int, list[Piece]] = defaultdict(list)
        for value in self.own.partials:
            window: list[Cut | None] = []
            for size in value.shape:
                stride = pieces(tuple(window))
                count = next(iter(counts(size, self.blocks_for(value.type.count) // stride)), 1)
                window.append(Cut(size // count, stride, count) if count > 1 else None)
            found[pieces(tuple(window))].append((value, tuple(window)))
        self.slices = [Group(blocks, {}, partials) for blocks, partials in found.items()]
        return self.slices

    def end(self, nest: Nest, combines: bool) -> None:
        if nest is not self.own:
            super().end(nest, combines)
            return
        for group in self.slices:
            with self.b.when(self.b.apply("lt", self.number, group.blocks)):
                items = [(nest.partials.index(value), window) for value, window in group.partials]
                combined = self.partials[nest].combine(items, self.windows)
                self.result.store({item: combined[item] for item in items}, self.b.constant(0), self.windows)
