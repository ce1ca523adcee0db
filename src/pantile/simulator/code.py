"""Turns a program into straight segments of closures, joined by jumps.

Flat code lets a strand split where its threads part, and lets the parts wait on each other, wherever they are.
Each value has a slot in a strand's list. What depends only on the arguments and the thread's index is worked out
here, once for the launch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pantile.ir.core import Block, Op, Value
from pantile.ir.flow import closure, passed_on
from pantile.ir.ops import OPS, Effect
from pantile.simulator.arrays import Array
from pantile.simulator.errors import SimulationError
from pantile.simulator.ops.table import MEANINGS, WAITING, Gate
from pantile.simulator.state import InFlight, Run, Strand, interleave

Step = Callable[[Strand], None]
_MOST_STEPS = 100_000  # of one `while`


@dataclass
class Segment:
    """Waits at `gate`, runs `steps`, then goes to `target`; or to `otherwise`, where `condition` is false."""

    target: int
    gate: Gate | None = None
    op: Op | None = None  # of the gate
    operands: Sequence[int] = ()  # of the gate
    steps: list[Step] = field(default_factory=list)
    condition: int | None = None
    otherwise: int = 0
    spin: Op | None = None  # the `while` that this ends, if that polls memory


class Code:
    def __init__(self, run: Run) -> None:
        self.segments = [Segment(1)]
        self.values: list[Any] = []  # what a new strand starts with
        self._run = run
        self._slots: dict[Value, int] = {}
        self._known: dict[Value, Array] = {}
        self._born: dict[int, int] = {}  # the segment that sets each slot, if it is not set from the start
        self._last: dict[int, int] = {}
        self._live: dict[int, list[int]] = {}
        self._uses: list[int] = []
        self._steps = self.segments[0].steps
        self._flying = _may_be_in_flight(run.ops)
        self._block(run.program.body)

    def live(self, place: int) -> list[int]:
        """The slots that a strand must take along when it splits or joins at the start of a segment."""
        if place not in self._live:
            self._live[place] = [slot for slot, born in self._born.items() if born < place <= self._last.get(slot, 0)]
        return self._live[place]

    @property
    def _place(self) -> int:
        return len(self.segments) - 1

    def _begin(self) -> Segment:
        self.segments.append(Segment(len(self.segments) + 1))
        self._steps = self.segments[-1].steps
        return self.segments[-1]

    def _define(self, value: Value | None = None, fixed: Array | None = None) -> int:
        slot = len(self.values)
        self.values.append(fixed)
        if fixed is None:
            self._born[slot] = self._place
        if value is not None:
            self._slots[value] = slot
        return slot

    def _use(self, values: Sequence[Value]) -> list[int]:
        slots = [self._slots[value] for value in values]
        self._keep(slots)
        return slots

    def _keep(self, slots: list[int]) -> None:
        self._uses += slots
        self._last.update(dict.fromkeys(slots, len(self.segments) - 1))

    def _block(self, block: Block) -> None:
        for op in block.ops:
            for position, value in enumerate(op.operands):
                if value in self._flying and not _passes_in_flight(op, position):
                    self._steps.append(_landed(op, *self._use([value])))
            if op.name in ("for", "while"):
                self._loop(op)
            elif op.name == "if" and any(each.name in _PARTING for inner in op.blocks for each in inner.walk()):
                self._branch(op)
            elif op.name == "if":
                self._select(op)
            elif op.name == "write":
                target, source = self._use(op.operands)
                self._steps.append(_move([target], [source]))
            elif op.name in ("variable", "read"):
                self._steps.append(_move([self._define(op.result)], self._use(op.operands)))
            elif op.name == "local_array":
                undefined = np.full((1, op.result.type.count), np.nan, op.result.dtype.numpy)
                self._steps.append(_move([self._define(op.result)], [self._define(None, undefined)]))
            else:
                self._simple(op)

    def _simple(self, op: Op) -> None:
        if op.name not in MEANINGS:
            raise SimulationError("unsupported", f"{op.name} is not an op of a lowered program", op.location)
        stages = MEANINGS[op.name](self._run, op)
        pure = OPS[op.name].effects == Effect.NONE and op.name != "block_id"
        if pure and all(value in self._known for value in op.operands):
            assert callable(stages)
            self._fix(op.result, stages(None, *(self._known[value] for value in op.operands)))
            return
        stages = [stages] if callable(stages) else stages
        for stage in stages:
            if isinstance(stage, Gate):
                segment = self._begin()
                segment.gate, segment.op, segment.operands = stage, op, self._use(op.operands)
            else:
                results = [self._define(value) for value in op.results] if stage is stages[-1] else []
                self._steps.append(_call(stage, self._use(op.operands), results))

    def _fix(self, value: Value, table: Array) -> None:
        self._known[value] = table
        if len(table) == 1:
            self._define(value, table)
            return
        slot = self._define(value)

        def look_up(strand: Strand) -> None:
            strand.values[slot] = table[strand.rows]

        self._steps.append(look_up)

    def _select(self, op: Op) -> None:
        """An `if` in which nothing waits runs within its segment, one side after the other."""
        outer, first, mark = self._steps, len(self.values), len(self._uses)
        sides = []
        for block in op.blocks:
            self._steps = []
            self._block(block)
            sides.append((self._steps, self._use(block.yields)))
        self._steps = outer
        free = [slot for slot in set(self._uses[mark:]) if slot < first and slot in self._born]
        written = {self._slots[each.operands[0]] for b in op.blocks for each in b.walk() if each.name == "write"}
        variables = [slot for slot in written if slot < first]
        (condition,), results = self._use(op.operands), [self._define(value) for value in op.results]

        def select(strand: Strand) -> None:
            taken = strand.values[condition]
            count = int(np.count_nonzero(taken))
            if count in (0, len(taken)):
                steps, yields = sides[count == 0]
                for step in steps:
                    step(strand)
                for result, slot in zip(results, yields):
                    strand.values[result] = strand.values[slot]
                return
            parts = []
            for (steps, yields), rows in zip(sides, (taken, ~taken)):
                if steps or results or variables:
                    parts.append((part := strand.part(rows, free, strand.place), yields + variables))
                    for step in steps:
                        step(part)
            if results or variables:
                order = np.concatenate([part.threads for part, _ in parts]).argsort()
                for index, slot in enumerate(results + variables):
                    values = [part.values[slots[index]] for part, slots in parts]
                    strand.values[slot] = interleave(values, [count, strand.count - count], order)

        self._steps.append(select)

    def _branch(self, op: Op) -> None:
        head = self.segments[-1]
        (head.condition,) = self._use(op.operands)
        ends = []
        for block in op.blocks:
            head.otherwise = len(self.segments)
            self._begin()
            self._block(block)
            ends.append((self.segments[-1], self._use(block.yields)))
        results = [self._define(value) for value in op.results]
        for end, yields in ends:
            end.steps.append(_move(results, yields))
            end.target = len(self.segments)
        self._begin()

    def _loop(self, op: Op) -> None:
        (body,), head, counted = op.blocks, self.segments[-1], op.name == "for"
        first, *initial = self._use(op.operands)
        counter, go = self._define(body.params[0] if counted else None), self._define()
        carried = [self._define(value) for value in body.params[counted:]]
        self._slots.update(zip(op.results, carried))
        zero = np.zeros((1, 1), op.operands[0].dtype.numpy if counted else np.int32)
        one = zero + 1

        def start(strand: Strand) -> None:
            values = strand.values
            values[counter], values[go] = zero, values[first] > 0

        head.steps += [_move(carried, initial), start]
        inner, mark, top = len(self.values), len(self._uses), len(self.segments)
        self._begin()
        self._block(body)
        yields = self._use(body.yields)
        self._keep([slot for slot in set(self._uses[mark:]) if slot < inner] + [first, counter, *carried])

        def advance(strand: Strand) -> None:
            values = strand.values
            values[counter] = values[counter] + one
            values[go] = values[counter] < values[first] if counted else values[yields[0]]
            if not counted and values[counter].item(0) > _MOST_STEPS:
                raise SimulationError("deadlock", f"a while loop is still going after {_MOST_STEPS} steps", op.location)

        tail = self.segments[-1]
        # A `for` may yield its index and a `while` a carried condition: each is read before it is replaced.
        tail.steps += [_move(carried, yields), advance] if counted else [advance, _move(carried, yields[1:])]
        if not counted and any(each.name.startswith("atomic_") for each in body.walk()):
            tail.spin = op
        for segment in (head, tail):
            segment.condition, segment.target, segment.otherwise = go, top, len(self.segments)
        self._begin()


_PARTING = WAITING | {"for", "while"}


def _move(targets: list[int], sources: list[int]) -> Step:
    def move(strand: Strand) -> None:
        values = strand.values
        for target, value in zip(targets, [values[source] for source in sources]):
            values[target] = value

    return move


def _call(action: Callable[..., Any], operands: list[int], results: list[int]) -> Step:
    """An action gives its one result bare, and several as a sequence."""
    result, a, b = results[0] if results else 0, operands[0] if operands else 0, operands[-1] if operands else 0

    def unary(strand: Strand) -> None:
        strand.values[result] = action(strand, strand.values[a])

    def binary(strand: Strand) -> None:
        values = strand.values
        values[result] = action(strand, values[a], values[b])

    def general(strand: Strand) -> None:
        values = strand.values
        given = action(strand, *[values[slot] for slot in operands])
        for slot, value in zip(results, given if len(results) > 1 else [given]):
            values[slot] = value

    return {(1, 1): unary, (2, 1): binary}.get((len(operands), len(results)), general)


def _passes_in_flight(op: Op, position: int) -> bool:
    return op.name in ("for", "while", "wgmma_wait") or (op.name == "wgmma" and position == 2)


def _may_be_in_flight(ops: list[Op]) -> set[Value]:
    flows = passed_on(ops)
    for wait in (op for op in ops if op.name == "wgmma_wait"):
        for value, result in zip(wait.operands, wait.results):
            flows[value].append(result)
    return closure((op.result for op in ops if op.name == "wgmma"), flows.__getitem__)


def _landed(op: Op, slot: int) -> Step:
    def check(strand: Strand) -> None:
        value = strand.values[slot]
        if isinstance(value, InFlight):
            message = f"{op.name} uses the result of a wgmma that no wait has completed"
            raise SimulationError("in-flight", message, op.location, value.op.location)

    return check
