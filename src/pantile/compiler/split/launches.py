"""Rewrites a traced program into the launches that `Schedule.split` asks for.

A cluster runs all the stages in one launch. Otherwise each stage is a launch, which computes again what it needs of
the earlier ones, taking their loops' results from the workspace. Writes outside the split loops are part 0's.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pantile.compiler.analysis.accumulators import Doubtful, number_of
from pantile.compiler.analysis.splitting import MOST_IN_CLUSTER, Nest, Split, analyse
from pantile.compiler.split import IN_WORKSPACE, PARTS
from pantile.compiler.split.partials import Partials
from pantile.compiler.split.slices import Group, Tail
from pantile.compiler.split.windows import Windows, whole
from pantile.ir import integers, limits
from pantile.ir.core import Block, Facts, Op, Type, Value
from pantile.ir.dead_code import lasts, remove_dead
from pantile.ir.dtypes import int32
from pantile.ir.errors import CompileError
from pantile.ir.ops.tile import identity
from pantile.ir.program import GridAxis, Program
from pantile.ir.rewrite import Rewriter
from pantile.ir.schedule import Schedule
from pantile.ir.verifier import verify
from pantile.targets import Target

MANY = 16
"""Above this many parts, the launches that combine them take another form."""

_CLUSTER_SLICE, _FEW_SLICE, _MANY_SLICE = 128, 1024, 64  # the elements that one block finishes
_PER_THREAD = 64


class Launch(NamedTuple):
    """A tile program and its schedule, which splits nothing."""

    program: Program
    schedule: Schedule


def launches(traced: Program, schedule: Schedule, target: Target) -> Iterator[Launch]:
    """In order. Raises CompileError if the schedule's dimension cannot be split."""
    ((dim, count),) = schedule.split.items()
    cluster = {name: size for name, size in schedule.cluster.items() if (name, size) != (dim, 1)}
    plain = replace(schedule, split={}, cluster=cluster)
    if count == 1:
        yield Launch(traced, plain)
        return
    split = _analysed(traced, dim, count)
    if _is_clustered(split, schedule, target):
        yield Launch(_Rewrite(split, count, None).run(), replace(plain, persistent=False))
        return
    for stage in range(len(split.reductions) + 1):
        program = _Rewrite(analyse(traced, dim) if stage else split, count, stage).run()
        yield Launch(program, _later_schedule(program, plain, count, target) if stage else plain)


def separate_launches(traced: Program, schedule: Schedule, target: Target) -> list[Launch]:
    """None for a cluster, which is launched with the kernel's own tensors and sizes."""
    ((dim, count),) = schedule.split.items()
    return (
        [] if _is_clustered(_analysed(traced, dim, count), schedule, target) else [*launches(traced, schedule, target)]
    )


def _analysed(traced: Program, dim: str, count: int) -> Split:
    if count > limits.PARTS:
        raise CompileError(
            f"Schedule: {count} parts of {dim!r} are more than the limit of {limits.PARTS}", traced.location
        )
    try:
        return analyse(traced, dim)
    except Doubtful as doubt:
        raise CompileError(f"Schedule: {dim!r} cannot be split: {doubt.reason}", doubt.location) from None


def _is_clustered(split: Split, schedule: Schedule, target: Target) -> bool:
    return max(schedule.split.values()) <= MOST_IN_CLUSTER and not schedule.cluster and split.summary(target).in_cluster


def _later_schedule(program: Program, first: Schedule, count: int, target: Target) -> Schedule:
    ops = list(program.body.walk())
    if any(op.attrs.get("pipelined") for op in ops):
        return replace(first, cluster={})
    threads = 256 if count > MANY else 128
    largest = max((value.type.count for op in ops for value in op.results), default=1)
    is_large = largest > _PER_THREAD * threads or any(op.name == "dot" for op in ops)
    warps = first.warps if is_large else threads // target.warp_size
    return Schedule(tile=first.tile, warps=warps, stages=1, loader=False, persistent=False, group=1)


def _detached(value: Value) -> Value:
    """Gives its op a new result in its place."""
    assert value.op is not None
    value.op.results[value.op.results.index(value)] = own = replace(value)
    return own


class _Rewrite:
    """Makes the launch of one stage, or with None that of a cluster."""

    def __init__(self, split: Split, count: int, stage: int | None) -> None:
        self.split, self.count, self.stage, self.program = split, count, stage, split.program
        self.program.tensors, self.program.dims = dict(self.program.tensors), dict(self.program.dims)
        self.b, self.many = Rewriter(self.program), count > MANY
        self.nests = [nest for nest in split.nests if self.runs(nest.op)]
        self.partials = {
            nest: Partials(self.b, nest, number, count if stage is None else None, self.many)
            for number, nest in enumerate(split.reductions[: None if stage is None else stage + 1])
        }
        self.finishes = stage in (None, len(split.reductions))

    def runs(self, op: Op) -> bool:
        return self.stage in (None, self.split.stages.get(op))

    def blocks_for(self, elements: int) -> int:
        if self.stage is None:
            return min(self.count, elements // _CLUSTER_SLICE)
        return elements // (_MANY_SLICE if self.many else _FEW_SLICE)

    def run(self) -> Program:
        b, split, program = self.b, self.split, self.program
        self.tail = Tail(split)
        sliced = self.finishes and (self.stage is None or not self.nests)
        groups = self.tail.groups(self.blocks_for) if sliced else []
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
            self.partials[nest].store(own, self.number)
        if combines and not is_last:
            self.combine(nest)

    def combine(self, nest: Nest) -> None:
        """The values that the rest of the kernel uses become those of all the parts."""
        items = [(place, whole(value)) for place, value in enumerate(nest.partials)]
        for (place, _), value in self.partials[nest].combine(items, self.windows).items():
            self.b.define("broadcast", [value], nest.partials[place])

    def finish(self, groups: list[Group]) -> None:
        b = self.b
        for group in groups:
            with b.when(b.apply("lt", self.number, group.blocks)):
                combined = {}
                for nest, partials in self.partials.items():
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
        if op in nest.loops:
            self.narrow(op)
        for loop in b.before_each(op.blocks[0], ["for"]) if op not in nest.loops else ():
            if loop in nest.loops:
                self.narrow(loop)
        b.keep(op)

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
