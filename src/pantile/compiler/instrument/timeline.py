"""Makes a lowered program record what each of its warp roles is doing.

The ops are cut into spans, each of one kind of work on one line. A mark in front of a span reads the cycle counter,
and the first thread of each role stores it with the span's number. A mark has no branch and no barrier, touches only
its own thread's words of one extra tensor, and keeps one register: a cursor, which stops at the end of that tensor.

The tensor is `[rows, blocks, roles, 2]` uint32, and starts as zeros. After the rows that `HEADER` counts, each row is
a mark: cycles, and the span's number counted from 1. There is one row more than was asked for, to show an overflow.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from pantile.ir.builder import Builder
from pantile.ir.core import Block, Op, Type, Value
from pantile.ir.dtypes import int32, int64, uint32
from pantile.ir.errors import Location
from pantile.ir.ops import OPS, Effect
from pantile.ir.program import Program
from pantile.ir.rewrite import with_vectors
from pantile.targets import Target

TENSOR = "$timeline"
KINDS = ("copy", "wait", "product", "other")
STARTED, ENDED, LAST, HEADER = range(4)
"""The rows with a role's nanoseconds at its start and its end, and with its cycles at its end; and their count."""

_IDLE = 1 << 30  # the cursor of a thread that records nothing
_LEAST_WORK = 12  # registers that a line of arithmetic must make to be worth a mark
_GROUP_WARPS = 4
_GLOBAL = Effect.READ_GLOBAL | Effect.WRITE_GLOBAL
_SHARED = Effect.READ_SHARED | Effect.WRITE_SHARED
_MMAS = ("mma", "outer_add", "wgmma")
_WAITS = {
    "barrier": "a barrier",
    "cluster_barrier": "the cluster",
    "cluster_wait": "the cluster",
    "copy_wait": "copies",
    "tma_wait": "stores",
    "fence": "a fence",
}
_FREE = ("constant", "take", "repack", "bitcast")  # they only name registers


class Activity(NamedTuple):
    """What a span does: one of `KINDS`, a few words on it, and its line."""

    kind: str
    name: str
    location: Location | None


@dataclass(frozen=True)
class Instrumented:
    """A program with marks, and what is needed to read them."""

    program: Program
    roles: tuple[str, ...]
    activities: tuple[Activity, ...]
    shape: tuple[int, int, int, int]


def instrument(lowered: Program, target: Target, warps: int | None, blocks: int, events: int) -> Instrumented:
    """Records up to `events` spans for each role of the first `blocks` blocks.

    `warps` are consumers, and any others the producer, which a timeline's keys call computing and loading warps.
    For a kernel written at the thread level it is None: each warp is a role.
    """
    assert lowered.launch is not None
    threads, lanes = lowered.launch.threads, target.warp_size
    consumers, group = (threads, lanes) if warps is None else (warps * lanes, _GROUP_WARPS * lanes)
    roles = [_role(first, min(first + group, consumers), lanes, warps) for first in range(0, consumers, group)]
    roles += ["loading warp"] * (threads > consumers)
    shape = (HEADER + events + 1, blocks, len(roles), 2)
    if math.prod(shape) > _IDLE // 4:
        raise ValueError(f"a timeline of {blocks} blocks and {events} events would take over 1 GiB for {lowered.name}")
    program = with_vectors(lowered, {TENSOR: (uint32, math.prod(shape))})
    marker, ops = _Marker(program, shape), program.body.ops
    # Global memory is not ours until the kernel before has ended.
    first = max((i + 1 for i, op in enumerate(ops) if op.name == "pdl_wait"), default=0)
    program.body.ops = [*ops[:first], *marker.start(consumers, group), *marker.marked(ops[first:])]
    for block in _last_blocks(program.body) if threads > consumers else [program.body]:
        block.ops += marker.end()
    return Instrumented(program, tuple(roles), tuple(marker.numbers), shape)


def _last_blocks(body: Block) -> list[Block]:
    """Where the roles of a block with a producer end.

    That warp's other lanes must still exit at once. Otherwise ptxas cannot keep the first's values in uniform
    registers, and spills them.
    """
    if body.ops[-1].name != "if":
        return [body]
    consumers, producer = body.ops[-1].blocks
    if producer.ops[-1].name == "if" and producer.ops[-1].blocks[1].ops:  # another role follows it
        producer = producer.ops[-1].blocks[0]
    is_elected = producer.ops[-1].name == "if"  # and not a warpgroup that gathers rows
    return [consumers, producer.ops[-1].blocks[0] if is_elected else producer]


def _role(first: int, stop: int, lanes: int, warps: int | None) -> str:
    low, high = first // lanes, (stop - 1) // lanes
    return "computing " * (warps is not None) + (f"warp {low}" if low == high else f"warps {low}-{high}")


def _line(location: Location | None) -> Location | None:
    return location and Location(location.file, location.line, caller=_line(location.caller))


@dataclass
class _Run:
    """Neighbouring ops with one activity. Without one, they are too brief for a span, or hold several of their own."""

    ops: list[Op]
    activity: Activity | None
    work: int = 0
    nested: bool = False


