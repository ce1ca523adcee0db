"""Gives each thread its own running max in an online softmax, where the loop reads the max only to rescale sums.

Such a loop has `new = maximum(top, max(x))`, and for each sum `z = z * exp(top - new) + sum(exp(x - new) * w)`, or
else a term `sum(exp(x - peak) * w) * exp(peak - new)` with the step's own max. A thread runs it on its own elements,
with no shuffle or barrier. After the loop the threads' sums are rescaled to the greatest of their maxes, and added.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from pantile.compiler.analysis.softmax import exponential, guarded, keeps_order, made_by, number, without_unit_axes
from pantile.compiler.tile.deferral import reducing_loops, take_result
from pantile.compiler.tile.masks import unless_empty
from pantile.compiler.tile.partials import Partials, Reduction
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.flow import carried
from pantile.ir.layout import Layout
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, inputs, like

_LOWEST = float(np.finfo(np.float32).min)  # stands for the max of a thread that has met only -inf

T = TypeVar("T")
Labels = tuple[int | None, ...]
"""For each axis of a value, the axis of the scores that it runs along."""


class _Mismatch(Exception):
    pass


def keep_softmax_in_threads(program: Program, _: object = None) -> bool:
    changed = False
    for outer, loop in reducing_loops(program):
        for place in carried(loop) if loop.name == "for" else ():
            try:
                softmax = _Softmax(loop, place)
            except _Mismatch:
                continue
            _rewrite(program, outer, softmax)
            remove_dead(program.body)
            changed = True
    return changed


def _need(found: T | None) -> T:
    if not found:
        raise _Mismatch
    return found


class _Softmax:
    """What a loop computes from one carried max. Raises _Mismatch unless all of that is an online softmax's.

    Attributes:
        rows: The values that become one for each thread, but for the sums'.
        sums: Each carried sum's place, its reduction, and the values on the way from one to the other.
        differences: The subtractions of a max. `drops` are those from the scores.
        is_guarded: Whether every subtraction replaces a max of -inf, so that a row of -inf gives no NaN.
    """

    def __init__(self, loop: Op, place: list[Value]) -> None:
        self.loop, (self.result, self.top, _, self.new) = loop, place
        self.body, self.factor, self.is_guarded = loop.blocks[0], 0.0, True
        self.rows: set[Value] = {self.top}
        self.weights: set[Value] = set()
        self.drops: set[Op] = set()
        self.differences: set[Op] = set()
        update = _need(made_by(self.new, "maximum"))
        _need(self.top in update.operands and self.top.dtype.is_float and self.result in loop.results)
        peak = update.operands[update.operands[0] is self.top]
        self.peak = self._reduction(peak, "maximum", self.rows)
        self.x = self.peak.x
        _need(peak.shape == self.top.shape and self.peak.layout.shape[-1] > 1)
        self.rows.add(self.new)
        self.scores: Labels = tuple(axis if size > 1 else None for axis, size in enumerate(self.x.shape))
        self.own = _relabelled(self._reduced(self.scores), self.peak.op.result, self.top)

        self.dependent = self._reached([self.top, self.peak.op.result])
        rescaled = self._reached([self.top])
        self.sums = [self._sum(each) for each in carried(loop) if each[3] in rescaled and each[1] is not self.top]
        held = self.rows.union(*(values for *_, values in self.sums))
        reached = self._reached([self.top, *(each[1] for each, *_ in self.sums)]) | held
        steps = {op.result for _, reduction, _ in self.sums for op in reduction.steps}
        known = {x.op for x in (*held, *self.weights, *steps)}
        _need(self.sums and self.x not in reached)
        _need(all(op in known for op in self.body.ops if inputs(op) & reached))
        _need(sum(x in reached for x in self.body.yields) == 1 + len(self.sums))
        weighing = {x.op for x in self.weights} - self.drops
        _need(all(held.isdisjoint(op.operands) for op in weighing if op))

    def _reached(self, roots: list[Value]) -> set[Value]:
        found = set(roots)
        for op in self.body.ops:
            found.update(op.results if inputs(op) & found else ())
        return found

    def _stripped(self, value: Value, held: set[Value]) -> Value:
        """Without the reshapes that only add or drop axes of one element, whose results go into `held`."""
        while value.op is not None and keeps_order(value.op) and value is not self.new:
            held.add(value)
            value = value.op.operands[0]
        return value

    def _reduction(self, value: Value, kind: str, held: set[Value]) -> Reduction:
        op = _need(made_by(self._stripped(value, held), "reduce"))
        _need(op.attrs["kind"] == kind and op in self.body.ops)
        held.add(op.result)
        return Reduction.ending_in(op)

    def _reduced(self, labels: Labels) -> Labels:
        return tuple(None if label in self.peak.axes else label for label in labels)

    def _base(self, row: Value, greatest: Value) -> Labels:
        """Checks that a value is that max, or stands in for it where that is -inf."""
        value, is_guarded = row, False
        while (value := self._stripped(value, self.rows)) is not greatest:
            inner = _need(guarded(value) or unless_empty(value, self.x))
            test = _need(value.op).operands[0]
            is_guarded |= guarded(value) is not None
            self.rows.update([value, test] if guarded(value) else [value])
            value = inner
        self.is_guarded &= is_guarded
        return _relabelled(self.own, self.top, row)

    def _power(self, value: Value) -> tuple[Value, Value, tuple[Op, ...]]:
        found = _need(exponential(value))
        _need(self.factor in (0.0, found.factor))
        self.factor = found.factor
        self.differences.add(found.ops[0])
        return found.x, found.row, found.ops

    def _rescale(self, value: Value, before: Value) -> Labels:
        """Checks that a value is `exp(before - new)`."""
        old, row, ops = self._power(self._stripped(value, self.rows))
        _need(self._stripped(old, self.rows) is before and old.shape == row.shape)
        self._base(row, self.new)
        self.rows.update(op.result for op in ops)
        return _relabelled(self.own, self.top, value)

    def _weight(self, value: Value, greatest: Value) -> Labels:
        """Checks that a value is `exp(x - greatest)` times something that does not depend on the max."""
        op = _need(value.op)
        _need(op in self.body.ops)
        self.weights.add(value)
        if op.name in ("exp", "exp2"):
            x, row, ops = self._power(value)
            _need(x is self.x and self._base(row, greatest) in ((), self._reduced(self.scores)))
            self.weights.update(each.result for each in ops)
            self.drops.add(ops[0])
            return self.scores
        ours = [x for x in op.operands if x in self.dependent]
        _need(len(ours) == 1)
        labels = self._weight(ours[0], greatest)
        if keeps_order(op):
            return _relabelled(labels, ours[0], value)
        choices = {"where": op.operands[1:], "mask": op.operands[:2], "mul": ours}.get(op.name, [])
        _need(ours[0] in choices and all(x is ours[0] or number(x) == 0 for x in choices) and ours[0].shape)
        return labels

    def _sum(self, place: list[Value]) -> tuple[list[Value], Reduction, set[Value]]:
        _, param, _, total = place
        held, greatest = {param, total}, self.new
        terms = _need(made_by(total, "add")).operands
        kept, term = sorted(terms, key=lambda x: x.op is None or param not in x.op.operands)
        product = _need(made_by(kept, "mul"))
        _need(param in product.operands and kept.shape == term.shape == param.shape)
        held.add(kept)
        rescale = self._rescale(product.operands[product.operands[0] is param], self.top)
        if scaling := made_by(term, "mul"):
            greatest = self.peak.op.result
            held.add(term)
            share, term = sorted(scaling.operands, key=lambda x: not made_by(without_unit_axes(x), "exp", "exp2"))
            _need(self._rescale(share, greatest) == rescale and term.shape == param.shape)
        reduction = self._reduction(term, "add", held)
        labels = self._weight(reduction.x, greatest)
        summed = [axis for axis in reduction.axes if reduction.x.shape[axis] > 1]
        _need([labels[axis] for axis in summed] == [axis for axis in self.peak.axes if self.x.shape[axis] > 1])
        for axis in summed:
            _need(_threads(reduction.x.type.layout, axis) == _threads(self.x.type.layout, labels[axis] or 0))
        left = _relabelled(self._reduced(labels), reduction.op.result, term)
        _need(left == rescale or not any(label is not None for label in (*left, *rescale)))
        return place, reduction, held


def _threads(layout: Layout, axis: int) -> list[object]:
    """Which threads hold which positions along an axis."""
    return [(weight, factor) for at, weight, factor in layout.digits(over_threads=True) if at == axis]


def _relabelled(labels: Labels, before: Value, after: Value) -> Labels:
    """For the same elements with other axes of one element."""
    kept: Iterator[int | None] = (label for label, size in zip(labels, before.shape, strict=True) if size > 1)
    return tuple(next(kept) if size > 1 else None for size in after.shape)


def _rewrite(program: Program, outer: Block, softmax: _Softmax) -> None:
    loop, b = softmax.loop, Rewriter(program)
    maxes = Partials(b, softmax.peak.layout)
    greatest, tops = take_result(loop, softmax.result)
    kinds = dict.fromkeys((softmax.top, softmax.new, tops), "maximum")
    for value in (*softmax.rows, tops):
        maxes.widen(value)
    ends, totals, held = {softmax.peak.op: softmax.peak}, [], {*softmax.rows, tops}
    for (result, param, initial, _), reduction, values in softmax.sums:
        total, parts = take_result(loop, result)
        for value in (*values, parts):
            Partials(b, reduction.layout).widen(value)
        (product,) = (x.op for x in values if x.op and param in x.op.operands)
        rescale = product.operands[product.operands[0] is param]
        totals.append((total, parts, initial, rescale))
        kinds |= dict.fromkeys((*values, parts), "add")
        held |= {*values, parts}
        ends[reduction.op] = reduction
    maxes.rewrite(outer, held, kinds, ends)

    with b.rewriting(softmax.body) as ops:
        for op in ops:
            b.location = op.location
            if op in softmax.differences:
                row = op.operands[1]
                op.operands[1] = b.define("maximum", [row, b.constant(_LOWEST)], like(row)).result
            if op in softmax.drops:
                row = b.define("reshape", op.operands[1:], maxes.new(row.dtype, maxes.layout)).result
                op.operands[1] = b.define("thread_broadcast", [row], like(softmax.x), axes=softmax.peak.axes).result
            b.keep(op)

    with b.rewriting(outer) as ops:
        b.keep(*ops[: ops.index(loop) + 1])
        b.location = softmax.peak.op.location
        top = maxes.combined(tops, "maximum")
        b.define("reshape", [top], greatest)
        if softmax.is_guarded:
            top = b.define("maximum", [top, b.constant(_LOWEST)], like(top)).result
        fall = b.define("sub", [tops, top], like(tops))
        exponent = b.define("mul", [fall.result, b.constant(softmax.factor)], like(tops))
        shares = b.define("exp2", exponent.results, like(tops))
        for total, parts, initial, rescale in totals:
            share = b.define("reshape", shares.results, like(rescale)).result
            scaled = b.define("mul", [parts, maxes.ranked(share, parts)], like(parts)).result
            found = b.define("reshape", [maxes.combined(scaled, "add")], like(total)).result
            b.define("where", [b.apply("gt", loop.operands[0], 0), found, initial], total)
        b.keep(*ops[ops.index(loop) + 1 :])
