"""The structured SSA form that all three levels share.

At the tile level a value is a tile that belongs to a whole program. At the scheduled level it belongs to a warp role,
and its type says where it lies. At the thread level it belongs to one thread, and is a scalar or a vector of
registers: a type with no axis or one, and no extent.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pantile.ir.dtypes import DType
from pantile.ir.errors import Location
from pantile.ir.layout import SCALAR, Layout

if TYPE_CHECKING:
    from pantile.ir.scheduled import Storage


@dataclass(frozen=True, slots=True)
class Axis:
    """An axis of `size` elements, of which the first `extent` are live (all, when it is None).

    `extent` is an int32 scalar in `0..size`. Only `Axis(1)`, with no extent, broadcasts. `name` is that of the tile
    size that the axis has, and does not count when axes are compared.
    """

    size: int
    extent: Value | None = None
    name: str | None = field(default=None, compare=False, kw_only=True)


UNIT = Axis(1)


@dataclass(frozen=True, slots=True)
class Type:
    """From the planned level on, a tile is in registers as `layout` says, unless it has a `storage`.

    Neither counts when types are compared: `layout_rules` has what each op asks of them.
    """

    dtype: DType
    axes: tuple[Axis, ...] = ()
    layout: Layout = field(default=SCALAR, compare=False)
    storage: Storage | None = field(default=None, compare=False)
    shape: tuple[int, ...] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple([axis.size for axis in self.axes]))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @staticmethod
    def of(dtype: DType, *shape: int) -> Type:
        return Type(dtype, tuple(Axis(size) for size in shape))


@dataclass(frozen=True, slots=True)
class Facts:
    """Every element of an integer value lies in `low..high` and is a multiple of `divisor`."""

    low: int
    high: int
    divisor: int = 1


@dataclass(eq=False, slots=True)
class Value:
    """The result of `op`, or a parameter of a block when `op` is None."""

    type: Type
    op: Op | None = field(default=None, repr=False)
    facts: Facts | None = None
    name: str | None = None  # the Python variable that held it, for readable output

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def constant(self) -> Any:
        """A number for a constant scalar, a tuple for a constant vector, otherwise None."""
        return self.op.attrs["value"] if self.op is not None and self.op.name == "constant" else None


@dataclass(eq=False, slots=True)
class Op:
    name: str
    operands: list[Value]
    attrs: dict[str, Any]
    results: list[Value] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    location: Location | None = None

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only


@dataclass(eq=False, slots=True)
class Block:
    """Ops in order. `yields` go back to the op that owns the block."""

    params: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every op at every depth, each before those that it contains."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()

    def nested(self, around: tuple[Op, ...] = ()) -> Iterator[tuple[Op, tuple[Op, ...]]]:
        """The same, each with the ops that contain it, outermost first."""
        for op in self.ops:
            yield op, around
            for block in op.blocks:
                yield from block.nested((*around, op))
