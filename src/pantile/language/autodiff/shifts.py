"""How values change when a maximum is moved by some amount, which shows whether it only keeps exponentials in range."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

from pantile.ir.core import UNIT, Block, Op, Value
from pantile.ir.flow import carried
from pantile.ir.ops.elementwise import COMPARISONS
from pantile.ir.rewrite import users
from pantile.language.autodiff.activity import THROUGH, WRITES

_HUGE = 1e20  # a constant that stands for an infinity
_ROUNDING = 1e-6

Rates = Mapping[tuple[str, frozenset[tuple[Value, int]]], float]
"""The multiple of each named amount, by the powers of the run-time scalars that also multiply it."""


class Form(NamedTuple):
    """What the move does to a value.

    Attributes:
        kind: It is the "same", has the sum of `rates` added ("plus"), or is multiplied by e to that sum ("times").
            A "zero" is any multiple of itself, and so is a "huge" constant any sum. A "guard" is a test that fails
            for every ordinary row.
        axes: Those of the value along which the amount varies.
        pure: Whether it is made of the maxima alone.
        partial: Whether it leaves out exponentials that are used elsewhere, and so may be 0 where they are not.
    """

    kind: Literal["same", "zero", "huge", "guard", "plus", "times", "unknown"]
    rates: Rates = MappingProxyType({})
    axes: tuple[int, ...] = ()
    pure: bool = False
    partial: bool = False

    @property
    def moves(self) -> bool:
        return self.kind in ("plus", "times", "unknown")

    def agrees(self, other: Form) -> bool:
        return (self.kind, self.axes) == (other.kind, other.axes) and not _sum(self.rates, other.rates, -1)


SAME, ZERO, UNKNOWN = Form("same"), Form("zero"), Form("unknown")


def moved(value: Value, name: str) -> Form:
    """The form of a maximum itself."""
    axes = tuple(position for position, axis in enumerate(value.type.axes) if axis != UNIT)
    return Form("plus", {(name, frozenset()): 1.0}, axes, True)


def rescaled(factor: Form) -> tuple[Form, Form] | None:
    """For e^(r (old - new)), the forms of a sum before and after it is multiplied by that: e^(-r old), e^(-r new)."""
    old = {key: -rate for key, rate in factor.rates.items() if key[0] == "old"}
    new = {("new", scalars): rate for (_, scalars), rate in old.items()}
    if factor.kind != "times" or not factor.pure or not old or _sum(_sum(new, old, -1), factor.rates, -1):
        return None
    return Form("times", old, factor.axes), Form("times", new, factor.axes)


def _sum(a: Rates, b: Rates, sign: int) -> Rates:
    pairs = {key: (a.get(key, 0.0), sign * b.get(key, 0.0)) for key in (*a, *b)}
    return {key: x + y for key, (x, y) in pairs.items() if abs(x + y) > _ROUNDING * abs(x)}


def _scaled(form: Form, kind: Literal["plus", "times"], number: float, powers: Mapping[Value, int] = {}) -> Form:
    def key(name: str, own: frozenset[tuple[Value, int]]) -> tuple[str, frozenset[tuple[Value, int]]]:
        total = {value: dict(own).get(value, 0) + powers.get(value, 0) for value in (*dict(own), *powers)}
        return name, frozenset((value, power) for value, power in total.items() if power)

    return form._replace(kind=kind, rates={key(*each): rate * number for each, rate in form.rates.items()})


def _factors(value: Value, power: int) -> tuple[float, dict[Value, int]]:
    """A scalar to the power 1 or -1, as a number and powers of run-time scalars."""
    op = value.op
    if value.constant:
        return float(value.constant) ** power, {}
    if op is None or op.name not in ("mul", "div"):
        return 1.0, {value: power}
    (x, left), (y, right) = (
        _factors(op.operands[0], power),
        _factors(op.operands[1], power * (1 if op.name == "mul" else -1)),
    )
    return x * y, {each: left.get(each, 0) + right.get(each, 0) for each in (*left, *right)}


def _joined(kind: Literal["plus", "times"], a: Form, b: Form, sign: int) -> Form:
    """The rates of a, plus or minus those of b."""
    if any(each.moves and each.kind != kind for each in (a, b)) or (a.moves and b.moves and a.axes != b.axes):
        return UNKNOWN
    rates = _sum(a.rates, b.rates, sign)
    return Form(kind, rates, (a if a.moves else b).axes, a.pure and b.pure) if rates else SAME


def _either(a: Form, b: Form) -> Form:
    """The form of a choice between two values."""
    for own, other in ((a, b), (b, a)):
        if (other.kind, own.kind) in (("zero", "times"), ("huge", "plus"), ("zero", "zero"), ("huge", "huge")):
            return own._replace(pure=False)
    if a.moves or b.moves:
        return a._replace(pure=False, partial=a.partial or b.partial) if a.agrees(b) else UNKNOWN
    return SAME


class Shifts:
    """The forms of a block's values, given those of some. `shared` has the values with several users."""

    def __init__(self, given: Mapping[Value, Form], shared: Container[Value] = ()) -> None:
        self._given, self._forms, self._shared = given, dict(given), shared
        self.writes_move = False

    def of(self, value: Value) -> Form:
        if value in self._forms:
            return self._forms[value]
        source = value
        while source.op is not None and source.op.name == "broadcast":
            source = source.op.operands[0]
        number = source.constant
        return SAME if number is None else ZERO if number == 0 else Form("huge") if abs(number) >= _HUGE else SAME

    def run(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if op.name in WRITES:
                self.writes_move |= any(self.of(value).moves for value in op.operands)
            elif op.blocks:
                self._nested(op)
            elif op.operands:
                form = self._form(op, [*map(self.of, op.operands)])
                form = form._replace(partial=self._is_partial(op)) if form.kind == "times" else form
                self._forms.update((result, self._given.get(result, form)) for result in op.results)

    def _is_partial(self, op: Op) -> bool:
        moving = [x for x in op.operands if self.of(x).moves]
        masks = op.name in ("where", "mul", "dot") and any(x.shape and x not in moving for x in op.operands[:2])
        return any(self.of(x).partial or (masks and x in self._shared) for x in moving)

    def _nested(self, op: Op) -> None:
        """A carried value starts with the form of its first value, and must keep the one that it has after a step."""
        places = carried(op)
        for _ in range(1 if op.name == "if" else len(places) + 2):
            self._forms.update(
                (param, self.of(first)) for _, param, first, _ in _looped(op) if param not in self._forms
            )
            for block in op.blocks:
                self.run(block.ops)
            after = {param: _either(self.of(param), self.of(last)) for _, param, _, last in _looped(op)}
            if all(form.agrees(self.of(param)) for param, form in after.items()):
                break
            self._forms.update(after)
        steered = any(self.of(value).moves for value in (op.operands[0], *op.blocks[0].yields[: op.name == "while"]))
        self.writes_move |= steered
        self._forms.update((result, _either(self.of(first), self.of(last))) for result, first, *_, last in places)

    def _form(self, op: Op, forms: Sequence[Form]) -> Form:
        a, b = forms[0], forms[-1]
        if op.name == THROUGH:
            return forms[1] if forms[1:] else SAME
        if UNKNOWN in forms:
            return UNKNOWN
        match op.name:
            case "cast" if op.result.dtype.is_float:
                return a
            case "broadcast":
                return a
            case "reshape" | "transpose":
                return self._rearranged(op, a)
            case "pad":
                return _either(a, b)
            case "where":
                return UNKNOWN if a.moves else b if a.kind == "guard" and not forms[1].moves else _either(forms[1], b)
            case "mul" if ZERO in forms:
                return ZERO
        return self._arithmetic(op, forms) if any(form.moves for form in forms) else SAME

    def _rearranged(self, op: Op, form: Form) -> Form:
        if not form.axes:
            return form
        if op.name == "transpose":
            return form._replace(axes=tuple(op.attrs["order"].index(axis) for axis in form.axes))
        before, after = ([(i, x) for i, x in enumerate(v.type.axes) if x != UNIT] for v in (op.operands[0], op.result))
        if [axis for _, axis in before] != [axis for _, axis in after]:
            return UNKNOWN
        places = {old: new for (old, _), (new, _) in zip(before, after, strict=True)}
        return form._replace(axes=tuple(places[axis] for axis in form.axes))

    def _arithmetic(self, op: Op, forms: Sequence[Form]) -> Form:
        a, b, name = forms[0], forms[-1], op.name
        kinds = {form.kind for form in forms}
        if name in ("add", "sub"):
            return _either(a, b) if "times" in kinds else _joined("plus", a, b, 1 if name == "add" else -1)
        if name in ("mul", "div") and "plus" in kinds:
            form, other = (a, op.operands[1]) if a.moves else (b, op.operands[0])
            if other.shape or (a.moves and b.moves) or (name == "div" and b.moves):
                return UNKNOWN
            return _scaled(form, "plus", *_factors(other, 1 if name == "mul" else -1))
        if name in ("mul", "div"):
            return _joined("times", a, b, 1 if name == "mul" else -1)
        if name in ("maximum", "minimum"):
            return _either(a, b)
        if name in COMPARISONS and kinds in ({"plus", "huge"}, {"times", "zero"}):
            return Form("guard") if name in ("eq", "le") and a.moves and not a.partial else SAME
        if name == "reduce" and op.attrs["axis"] not in a.axes and (a.kind == "times" or op.attrs["kind"] != "add"):
            return a._replace(pure=False)
        if name == "dot":
            return self._product(*forms)
        unary = _UNARY.get((name, a.kind))
        return UNKNOWN if unary is None else _scaled(a, *unary)

    def _product(self, a: Form, b: Form, accumulator: Form = ZERO) -> Form:
        if 1 in a.axes or 0 in b.axes or (a.moves and b.moves):
            return UNKNOWN
        return _either(_joined("times", a, b, 1), accumulator)


_UNARY: dict[tuple[str, str], tuple[Literal["plus", "times"], float]] = {
    ("neg", "plus"): ("plus", -1.0),
    ("exp", "plus"): ("times", 1.0),
    ("exp2", "plus"): ("times", math.log(2)),
    ("neg", "times"): ("times", 1.0),
    ("reciprocal", "times"): ("times", -1.0),
    ("log", "times"): ("plus", 1.0),
    ("log2", "times"): ("plus", 1 / math.log(2)),
}


def _looped(op: Op) -> list[list[Value]]:
    return [] if op.name == "if" else carried(op)


def only_stabilises(body: Block, maximum: Value) -> bool:
    """Whether nothing that a program writes changes with one of its outermost values."""
    shifts = Shifts({maximum: moved(maximum, "maximum")}, {x for x, own in users(body).items() if len(own) > 1})
    shifts.run(body.ops)
    return not shifts.writes_move
