"""Keeps the gradient of a weighted average, `dot(p, v) / sum(p)`, from changing when all of a row's weights scale.

The gradients that reach the weights through the dot and through the sum cancel along each row. They leave a remainder
if they are not rounded alike, and whatever a row's scores share then multiplies it.

The dot's gradient is rounded to 16 bits, so the sum's is made from the rounded one too, which costs next to nothing.
The weights are rounded for the dot alone. So if they need a gradient, the backward pass makes the dot again, with a
second one for what was rounded off.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping, Sequence
from typing import NamedTuple

from pantile.ir.core import UNIT, Block, Op, Value
from pantile.ir.dtypes import float32
from pantile.ir.flow import Flow, closure
from pantile.ir.ops import OPS
from pantile.language.autodiff.activity import DOTS, THROUGH, Paths, RunningSum
from pantile.language.autodiff.recipe import Label
from pantile.language.autodiff.replay import Replay, through
from pantile.language.autodiff.rules import factor_dtype
from pantile.language.tiles import Tile, as_tile


class _Scaled(NamedTuple):
    """A sum of `dots`, times each of the `factors` to its power, 1 or -1."""

    dots: list[Op]
    factors: tuple[tuple[Value, int], ...] = ()


class _Weights(NamedTuple):
    """The operand of a dot at `position` is made, element by element, from what these reductions add up."""

    position: int
    sums: list[Op]


def _rank(value: Value) -> int:
    return sum(axis != UNIT for axis in value.type.axes)


def _uncast(value: Value) -> Value:
    return _uncast(value.op.operands[0]) if value.op is not None and value.op.name == "cast" else value


def _elements(value: Value) -> Sequence[Value]:
    """The tiles of its own rank that it is made from, element by element."""
    if (op := value.op) is None or not (op.name in (THROUGH, "transpose", "pad") or OPS[op.name].elementwise):
        return ()
    return [operand for operand in op.operands if _rank(operand) == _rank(value)]


def _weighted(ops: Sequence[Op]) -> dict[Op, _Weights]:
    """The dots of fewer than 32 bits that have weights."""
    reductions, found = [op for op in ops if op.name == "reduce" and op.attrs["kind"] == "add"], {}
    for dot in (op for op in ops if reductions and op.name in DOTS and factor_dtype(op).is_narrow):
        for position, operand in enumerate(dot.operands[:2]):
            before = closure([operand], _elements)
            sums = [op for op in reductions if _uncast(op.operands[0]) in before]
            if sums and operand.dtype.is_float:
                found[dot] = _Weights(position, sums)
    return found


class Averages:
    """Those of a prepared program.

    Attributes:
        quotients: The ops that divide weighted dots by the sum of their weights.
        refined: The dots that also add what was rounded off their weights, and which operand those are.
    """

    def __init__(self, body: Block, active: Container[Value]) -> None:
        ops = list(body.walk())
        self._active, self._weighted = active, _weighted(ops)
        self.quotients: dict[Op, _Scaled] = {}
        self.refined: dict[Op, int] = {}
        if not self._weighted:
            return
        self._paths, flow = Paths(body.ops), Flow(body)
        for op in (op for op in ops if op.name in ("mul", "div") and op.result in active):
            if (scaled := self._scaled(op.result)) is None or not self._is_by_total(scaled):
                continue
            self.quotients[op] = scaled
            if any(dot.operands[self._weighted[dot].position] in active for dot in scaled.dots):
                before = flow.before([op.result])  # an online softmax has its value from another loop
                for dot, (position, sums) in self._weighted.items():
                    if dot.result in before and _is_rounded_alone(dot.operands[position], sums):
                        self.refined[dot] = position

    def _scaled(self, value: Value) -> _Scaled | None:
        if (op := value.op) is None:
            return None
        if op in self._weighted:
            return _Scaled([op])
        if op.name == "for":
            terms = RunningSum(op, op.results.index(value), self._active).terms
            dots = [term.op for term in terms if term.op is not None and term.op in self._weighted]
            return _Scaled(dots) if dots and len(dots) == len(terms) else None
        if op.name == "cast" or (op.name == THROUGH and len(op.operands) == 2):
            return self._scaled(op.operands[-1])
        for side in {"mul": (0, 1), "div": (0,)}.get(op.name, ()):
            if (inner := self._scaled(op.operands[side])) is not None:
                return _Scaled(inner.dots, (*inner.factors, (op.operands[1 - side], 1 if op.name == "mul" else -1)))
        return None

    def _is_by_total(self, scaled: _Scaled) -> bool:
        """Whether the last factor hands a gradient to a sum of the weights."""
        reached = self._paths.reached([scaled.factors[-1][0]])
        return any(op.result in reached for dot in scaled.dots for op in self._weighted[dot].sums)


def _is_rounded_alone(weights: Value, sums: Collection[Op]) -> bool:
    """Whether they are rounded for the dot, and not for their sums."""
    op = weights.op
    if op is not None and op.name == "transpose":
        return _is_rounded_alone(op.operands[0], sums)
    is_rounded = op is not None and op.name == "cast" and op.operands[0].dtype is float32
    return is_rounded and all(_uncast(each.operands[0]) is each.operands[0] for each in sums)


class Averager(Replay):
    """`labels` has those of the new loops' results. What a refined dot sums is not what the kernel would save."""

    def __init__(self, averages: Averages, labels: Mapping[Value, Label]) -> None:
        super().__init__()
        self._averages, self._old_labels = averages, labels
        self.labels: dict[Value, Label] = {}

    def op(self, op: Op) -> Sequence[Value]:
        results = super().op(op)
        if op in self._averages.quotients:
            return [self._quotient(results[0], self._averages.quotients[op])]
        if op in self._averages.refined:
            operands, position = self.mapped(op.operands[:2]), self._averages.refined[op]
            operands[position] = self._rounded_off(op.operands[position])
            return self.copy(op, [*map(through, operands), *results], **op.attrs)
        is_refined = any(inner in self._averages.refined for block in op.blocks for inner in block.walk())
        for old, new in zip(op.results, results, strict=True):
            if (label := self._old_labels.get(old)) is not None:
                self.labels[new] = label._replace(role=f"{label.role} refined") if is_refined else label
        return results

    def _quotient(self, value: Value, scaled: _Scaled) -> Value:
        slope = as_tile(1.0)
        for factor, power in scaled.factors:
            slope = slope * Tile(self.values[factor]) if power == 1 else slope / Tile(self.values[factor])
        return through(value, value, through(slope._value), rounded=factor_dtype(scaled.dots[0]))

    def _rounded_off(self, weights: Value) -> Value:
        op = weights.op
        assert op is not None
        if op.name == "transpose":
            return self.copy(op, [self._rounded_off(op.operands[0])], **op.attrs)[0]
        whole, rounded = map(Tile, self.mapped([op.operands[0], weights]))
        return (whole - rounded.astype(float32)).astype(weights.dtype)._value
