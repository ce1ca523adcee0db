"""Which dimension each axis of a tile runs along, and the places where a kernel could tell how large its tiles are.

Origins live on the tracer's tiles. Only their names reach the IR, whose equal ops are made once whatever their axes
are called.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

from pantile.ir.core import UNIT, Axis
from pantile.ir.errors import Location

PADDING = "[-1] is the last live element, and after .pad(0) the others read as 0"
_ALIKE = "load both by one span if the dimensions are meant to be the same"


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a span came from.

    Attributes:
        kind: Whether it is all of the dimension, a program's tile or a step's.
        tile: The entry of `Schedule.tile` that gives its size, unless the kernel does.
        depth: How many run-time loops and branches are around the line that made it.
        loose: A whole dimension that may meet any other that is whole, by position.
        regular: Its tiles start at multiples of their size, and only the dimension's end cuts one short.
        family: Is shared by the spans that are shifted or narrowed from one.
    """

    dim: str
    kind: Literal["whole", "grid", "step"]
    tile: str | None = None
    depth: int = 0
    loose: bool = False
    regular: bool = True
    family: object = field(default_factory=object)

    @property
    def is_free(self) -> bool:
        return self.tile is not None and self.kind != "whole"


@dataclass(frozen=True, slots=True, eq=False)
class Named(Axis):
    """An axis with its origin. It equals the same axis without one."""

    origin: Origin | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Axis) and self.size == other.size and self.extent is other.extent

    __hash__ = Axis.__hash__


class TileSize(int):
    """The size of an axis as a kernel reads it. An axis that is made from it keeps the name; arithmetic drops it."""

    name: str | None

    def __new__(cls, size: int, name: str | None = None) -> TileSize:
        self = super().__new__(cls, size)
        self.name = name
        return self


class Blame(IntEnum):
    """How likely a use is to be the mistake, in a kernel that depends on a tile size."""

    CARRIED = 1
    ARRANGED = 2
    WRITTEN = 3
    STARTED = 4
    PLACED = 5
    STEP_REDUCED = 6
    MEASURED = 7
    REDUCED = 8
    PICKED = 9


class Use(NamedTuple):
    """A line that could tell one size of `tile` from another. `what` says how."""

    tile: str
    blame: Blame
    what: str
    location: Location | None


class Pick(NamedTuple):
    """A constant index into an axis of `size` elements, which may be live for fewer."""

    origin: Origin
    size: int
    position: int
    location: Location | None


def origin_of(axis: Axis) -> Origin | None:
    return axis.origin if isinstance(axis, Named) else None


def named(axis: Axis, origin: Origin | None) -> Axis:
    if origin is origin_of(axis):
        return axis
    if origin is None:
        return Axis(axis.size, axis.extent, name=axis.name)
    return Named(axis.size, axis.extent, origin, name=origin.tile or origin.dim)


def sized(size: int) -> Axis:
    """An axis of a size that the kernel gave."""
    return Axis(int(size), name=size.name if isinstance(size, TileSize) else None)


def plain(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple([Axis(axis.size, axis.extent, name=axis.name) if type(axis) is Named else axis for axis in axes])


def like(axes: Sequence[Axis], models: Sequence[Axis]) -> tuple[Axis, ...]:
    """The axes, each with the origin of its model."""
    return tuple([named(axis, origin_of(model)) for axis, model in zip(axes, models, strict=True)])


def differ(a: Axis, b: Axis) -> bool:
    """Whether two axes run along different dimensions, and so must not meet."""
    x, y = origin_of(a), origin_of(b)
    if x is None or y is None or x.dim == y.dim:
        return False
    return not (x.kind == y.kind == "whole" and (x.loose or y.loose))


def spelled(axes: Sequence[Axis]) -> str:
    """A shape, by the names of its dimensions."""
    return f"[{', '.join(_dim(axis) or str(axis.size) for axis in axes)}]"


def clash(left: Sequence[Axis], right: Sequence[Axis]) -> str | None:
    """What is wrong, and the likely fix, if tiles with these axes must not broadcast together."""
    pair = next(((a, b) for a, b in zip(reversed(left), reversed(right), strict=False) if differ(a, b)), None)
    if pair is None:
        return None
    fix = _fix(right, left) or _fix(left, right) or f"give each an axis of its own with [:, None], or {_ALIKE}"
    shapes = f"{spelled(left)} and {spelled(right)}"
    return f"an axis of {_dim(pair[0])} meets one of {_dim(pair[1])}, as {shapes} line up from the right; {fix}"


def inner_clash(a: Sequence[Axis], b: Sequence[Axis]) -> str | None:
    """The same for the two operands of a `dot`."""
    if not differ(a[-1], b[-2]):
        return None
    flips = {(-1, -1): "the second operand", (-2, -2): "the first operand", (-2, -1): "both operands"}
    flip = next((text for (i, j), text in flips.items() if _dim(a[i]) == _dim(b[j]) is not None), None)
    fix = f"transpose {flip} with {'.T' if len(a) == len(b) == 2 else '.mT'}" if flip else _ALIKE
    return f"an axis of {_dim(a[-1])} meets one of {_dim(b[-2])} in the dot of {spelled(a)} and {spelled(b)}; {fix}"


def _dim(axis: Axis) -> str | None:
    origin = origin_of(axis)
    return origin.dim if origin else None


def _fix(axes: Sequence[Axis], onto: Sequence[Axis]) -> str | None:
    """How to rearrange one tile so that its dimensions stand where the other's do."""
    own, wanted = [_dim(axis) for axis in axes if axis != UNIT or _dim(axis)], [_dim(axis) for axis in onto]
    if not all(dim in wanted for dim in own):
        return None
    places = [wanted.index(dim) for dim in own]
    if places != sorted(places):
        return f"transpose the {spelled(axes)} tile with {'.T' if len(axes) == 2 else '.transpose(...)'}"
    key = ", ".join(":" if i in places else "None" for i in range(len(wanted)))
    if len(own) == len(axes):
        return f"index the {spelled(axes)} tile with [{key}]"
    return f"the {spelled(axes)} tile should be laid out as [{key}] would"