class _Marker:
    def __init__(self, program: Program, shape: tuple[int, int, int, int]) -> None:
        self.program, self.b, self.blocks, self.roles = program, Builder(program), shape[1], shape[2]
        self.row, self.words = math.prod(shape[1:]), math.prod(shape)
        self.numbers: dict[Activity, int] = {}
        self.multiplying = {_line(op.location) for op in program.body.walk() if op.name in _MMAS}
        self.cursor: Value

    @contextmanager
    def _building(self, location: Location | None) -> Iterator[list[Op]]:
        self.b.location = location
        with self.b.inside(Block()) as block:
            yield block.ops

    def start(self, consumers: int, group: int) -> list[Op]:
        b = self.b
        with self._building(self.program.location) as ops:
            thread, block = (b.value(name, (), Type(int32)) for name in ("thread_id", "block_id"))
            loads = b.apply("eq", thread, consumers)
            leads = b.apply(
                "and", b.apply("eq", b.apply("and", thread, group - 1), 0), b.apply("lt", thread, consumers)
            )
            records = b.apply("and", b.apply("or", leads, loads), b.apply("lt", block, self.blocks))
            role = b.apply("where", loads, self.roles - 1, b.apply("shr", thread, group.bit_length() - 1))
            track = b.apply("add", b.apply("mul", b.apply("minimum", block, self.blocks), self.roles), role)
            column = b.apply("mul", track, 2)
            self._store(b.apply("add", column, STARTED * self.row), records, self._nanoseconds())
            cursor = b.apply("where", records, b.apply("add", column, HEADER * self.row), _IDLE)
            self.cursor = b.op("variable", [cursor], [Type(int32)]).result
        return [*ops, *self._mark(Activity("other", "other", self.program.location))]

    def end(self) -> list[Op]:
        b = self.b
        with self._building(self.program.location) as ops:
            last, ended, cursor = self._stamp(1), self._nanoseconds(), self._read()
            column, records = b.apply("mod", cursor, self.row), b.apply("lt", cursor, _IDLE)
            self._store(b.apply("add", column, LAST * self.row), records, last)
            self._store(b.apply("add", column, ENDED * self.row), records, ended)
        return ops

    def _mark(self, activity: Activity) -> list[Op]:
        b, number = self.b, self.numbers.setdefault(activity, len(self.numbers) + 1)
        with self._building(activity.location) as ops:
            stamp, cursor = self._stamp(number), self._read()
            room = b.apply("lt", cursor, self.words)
            self._store(cursor, room, stamp)
            b.op("write", [self.cursor, b.apply("where", room, b.apply("add", cursor, self.row), cursor)])
        return ops

    def _read(self) -> Value:
        return self.b.value("read", [self.cursor], Type(int32))

    def _stamp(self, number: int) -> Value:
        return self.b.take([self.b.value("cycles", (), Type(uint32)), self.b.constant(number, uint32)], (0, 1))

    def _nanoseconds(self) -> Value:
        return self.b.value("repack", [self.b.value("clock", (), Type(int64))], Type.of(uint32, 2))

    def _store(self, at: Value, mask: Value, pair: Value) -> None:
        place = [self.b.cast(at, int64), self.b.constant(0, int64), mask]
        self.b.op("store_global", [*place, pair], tensor=TENSOR, width=2, cache=None)

    def marked(self, ops: Sequence[Op]) -> list[Op]:
        """The ops with their marks. Brief ones count towards the next span, unless that is a wait."""
        done: list[Op] = []
        brief: list[Op] = []
        present = None
        for run in self._runs(ops):
            if run.nested:
                for block in run.ops[0].blocks:
                    block.ops = self.marked(block.ops)
                present = None
            elif run.activity is None or run.activity == present:
                brief += run.ops
                if run.activity is not None:
                    done, brief = done + brief, []
                continue
            else:
                present = run.activity
                if present.kind == "wait":
                    done, brief = done + brief, []
                done += self._mark(present)
            done += [*brief, *run.ops]
            brief = []
        return done + brief

    def _runs(self, ops: Sequence[Op]) -> list[_Run]:
        runs: list[_Run] = []
        for op in ops:
            run = self._control_flow(op) if op.blocks else _Run([op], self._activity(op), _work(op))
            last = runs[-1].activity if runs else None
            if last is not None and (run.activity == last or op.name in _FREE):
                runs[-1].ops.append(op)
                runs[-1].work += run.work
            else:
                runs.append(run)
        for run in runs:
            if run.activity is not None and run.activity.kind == "other" and run.work < _LEAST_WORK:
                run.activity = None
        return runs

    def _control_flow(self, op: Op) -> _Run:
        """A branch or a loop that does one thing is one span."""
        inside = [run for block in op.blocks for run in self._runs(block.ops)]
        activities = {run.activity for run in inside} - {None}
        if len(activities) > 1 or any(run.nested for run in inside):
            return _Run([op], None, nested=True)
        if not activities and op.name == "if":
            return _Run([op], None)
        return _Run([op], next(iter(activities), Activity("other", "other", _line(op.location))), _LEAST_WORK)

    def _activity(self, op: Op) -> Activity | None:
        effects, line = OPS[op.name].effects, _line(op.location)
        # A dot's line also reads its fragments, between instructions that a mark would hold apart.
        if op.name in _MMAS or (effects == Effect.READ_SHARED and line in self.multiplying):
            return Activity("product", "product", line)
        if op.name == "wgmma_wait":
            return Activity("product", "finish product", line)
        if op.name == "mbarrier_wait":
            if op.operands[1].constant is not None:  # it only keeps the wgmma wait that follows in its place
                return None
            return Activity("wait", f"wait for {op.attrs['buffer'].name.removesuffix('_barriers')}", line)
        if op.name in _WAITS:
            return Activity("wait", f"wait for {_WAITS[op.name]}", line)
        if effects & _GLOBAL:
            verb = "store" if Effect.WRITE_GLOBAL in effects else "load"
            return Activity("copy", f"{verb} {self.program.tensor_of(op)}", line)
        if effects & _SHARED:
            return Activity("copy", "copy through shared memory", line)
        return None if op.name in _FREE else Activity("other", "other", line)


def _work(op: Op) -> int:
    return 0 if op.name in _FREE else sum(result.type.count for result in op.results)
