"""Makes dots asynchronous where their instruction is, and waits for each at the first use of its result.

Dots finish in order. Feeding a result to the next dot's accumulator is no use of it. The release of a ring slot sinks
below the wait for the last dot that reads it. Other releases need a fence, so they are gathered until a long op. The
fence waits for the dots that are running. It is not needed once a dot has taken what was read, which has then arrived.

Where a loop's dots only feed accumulators, and read nothing that the next step overwrites, a step waits for the dots
of the step before instead of its own. The tensor cores then always have work queued.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from pantile.compiler.analysis.views import rematerialisable
from pantile.compiler.options import Options
from pantile.compiler.pipeline.loops import Loop, loops
from pantile.compiler.pipeline.roles import consumer
from pantile.ir.core import Block, Facts, Op, Value
from pantile.ir.flow import closure
from pantile.ir.ops import OPS
from pantile.ir.program import Buffer, Program
from pantile.ir.rewrite import Rewriter, inputs, like, users
from pantile.ir.scheduled import WARPGROUP, Ring
from pantile.ir.scheduled.protocols import slot_of

_KEEPING = ("broadcast", "mask", "reshape", "transpose", "reinterpret")
_LONG = ("reduce", "thread_reduce", "store")


@dataclass
class _Running:
    """`result` is what later ops call the dot's result, or None once another has taken it as its accumulator."""

    dot: Op
    result: Value | None
    reads: list[Value]
    releases: list[Value] = field(default_factory=list)


def insert_mma_waits(program: Program, options: Options) -> bool:
    if not any(op.name == "advance" or _is_async(op) for op in program.body.walk()):
        return False
    waits = _Pass(program, options)
    waits.block(consumer(program)[1])
    for loop in waits.lagging.values():
        loop.guard()  # the path with no step must join after the last wait, or ptxas serialises the dots
    return True


def _is_async(op: Op | None) -> bool:
    return op is not None and op.name in ("dot", "async_dot") and op.attrs["mma"].async_instruction is not None


def _ring(slot: Value) -> Ring:
    assert slot.op is not None
    ring: Ring = slot.op.attrs["ring"]
    return ring


def _rides(x: Value) -> bool:
    """Whether cp.async wrote a tile into the slot of a TMA ring. Reading it needs no fence."""
    return bool(x.op and x.op.name == "slot_tile" and x.op.attrs["ring"].rides)


def _elementwise_sources(x: Value) -> list[Value]:
    """The tiles of which every element goes into this one."""
    passes_all = x.op and x.op.name != "where" and (OPS[x.op.name].elementwise or x.op.name in _KEEPING)
    return [each for each in x.op.operands if each.shape] if x.op and passes_all else []


def _buffers(running: list[_Running]) -> tuple[Buffer, ...]:
    return tuple(dict.fromkeys(x.type.storage.buffer for each in running for x in each.dot.operands if x.type.storage))


def _replaced_operands(body: Block, ops: list[Op]) -> Iterator[tuple[Op, Op]]:
    """Each op that makes the next value of a carried left operand, with the dot that reads this one from registers.

    The two share those registers, so the dot must end first, or ptxas serialises every dot of the kernel.
    """
    following = dict(zip(reversed(body.params), reversed(body.yields), strict=False))
    for dot in filter(_is_async, ops):
        if not dot.attrs.get("copy_left") and (value := following.get(dot.operands[0])):
            while value.op and value.op.name in ("convert_layout", "mask"):  # these may leave it where it is
                value = value.op.operands[0]
            if value.op:
                yield value.op, dot


