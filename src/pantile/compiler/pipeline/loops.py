"""What every software pipeline does to a loop: work of another step, a prologue, an epilogue, and carried values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pantile.compiler.analysis.dependence import Dependence
from pantile.compiler.analysis.views import Users
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import lasts
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, blocks, clone_ops, inputs, slice_for


def loops(program: Program) -> list[Loop]:
    """Each `for`, outer ones first."""
    return [Loop(program, block, op) for block in blocks(program.body) for op in block.ops if op.name == "for"]


class Loop:
    """A `for` op that stands in the block `outer`."""

    def __init__(self, program: Program, outer: Block, op: Op) -> None:
        self.program, self.outer, self.op = program, outer, op
        self.body, self.count, self.index = op.blocks[0], op.operands[0], op.blocks[0].params[0]
        self._initial, self._results = op.operands[1:], list(op.results)
        self._first = self._last = op  # of the ops that the loop has become

    def early_loads(self, dependence: Dependence) -> list[Op]:
        """The loads of a `pt.steps` loop that can be made for any step at any time."""

        def can_repeat(op: Op) -> bool:
            """A branch or a loop that gives an address is run again as a whole, with whatever else it does."""
            writes = any(lasts(each.name) for each in Block(ops=[op]).walk())
            return not (writes or dependence.on_data & {*op.results} or inputs(op) & {*self.body.params[1:]})

        loads = [op for op in self.body.ops if op.name == "load" and op.result.shape and self.op.attrs.get("pipelined")]
        return [op for op in loads if all(map(can_repeat, slice_for(self.body, op.results)))]

    def has_rings(self) -> bool:
        return any("ring" in op.attrs for op in self.body.walk())

    def accumulators(self, used: Users) -> set[Value]:
        """The results of dots that the next step takes only as the accumulator of a dot of the same kind."""
        found = set()
        for param, result in zip(self.body.params[1:], self.body.yields, strict=True):
            dots = [op for op in (result.op, *used[param]) if isinstance(op, Op) and op.name == "dot"]
            if len(dots) == 2 and used[param] == dots[1:] and used[result] == [self.body]:
                alike = len({bool(op.attrs["mma"].async_instruction) for op in dots}) == 1
                if alike and dots[1].operands[2:] == [param] and all(op in self.body.ops for op in dots):
                    found.add(result)
        return found

    def at_step(self, b: Rewriter, wanted: Sequence[Value], step: Value) -> list[Value]:
        """Computes values of the body again, for another step."""
        mapping = {self.index: step}
        b.keep(*clone_ops(slice_for(self.body, wanted), mapping))
        return [mapping.get(value, value) for value in wanted]

    def clamp(self, b: Rewriter, step: Value) -> Value:
        """A step past the last takes the last one's addresses. A branch round its loads would make it wait for them."""
        return b.apply("minimum", step, b.apply("sub", self.count, 1))

    def has_steps(self, b: Rewriter) -> Value:
        return b.apply("gt", self.count, 0)

    @contextmanager
    def inserting(self, block: Block, position: int) -> Iterator[Rewriter]:
        b = Rewriter(self.program)
        b.location, b.block = self.op.location, Block()
        yield b
        block.ops[position:position] = b.block.ops

    @contextmanager
    def before(self) -> Iterator[Rewriter]:
        """Builds the prologue."""
        position = self.outer.ops.index(self.op)
        with self.inserting(self.outer, position) as b:
            yield b
        self._first = self.outer.ops[position] if self._first is self.op else self._first

    @contextmanager
    def after(self) -> Iterator[Rewriter]:
        """Builds the epilogue."""
        with self.inserting(self.outer, self.outer.ops.index(self.op) + 1) as b:
            yield b
        self._last = b.block.ops[-1] if self._last is self.op else self._last

    def carry(self, initial: Value) -> Value:
        """A new parameter of the body. It keeps its value until it is fed another."""
        param = Value(initial.type, name=initial.name)
        self.op.operands.append(initial)
        self.body.params.append(param)
        self.body.yields.append(param)
        self.op.results.append(Value(initial.type, self.op, name=initial.name))
        return param

    def feed(self, param: Value, value: Value) -> Value:
        """Makes `value` the next step's `param`, and gives what the last step leaves."""
        at = self.body.params.index(param) - 1
        self.body.yields[at] = value
        return self.op.results[at]

    def take_result(self, yielded: Value) -> tuple[Value, Value]:
        """The result that later ops use for a yielded value, which the epilogue must define, and the loop's new one."""
        at = self.body.yields.index(yielded)
        old = self.op.results[at]
        self.op.results[at] = Value(old.type, self.op, name=old.name)
        return old, self.op.results[at]

    def guard(self) -> None:
        """Runs the prologue, the loop and the epilogue only if there is a step."""
        start, stop = self.outer.ops.index(self._first), self.outer.ops.index(self._last) + 1
        ops = self.outer.ops[start:stop]
        with self.inserting(self.outer, stop) as b:
            if (condition := self.has_steps(b)).constant:
                return
            inner = {value: Value(value.type, value.op, value.facts, value.name) for value in self._results}
            for op in ops:
                op.results = [inner.get(value, value) for value in op.results]
            branch = b.define("if", [condition], *self._results)
            branch.blocks = [Block([], ops, [*inner.values()]), Block([], [], self._initial)]
        del self.outer.ops[start:stop]
