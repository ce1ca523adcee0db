"""Gives the result of each op in a loop's step its form, from those of its operands."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from pantile.compiler.analysis.forms import (
    Axes,
    Better,
    Either,
    Exponent,
    Extreme,
    Form,
    Infinite,
    Last,
    Magnitude,
    Pick,
    Rate,
    Shift,
    Sum,
    Weight,
    add,
    alternatives,
    plus,
    scaled,
)
from pantile.compiler.analysis.steps import is_positive, last_along
from pantile.compiler.analysis.views import axis_after_reshape
from pantile.ir.core import Block, Op, Value
from pantile.ir.errors import Location
from pantile.ir.flow import Flow, carried, closure, extents
from pantile.ir.ops import OPS, Effect
from pantile.ir.program import Program
from pantile.ir.rewrite import blocks, inputs

_COMPARED = {"gt": "maximum", "ge": "maximum", "lt": "minimum", "le": "minimum"}
_AT_INFINITY = {"eq": True, "le": True, "ne": False, "gt": False}  # `inf <name> x`, where x is inf too
_PASS_ON = ("where", "pad", "broadcast", "reshape", "slice", "reduce")
_MIRRORED = {"gt": "lt", "ge": "le", "lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}


class Doubtful(Exception):
    """Why a loop is not known to give the same result in parts."""

    def __init__(self, reason: str, location: Location | None) -> None:
        super().__init__(reason)
        self.reason, self.location = reason, location


class Use(NamedTuple):
    """An operand that puts the new value of the extreme at `place` into an exponent."""

    op: Op
    position: int
    place: int


def number_of(value: Value) -> float | None:
    """The constant that fills a tile."""
    constant: float | None = _unbroadcast(value).constant
    return constant


def _unbroadcast(value: Value) -> Value:
    while value.op is not None and value.op.name == "broadcast":
        value = value.op.operands[0]
    return value


def long_axes(value: Value) -> Axes:
    return tuple(axis for axis, size in enumerate(value.shape) if size > 1)


def _is_repeated(total: Sum, axis: int) -> bool:
    """Whether a plain sum is the same all along an axis, but for what has been added to it."""
    return total.scale is None and total.axes is not None and axis not in total.axes


class Algebra:
    """Follows the carried values at `places` through one step. Any others count as depending on none of them."""

    def __init__(self, program: Program, loop: Op, places: Collection[int]) -> None:
        self.program, self.loop, self.body, self.places = program, loop, loop.blocks[0], places
        self.inside = {x for block in blocks(self.body) for x in block.params}
        self.inside.update(x for op in self.body.walk() for x in op.results)
        self.kinds: dict[int, str] = {}
        self.uses: list[Use] = []
        self.op = loop
        self.forms: dict[Value, Form] = {}
        flow = Flow(Block(ops=[loop]))
        for place in places:
            param = self.body.params[1 + place]
            axes = long_axes(param)
            self.forms[param] = Sum(place, axes=axes) if self.is_sum(place, flow) else Extreme(place, axes)

    @cached_property
    def firsts(self) -> dict[Value, Value]:
        """For a value that the step computes more than once, as from two loads of one tile, the first like it."""
        found: dict[Value, Value] = {}
        known: dict[Hashable, Op] = {}
        for op in filter(self.is_repeatable, self.body.walk()):
            operands = (found.get(x, x) for x in op.operands)
            first = known.setdefault((op.name, *operands, *(x.type for x in op.results), *op.attrs.items()), op)
            found.update(zip(op.results, first.results, strict=True))
        return found

    def source(self, value: Value) -> Value:
        return self.firsts.get(plain := _unbroadcast(value), plain)

    def is_repeatable(self, op: Op) -> bool:
        reads = op.name == "load" and not self.program.tensors[op.attrs["tensor"]].writable
        return reads or OPS[op.name].effects == Effect.NONE

    def is_sum(self, place: int, flow: Flow) -> bool:
        def choices(value: Value) -> Sequence[Value]:
            if (op := value.op) is not None and op.blocks:
                return carried(op)[op.results.index(value)][1:]
            return op.operands[op.name == "where" :] if op and op.name in _PASS_ON else ()

        ends = closure([self.body.yields[place]], lambda value: choices(value) if value in self.inside else ())
        terms = [value for value in ends if value.op is not None and value.op.name in ("add", "sub", "dot")]
        return self.body.params[1 + place] in flow.before(terms)

    def doubt(self, place: int | None = None) -> Doubtful:
        if place is None:
            known = [x for x in inputs(self.op) if self.forms.get(x)]
            sources = Flow(Block(ops=[self.loop])).before(known)
            place = next((i for i in self.places if self.body.params[1 + i] in {*known}), None)
            place = next(i for i in self.places if self.body.params[1 + i] in sources) if place is None else place
        name = self.body.params[1 + place].name or "a value"
        reason = f"each step needs {name} from the step before, other than as a sum, an extreme or an online softmax"
        return Doubtful(reason, self.op.location)

    def form(self, op: Op, forms: list[Form]) -> Form:
        """Of an op's result, or None if it has no known one."""
        first, operands = forms[0], op.operands
        match op.name:
            case "broadcast":
                return first
            case "reshape" | "transpose":
                return self.moved(op, first)
            case "where":
                return self.choose(operands[0], operands[1], operands[2], op.result)
            case "slice" if isinstance(first, Sum) and _is_repeated(first, op.attrs["axis"]):
                return first
            case "reduce" if isinstance(first, Last):
                return first.total if (op.attrs["kind"], op.attrs["axis"]) == ("add", first.axis) else None
            case "pad":
                cut = frozenset(extents(operands[0])) - frozenset(extents(op.result))
                padded = [own for own, new in zip(operands[0].type.axes, op.result.type.axes) if own != new]
                if all(axis.size == 1 and axis.extent and is_positive(self.loop, axis.extent) for axis in padded):
                    return first
                return self.join(cut, operands[0], operands[1])
            case "maximum" | "minimum" | "and" | "or" if None in forms:
                other = forms.index(None)
                return self.update(forms[1 - other], op.name, op.result, operands[other])
            case name if name in _MIRRORED:
                return self.compare(name, *operands) or self.compare(_MIRRORED[name], *operands[::-1])
            case "reduce" if isinstance(first, Weight) and op.attrs["kind"] == "add":
                return Weight(first.shift, False) if op.attrs["axis"] not in first.shift.axes else None
            case "cast" if isinstance(first, Weight) and op.result.dtype.is_float:
                return Weight(first.shift, False)
            case "abs" if isinstance(first, Extreme):
                return Magnitude(first)
            case "dot":
                return self.dot(*forms)
        return self.arithmetic(op, [self.exponent(form, Use(op, i, 0)) for i, form in enumerate(forms)])

    def arithmetic(self, op: Op, forms: list[Form]) -> Form:
        first, last, minus = forms[0], forms[-1], Rate(-1.0)
        match op.name:
            case "add":
                return add(first, last) or add(last, first)
            case "sub" if not isinstance(last, Sum):
                last = replace(last, shift=scaled(last.shift, minus)) if isinstance(last, Exponent) else last
                return add(first, last) or add(last, first)
            case "mul":
                return self.multiply(first, last, op.operands[1], 1) or self.multiply(last, first, op.operands[0], 1)
            case "div":
                last = replace(last, shift=scaled(last.shift, minus)) if isinstance(last, Weight) else last
                inverse = Weight(last.shift, False) if first is None and isinstance(last, Weight) else None
                return inverse or self.multiply(first, last, op.operands[1], -1)
            case "neg" if isinstance(first, Exponent):
                return replace(first, shift=scaled(first.shift, minus))
            case "neg" | "abs" if isinstance(first, Weight):
                return Weight(first.shift, False)
            case "exp" | "exp2" if isinstance(first, Exponent):
                return Weight(scaled(first.shift, Rate(math.log(2) if op.name == "exp2" else 1.0)), first.pure)
        return None

    def exponent(self, form: Form, use: Use | None) -> Form:
        """An extreme as a term of an exponent."""
        if not isinstance(form, Extreme) or not self.body.params[1 + form.place].dtype.is_float:
            return form
        if form.update is None:
            return Exponent(Shift(form.place, form.axes, old=1), True)
        self.uses += [use._replace(place=form.place)] if use else []
        return Exponent(Shift(form.place, form.axes, new=1, update=form.update), True)

    def multiply(self, a: Form, b: Form, factor: Value, power: int) -> Form:
        """`b` is the form of `factor ** power`."""
        match a, b:
            case Sum(scale=None, adds=False) as total, Weight(shift, True):
                return replace(total, scale=shift)
            case Weight(shift), None:
                return Weight(shift, False)
            case Weight(own, pure), Weight(other, other_pure):
                return Weight(both, pure and other_pure) if (both := plus(own, other)) else None
            case Exponent(shift, pure), None if not factor.shape and self.is_invariant(factor):
                rate = self.rate(factor)
                return Exponent(scaled(shift, rate, power), pure) if 0 < abs(rate.number) < math.inf else None
        return None

    def rate(self, value: Value) -> Rate:
        if value.constant is not None:
            return Rate(value.constant)
        if value.op is not None and value.op.name == "neg":
            return self.rate(value.op.operands[0]).times(Rate(-1.0))
        if value.op is not None and value.op.name in ("mul", "div"):
            left, right = map(self.rate, value.op.operands)
            if right.number:
                return left.times(right, 1 if value.op.name == "mul" else -1)
        return Rate(1.0, ((value, 1),))

    def is_invariant(self, value: Value) -> bool:
        """Whether a scalar can be computed outside the loop."""
        if value not in self.inside:
            return True
        if (op := value.op) is None or value.shape:
            return False
        return self.is_repeatable(op) and all(map(self.is_invariant, op.operands))

    def dot(self, a: Form, b: Form, acc: Form = None) -> Form:
        """A factor of the left operand's rows, or of the right one's columns, is a factor of the result's."""
        weighted = [(side, form) for side, form in enumerate((a, b)) if form]
        if not weighted:
            return add(acc, None)
        (side, form), *others = weighted
        if others or not isinstance(form, Weight) or 1 - side in form.shift.axes:
            return None
        product = Weight(form.shift, False)
        return add(acc, product) if len(self.op.operands) > 2 else product

    def moved(self, op: Op, form: Form) -> Form:
        def move(axes: Axes) -> Axes:
            if op.name == "transpose":
                return tuple(op.attrs["order"].index(axis) for axis in axes)
            found = [axis_after_reshape(op.operands[0].shape, op.result.shape, axis) for axis in axes]
            if None in found:
                raise self.doubt()
            return tuple(axis for axis in found if axis is not None)

        def shifted(shift: Shift | None) -> Shift | None:
            return shift and replace(shift, axes=move(shift.axes))

        match form:
            case Extreme():
                return replace(form, axes=move(form.axes))
            case Exponent(shift) | Weight(shift):
                return replace(form, shift=replace(shift, axes=move(shift.axes)))
            case Sum() if op.name == "reshape":
                found = [axis_after_reshape(op.operands[0].shape, op.result.shape, axis) for axis in form.axes or ()]
                own = None if form.axes is None or None in found else move(form.axes)
                return replace(form, scale=shifted(form.scale), shift=shifted(form.shift), axes=own)
            case Infinite(extreme):
                return replace(form, extreme=replace(extreme, axes=move(extreme.axes)))
        return None

    def update(self, form: Form, kind: str, result: Value, source: Value | None) -> Form:
        leaves = [*alternatives(form)]
        extremes = [each for each in leaves if isinstance(each, Extreme)]
        if len(extremes) < len(leaves) or len({(each.place, each.axes) for each in extremes}) > 1:
            return None
        extreme = extremes[0]
        if self.kinds.setdefault(extreme.place, kind) != kind:
            return None
        is_direct = source is not None and len(leaves) == 1 and extreme.update is None
        return Extreme(extreme.place, extreme.axes, result, self.source(source) if source and is_direct else None)

    def compare(self, name: str, left: Value, right: Value) -> Form:
        """With an extreme on the right."""
        other, extreme, number = self.forms.get(left), self.forms.get(right), number_of(left)
        if isinstance(extreme, Magnitude):
            extreme, number = (extreme.extreme, number) if number == math.inf else (None, None)
        if not isinstance(extreme, Extreme):
            return None
        if number is not None and math.isinf(number):
            truth = _AT_INFINITY.get(name if number > 0 else _MIRRORED[name])
            return None if truth is None else Infinite(extreme, truth)
        if extreme.update is not None:
            return None
        if other is None:
            return (
                Better(extreme, _COMPARED[name], name in ("gt", "lt"), self.source(left)) if name in _COMPARED else None
            )
        if (
            not isinstance(other, Extreme)
            or (other.place, other.axes) != (extreme.place, extreme.axes)
            or not other.source
        ):
            return None
        better = Better(extreme, self.kinds[other.place], True, other.source)  # whether the update changed it
        if name == "ne" or (name, better.kind) in (("gt", "maximum"), ("lt", "minimum")):
            return better
        return better.negated() if name == "eq" else None

    def choose(self, condition: Value, a: Value, b: Value, result: Value) -> Form:
        test, then, otherwise = map(self.forms.get, (condition, a, b))
        match test:
            case None:
                if (
                    isinstance(then, Sum)
                    and number_of(b) == 0
                    and (axis := last_along(self.loop, condition)) is not None
                ):
                    return Last(then, axis) if _is_repeated(then, axis) else None
                return self.join(condition, a, b)
            case Better(extreme, kind, _, source) if otherwise == extreme:
                updated = isinstance(then, Extreme) and (then.place, then.source) == (extreme.place, source)
                return self.update(extreme, kind, result, source) if updated or self.source(a) is source else None
            case Better(extreme) if None in (then, otherwise):
                kept = then or otherwise
                if isinstance(kept, Extreme) and kept.update is None and kept.place != extreme.place:
                    return Pick(kept.place, test.negated() if then else test)
            case Infinite(extreme, truth):
                # A guard against inf - inf. What a part has summed until its extreme is finite gets no weight.
                guard, usual = (a, otherwise) if truth else (b, then)
                usual = self.exponent(usual, None)
                if number_of(guard) is not None and isinstance(usual, Exponent | Weight):
                    rescales = isinstance(usual, Weight) and usual.pure and usual.shift.old
                    aligned = (usual.shift.place, usual.shift.axes) == (extreme.place, extreme.axes)
                    return usual if aligned and (rescales or extreme.update is usual.shift.update is not None) else None
        return None

    def join(self, key: Hashable, a: Value, b: Value) -> Form:
        """Of a choice between two values that depends on no carried one."""
        then, otherwise = self.forms.get(a), self.forms.get(b)
        if then is None or otherwise is None:
            form, number = then or otherwise, number_of(b if otherwise is None else a)
            if isinstance(form, Weight) and number == 0:
                return Weight(form.shift, False)
            infinite = number is not None and math.isinf(number)
            return Exponent(form.shift, False) if isinstance(form, Exponent) and infinite else None
        match then, otherwise:
            case Sum(place, scale, adds, shift), Sum() as other if (place, scale) == (other.place, other.scale):
                if then.axes == other.axes and (not (adds and other.adds) or shift == other.shift):
                    return then if adds else other
            case (Weight(shift, pure), Weight() as other) | (Exponent(shift, pure), Exponent() as other):
                return replace(other, pure=pure and other.pure) if shift == other.shift else None
        return Either(key, then, otherwise)