class _Queue:
    """The dots that one block has started and not waited for, and the slots that it has yet to release."""

    def __init__(self, b: Rewriter, pins: bool) -> None:
        self.b, self.pins = b, pins
        self.running: list[_Running] = []
        self.unread: list[Value] = []
        self.reads: dict[Value, set[Op]] = defaultdict(set)  # of each slot, by threads, that may still be queued
        self.busy = False  # whether other work has come since the last dot or wait

    def finish(self, count: int | None = None) -> None:
        """Waits for the first `count` dots, or all."""
        if not (done := self.running[:count]):
            return
        del self.running[:count]
        pinned = [{"pinned_by": _ring(slot)} for each in done for slot in each.reads if self.busy and self.pins]
        results = {each.dot.result: each.result for each in done if each.result}
        attrs = {"pending": len(self.running), "buffers": _buffers(done), **next(iter(pinned), {})}
        self.b.define("dot_wait", [*results], *results.values(), **attrs)
        self.busy = False
        self.release([slot for each in done for slot in each.releases])

    def need(self, *values: Value) -> None:
        self.finish(max((i + 1 for i, each in enumerate(self.running) if each.result in values), default=0))

    def release(self, slots: list[Value]) -> None:
        if slots:
            arrived = all(slot in self.reads and not self.reads[slot] for slot in slots)
            fenced = any(_ring(slot).read_by_threads for slot in slots)
            attrs = {"arrived": True} if arrived and fenced else {}
            self.b.define("release", slots, rings=tuple(map(_ring, slots)), **attrs)

    def defer(self, slot: Value) -> None:
        readers = [each for each in self.running if slot in each.reads]
        (readers[-1].releases if readers else self.unread).append(slot)

    def flush(self) -> None:
        slots, self.unread = self.unread, []
        self.release(slots)

    def note_reads(self, op: Op) -> None:
        """An asynchronous dot cannot start before every element of its left operand's sources is in registers."""
        for slot in filter(None, (slot_of(x) for x in inputs(op) if not _rides(x))):
            self.reads[slot].update([] if op.name == "matrix_view" or _is_async(op) else [op])
        if _is_async(op):
            sources = closure([op.operands[0]], _elementwise_sources)
            for reads in self.reads.values():
                reads -= {x.op for x in sources if x.op and x.op.name == "read_shared"}

    def held(self, ring: Ring) -> int:
        return sum(_ring(slot) is ring for each in self.running for slot in each.releases)

    def make_room(self, ring: Ring) -> None:
        """Makes sure that the producer has a free slot for the load that comes now."""
        if any(_ring(slot) is ring for slot in self.unread):
            self.flush()
        while self.held(ring) >= ring.stages:
            self.finish(1)


