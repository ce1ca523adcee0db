"""Scans, and reductions by a function that need not commute.

Both take one digit of the axis at a time, lowest first, and pass the totals over it up to the next. A scan then brings
back down what precedes each total. There is no identity element: positions say which operands exist.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pantile.compiler.layout.along import Level, levels
from pantile.compiler.lower import shared
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.threads import Threads
from pantile.ir.combiner import Combiner, Step
from pantile.ir.core import Op, Value
from pantile.ir.layout import Factor, Layout

Items = list[Value]
"""The registers of each member."""


@rule("scan", "associative_scan")
def _scan(s: Scope, op: Op, *operands: Value) -> Items:
    lowering = _Scan(s.b, op, operands)
    return lowering.scan(lowering.items) if lowering.levels else lowering.items


@rule("associative_reduce")
def _reduce(s: Scope, op: Op, *operands: Value) -> Items:
    return _Reduction(s.b, op, operands).reduce()


class _Along:
    """What scans and reductions share."""

    def __init__(self, b: Threads, op: Op, operands: Sequence[Value]) -> None:
        self.b, self.axis, self.layout = b, op.attrs["axis"], op.operands[0].type.layout
        self.combiner: Combiner = op.attrs.get("combine") or Combiner.of(op.attrs["kind"], op.result.dtype)
        count, end = self.combiner.members, len(operands) - len(op.attrs.get("cut", ()))
        self.items, self.scalars = list(operands[:count]), operands[count:end]
        self.extent = operands[end] if operands[end:] else None
        self.levels = levels(self.layout, self.axis, b.target.warp_size)
        self.scratch = iter(op.attrs["scratch"])  # one for each member at each level across warps

    def combine(self, earlier: Items, later: Items) -> Items:
        def apply(step: Step, operands: list[Value]) -> Value:
            if step.name == "constant":
                return self.b.constant(step.value, step.dtype)
            return self.b.apply(step.name, *operands, dtype=step.dtype)

        results = self.combiner.evaluate([*earlier, *later, *self.scalars], apply)
        return [self.b.splat(result, later[0].type.count) for result in results]

    def choose(self, condition: Value, chosen: Items, otherwise: Items) -> Items:
        return [self.b.apply("where", condition, *pair) for pair in zip(chosen, otherwise, strict=True)]

    def pick(self, sources: Sequence[Items], registers: NDArray[np.int64]) -> Items:
        return [self.b.take(parts, registers.tolist()) for parts in zip(*sources, strict=True)]

    def from_lane(self, items: Items, distance: Value | int) -> Items:
        """What the lane that is so far ahead holds."""
        b = self.b
        lane = b.mod(b.add(b.lane, distance), b.target.warp_size)
        return [b.value("shuffle", [x, lane], x.type, mode="index") for x in items]

    def from_digit(self, items: Items, lanes: Factor, digit: Value | int) -> Items:
        return self.from_lane(items, self.b.mul(self.b.sub(digit, self.b.digit(lanes)), lanes.stride))

    def positions(self, layout: Layout) -> Value:
        """Where along the axis each total begins, in a layout of totals."""
        b, unit = self.b, self.unit(layout)
        return b.add(b.mul(b.origin(layout)[self.axis], unit), b.constant(layout.offsets[:, self.axis] * unit))

    def unit(self, layout: Layout) -> int:
        """How many elements each total covers."""
        return int(self.layout.shape[self.axis] // layout.shape[self.axis])

    def is_live(self, layout: Layout, ahead: int) -> Value:
        """Whether the element that lies so far after the start of each total is live."""
        if self.extent is None:
            return self.b.constant(True)
        return self.b.apply("lt", self.positions(layout), self.b.sub(self.extent, ahead))

    def gather(self, level: Level, items: Items) -> Items:
        """Brings a digit into each warp. All members are written first, so that they share one barrier."""
        if level.warps is None:
            return items
        homes = [shared.at_start(self.b, next(self.scratch)) for _ in items]
        for home, x in zip(homes, items, strict=True):
            shared.write(self.b, home, x, level.items)
        return [shared.read(self.b, home, level.gathered) for home in homes]

    def table(self, level: Level) -> NDArray[np.int64]:
        """For a digit in registers, the register of each `[digit, total]`."""
        offsets = np.tile(level.totals.offsets, (level.digit.size, 1, 1))
        offsets[..., self.axis] = offsets[..., self.axis] * level.digit.size + np.arange(level.digit.size)[:, None]
        found = level.gathered.registers_at(offsets.reshape(-1, offsets.shape[-1]))
        return np.array(found).reshape(level.digit.size, -1)


class _Reduction(_Along):
    def reduce(self) -> Items:
        b, items = self.b, self.items
        for level in self.levels:
            items = self.gather(level, items)
            items = self._in_lanes(level, items) if level.digit.over_threads else self._in_registers(level, items)
        if lanes := [level.digit for level in self.levels if level.digit.over_threads and not level.warps]:
            items = self.from_lane(items, b.add(*(b.mul(b.digit(factor), -factor.stride) for factor in lanes)))
        if self.extent is None:
            return items
        zeros = [b.splat(b.constant(0, x.dtype), x.type.count) for x in items]
        return self.choose(b.apply("gt", self.extent, 0), items, zeros)

    def _in_registers(self, level: Level, items: Items) -> Items:
        parts, distance = [self.pick([items], registers) for registers in self.table(level)], 1
        while distance < len(parts):
            for i in range(0, len(parts) - distance, 2 * distance):
                is_live = self.is_live(level.totals, (i + distance) * self.unit(level.items))
                parts[i] = self.choose(is_live, self.combine(parts[i], parts[i + distance]), parts[i])
            distance *= 2
        return parts[0]

    def _in_lanes(self, level: Level, items: Items) -> Items:
        """Only the first lane ends with the total."""
        b = self.b
        for bit in range(level.digit.size.bit_length() - 1):
            later = [b.value("shuffle", [x, b.constant(level.digit.stride << bit)], x.type, mode="xor") for x in items]
            is_live = self.is_live(level.gathered, self.unit(level.items) << bit)
            items = self.choose(is_live, self.combine(items, later), items)
        return items


class _Scan(_Along):
    def __init__(self, b: Threads, op: Op, operands: Sequence[Value]) -> None:
        super().__init__(b, op, operands)
        self.reverse: bool = op.attrs["reverse"]

    def scan(self, items: Items, depth: int = 0) -> Items:
        """The inclusive scan of the elements, or at a depth above 0 the exclusive one of the totals."""
        b, level = self.b, self.levels[depth]
        items = self.gather(level, items)
        running, totals = self._in_lanes(level, items) if level.digit.over_threads else self._in_registers(level, items)
        carry = running  # at the top nothing comes before, and any value will do
        if self.levels[depth + 1 :]:
            offsets = level.gathered.offsets.copy()
            offsets[:, self.axis] //= level.digit.size
            owners = np.array(level.totals.registers_at(offsets))
            carry = self.pick([self.scan(totals, depth + 1)], owners)
            has_carry = b.take([self._has_earlier(level.totals)], owners.tolist())
            running = self.choose(has_carry, self.combine(carry, running), running)
        return self._own(level, self._shifted(level, running, carry) if depth else running)

    def _has_earlier(self, layout: Layout) -> Value:
        b, positions = self.b, self.positions(layout)
        if not self.reverse:
            return b.apply("gt", positions, 0)
        end = self.extent or b.constant(self.layout.shape[self.axis])
        return b.apply("lt", positions, b.sub(end, self.unit(layout)))

    def _follows(self, earlier: Items, later: Items, layout: Layout, ahead: int, exists: Value) -> Items:
        """`later` with `earlier` before it, if that exists. In reverse it lies `ahead`, perhaps past the live end."""
        exists = self.b.all(exists, self.is_live(layout, ahead)) if self.reverse else exists
        return self.choose(exists, self.combine(earlier, later), later)

    def _in_registers(self, level: Level, items: Items) -> tuple[Items, Items]:
        """The inclusive scan over one digit, and its totals."""
        table, unit = self.table(level), self.unit(level.items)
        parts = [self.pick([items], registers) for registers in table]
        order = range(len(parts))[:: -1 if self.reverse else 1]
        for before, i in pairwise(order):
            parts[i] = self._follows(parts[before], parts[i], level.totals, before * unit, self.b.constant(True))
        return self.pick(parts, np.argsort(table.ravel())), parts[order[-1]]

    def _in_lanes(self, level: Level, items: Items) -> tuple[Items, Items]:
        """The same, by Kogge and Stone's network."""
        b, lanes = self.b, level.digit
        for distance in (1 << bit for bit in range(lanes.size.bit_length() - 1)):
            earlier = self.from_lane(items, (distance if self.reverse else -distance) * lanes.stride)
            exists = b.apply("ge", self._rank(lanes), distance)
            items = self._follows(earlier, items, level.gathered, distance * self.unit(level.items), exists)
        return items, self.from_digit(items, lanes, 0 if self.reverse else lanes.size - 1)

    def _rank(self, lanes: Factor) -> Value:
        """How many lanes come before this one."""
        return self.b.sub(lanes.size - 1, self.b.digit(lanes)) if self.reverse else self.b.digit(lanes)

    def _shifted(self, level: Level, running: Items, carry: Items) -> Items:
        """Each item's predecessor along the digit, or for the first the carry."""
        digit, step = level.digit, 1 if self.reverse else -1
        if digit.over_threads:
            is_first = self.b.apply("eq", self._rank(digit), 0)
            return self.choose(is_first, carry, self.from_lane(running, step * digit.stride))
        table, first = self.table(level), -1 if self.reverse else 0
        sources = np.roll(table, -step, 0)
        sources[first] = table[first] + table.size
        return self.pick([running, carry], sources.ravel()[np.argsort(table.ravel())])

    def _own(self, level: Level, items: Items) -> Items:
        """Undoes `gather`."""
        if level.warps is None:
            return items
        mine = self.b.digit(level.warps)
        if level.digit.over_threads:
            return self.from_digit(items, level.digit, mine)
        own, *others = [self.pick([items], registers) for registers in self.table(level)]
        for digit, other in enumerate(others, 1):
            own = self.choose(self.b.apply("eq", mine, digit), other, own)
        return own
