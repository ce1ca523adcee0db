"""The forms in which a value of a loop's step can depend on those that the loop carries."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from pantile.ir.core import Value

Axes = tuple[int, ...]
"""For each axis of an extreme that is longer than 1, the axis of some value along which it runs."""


@dataclass(frozen=True, eq=False)
class Rate:
    """`number` times some scalars that no step changes, each to the power 1 or -1."""

    number: float = 1.0
    factors: tuple[tuple[Value, int], ...] = ()

    def __eq__(self, other: object) -> bool:
        close = isinstance(other, Rate) and math.isclose(self.number, other.number, rel_tol=1e-6)
        return close and isinstance(other, Rate) and self.factors == other.factors

    def times(self, other: Rate, power: int = 1) -> Rate:
        factors = [*self.factors, *((value, own * power) for value, own in other.factors)]
        ordered = sorted(factors, key=lambda factor: (id(factor[0]), factor[1]))
        return Rate(self.number * other.number**power, tuple(ordered))


@dataclass(frozen=True)
class Shift:
    """`rate * (old * the extreme before the step + new * its update)`, with a rate whose number is positive."""

    place: int
    axes: Axes
    rate: Rate = field(default_factory=Rate)
    old: int = 0
    new: int = 0
    update: Value | None = None


@dataclass(frozen=True)
class Extreme:
    """A carried value that is not a sum: as the step got it, or its `update`, perhaps by comparison with `source`."""

    place: int
    axes: Axes
    update: Value | None = None
    source: Value | None = None


@dataclass(frozen=True)
class Exponent:
    """A shift, plus something that depends on no carried value unless it is `pure`."""

    shift: Shift
    pure: bool


@dataclass(frozen=True)
class Weight:
    """`exp(shift)`, times something that depends on no carried value unless it is `pure`."""

    shift: Shift
    pure: bool


@dataclass(frozen=True)
class Sum:
    """The sum at `place` times `exp(scale)`. If it `adds`, also terms with the factor `exp(shift)`.

    `axes` are those along which the sum itself runs, unless a reshape has split or merged them.
    """

    place: int
    scale: Shift | None = None
    adds: bool = False
    shift: Shift | None = None
    axes: Axes | None = None


@dataclass(frozen=True)
class Last:
    """A sum at the last live position along `axis`, and 0 at the others."""

    total: Sum
    axis: int


@dataclass(frozen=True)
class Better:
    """Whether `source` beats the extreme as the step got it."""

    extreme: Extreme
    kind: str
    strict: bool
    source: Value

    def negated(self) -> Better:
        return replace(self, kind="minimum" if self.kind == "maximum" else "maximum", strict=not self.strict)


@dataclass(frozen=True)
class Magnitude:
    extreme: Extreme


@dataclass(frozen=True)
class Infinite:
    """`truth` where the extreme is infinite, as it is until it has met a number."""

    extreme: Extreme
    truth: bool


@dataclass(frozen=True)
class Pick:
    place: int
    better: Better


@dataclass(frozen=True)
class Either:
    key: Hashable
    then: Form
    otherwise: Form


Form = Extreme | Exponent | Weight | Sum | Last | Better | Magnitude | Infinite | Pick | Either | None
"""None depends on no carried value."""


def alternatives(form: Form) -> Iterator[Form]:
    if isinstance(form, Either):
        yield from (*alternatives(form.then), *alternatives(form.otherwise))
    else:
        yield form


def choice_keys(form: Form) -> set[Hashable]:
    return {form.key} | choice_keys(form.then) | choice_keys(form.otherwise) if isinstance(form, Either) else set()


def on_path(form: Form, taken: Mapping[Hashable, bool]) -> Form:
    while isinstance(form, Either):
        form = form.then if taken[form.key] else form.otherwise
    return form


def scaled(shift: Shift, rate: Rate, power: int = 1) -> Shift:
    product = shift.rate.times(rate, power)
    sign = -1 if product.number < 0 else 1
    return replace(shift, rate=replace(product, number=abs(product.number)), old=sign * shift.old, new=sign * shift.new)


def plus(a: Shift, b: Shift) -> Shift | None:
    alike = (a.place, a.axes, a.rate) == (b.place, b.axes, b.rate) and len({a.update, b.update} - {None}) < 2
    return replace(a, old=a.old + b.old, new=a.new + b.new, update=a.update or b.update) if alike else None


def add(a: Form, b: Form) -> Form:
    match a, b:
        case Sum() as total, None | Weight():
            shift = b.shift if isinstance(b, Weight) else None
            return replace(total, adds=True, shift=shift) if not total.adds or total.shift == shift else None
        case Exponent(shift), None:
            return Exponent(shift, False)
        case Exponent(own, pure), Exponent(other, other_pure):
            return Exponent(both, pure and other_pure) if (both := plus(own, other)) else None
        case Weight(own), Weight(other) if own == other:
            return Weight(own, False)
    return None