class _Pass:
    def __init__(self, program: Program, options: Options) -> None:
        self.has_groups = options.threads > WARPGROUP
        self.b, self.used, self.free = Rewriter(program), users(program.body), rematerialisable(program)
        self.accumulators = {
            loop: found
            for loop in loops(program)
            if (found := {x for x in loop.accumulators(self.used) if _is_async(x.op)})
            and not any(op.name == "commit" for op in loop.body.ops)
        }
        self.lagging = {loop.body: loop for loop in self.accumulators}
        self.advances = Counter(op.attrs["ring"] for op in consumer(program)[1].walk() if op.name == "advance")

    def pins(self, block: Block) -> bool:
        """Whether waits stay below the work before them. Not after a softmax, if another warpgroup has dots to run.

        ptxas then mixes what follows the wait into the exponentials, whose unit is the slowest.
        """
        scores = {op.result.shape for op in block.ops if _is_async(op)}
        return not (self.has_groups and any(op.name == "exp2" and op.result.shape in scores for op in block.ops))

    def block(self, block: Block) -> None:
        b, queue, was_long = self.b, _Queue(self.b, self.pins(block)), False
        with b.rewriting(block) as ops:
            before = self.earlier_operands(ops)
            lefts = [op.operands[0] for op in ops if _is_async(op)]
            feeds_from_registers = block in self.lagging and any(not x.type.storage for x in lefts)
            for maker, dot in _replaced_operands(block, ops):
                before[maker] = [*before.get(maker, ()), dot.result]
            for op in ops:
                if op.name == "release":
                    queue.defer(*op.operands)
                    continue
                if was_long:
                    queue.flush()
                b.location = op.location
                for value in before.get(op, ()):
                    queue.need(value)
                self.op(op, queue)
                queue.note_reads(op)
                was_long = op.name in _LONG or (op.name == "dot" and op.attrs["mma"].instruction)
                was_long = was_long and not feeds_from_registers
            if was_long:
                queue.flush()
            if block in self.lagging:
                self.wait_a_step_later(self.lagging[block], queue)
                if feeds_from_registers:
                    queue.flush()  # the step is only waiting
            for value in block.yields:
                queue.need(value)
            queue.finish()
            queue.flush()

    def earlier_operands(self, ops: list[Op]) -> dict[Op, list[Value]]:
        """Operands are got in order. For an op that only prepares one, these come before it."""
        found: dict[Op, list[Value]] = {}
        preparing: set[Op] = set()

        def makers(values: list[Value]) -> list[Op]:
            return [x.op for x in values if x.op and x.op in preparing]

        for op in ops:
            if op.name == "convert_layout" or (self.free.intersection(op.results) and op.name != "slot_tile"):
                preparing.add(op)
                continue
            for i, operand in enumerate(op.operands if preparing else ()):
                for each in closure(makers([operand]), lambda op: makers(op.operands)):
                    found.setdefault(each, op.operands[:i])
            preparing.clear()
        return found

    def op(self, op: Op, queue: _Queue) -> None:
        if _is_async(op):
            self.start(op, queue)
            return
        if op.name == "advance":
            queue.make_room(op.attrs["ring"])
        elif op.blocks:
            if queue.running or queue.unread:
                if self.needs_rest(op):
                    queue.finish()
                    queue.flush()
                queue.need(*inputs(op))
        else:
            for value in op.operands:
                queue.need(value)
        self.b.keep(op)
        for inner in op.blocks:
            self.block(inner)
        queue.busy |= self.is_work(op)

    def is_work(self, op: Op) -> bool:
        if op.blocks or op.name in ("store", "atomic", "write_shared"):
            return True
        is_tile_op = op.results and any(value.shape for value in (*op.operands, *op.results))
        return bool(is_tile_op) and op.name not in ("dot", "convert_layout") and op.results[0] not in self.free

    def needs_rest(self, op: Op) -> bool:
        """Whether dots must end before some control flow. They may run past a branch with rings that are its own."""
        inside = [inner for block in op.blocks for inner in block.walk()]
        rings = Counter(inner.attrs["ring"] for inner in inside if inner.name == "advance")
        shared = [ring for ring, count in rings.items() if op.name != "if" or count < self.advances[ring]]
        return bool(shared) or any(inner.name == "dot" for inner in inside)

    def start(self, op: Op, queue: _Queue) -> None:
        queue.need(op.operands[0])
        for acc in op.operands[2:]:
            before = next((each for each in queue.running if each.result is acc), None)
            if before and len(self.used[acc]) == 1:
                op.operands[2], before.result = before.dot.result, None
            else:
                queue.need(acc)
        read = [x.op.operands[0] if x.op and x.op.name == "read_shared" else x for x in op.operands[:2]]
        dot = self.b.define("async_dot", op.operands, like(op.result), **op.attrs)
        queue.running.append(_Running(dot, op.result, [*filter(None, map(slot_of, read))]))
        queue.busy = False

    def wait_a_step_later(self, loop: Loop, queue: _Queue) -> None:
        """Leaves a step's dots running if it can. Their slots are carried to the next step, and released there."""
        b, running, inside = self.b, queue.running, list(loop.body.walk())
        slots = [slot for each in running for slot in each.releases]
        rings = tuple(map(_ring, slots))
        loads = Counter(op.attrs["ring"] for op in inside if op.name == "advance")
        repeated = {op.attrs.get("ring") for op, around in loop.body.nested() if any(x.name != "if" for x in around)}
        if (
            not running
            or repeated.intersection(rings)  # an inner loop could come round to a slot that is still held
            or any(op.name == "write_shared" for op in inside)
            or any(queue.held(ring) + loads[ring] > ring.stages for ring in rings)
            or any(not each.dot.operands[0].type.storage for each in running)
            or any(each.result not in (None, *self.accumulators[loop]) for each in running)
        ):
            return
        queue.running = []
        with loop.before() as before:
            earlier = [loop.carry(before.constant(0)) for _ in slots]
        last = [loop.feed(param, slot) for param, slot in zip(earlier, slots, strict=True)]
        for value in (*earlier, *last):
            value.facts = Facts(0, max(ring.stages for ring in loads) - 1)
        b.define("dot_wait", [], pending=len(running), buffers=())
        if slots:
            with b.when(b.apply("gt", loop.index, 0)):
                b.define("release", earlier, rings=rings)
        started = {each.result: each.dot.result for each in running}
        results = dict(loop.take_result(x) for x in loop.body.yields if x in started)
        loop.body.yields = [started.get(x, x) for x in loop.body.yields]
        with loop.after() as after:
            after.define("dot_wait", [*results.values()], *results, pending=0, buffers=_buffers(running))
            if slots:
                after.define("release", last, rings=rings)
