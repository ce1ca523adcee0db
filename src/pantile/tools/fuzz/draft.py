"""A program that is being generated, and what is known of its values.

Every result must be the same in whatever order a target adds, and whether or not it fuses. So each value has a bound,
and one that would make a sum or a product round is first `tamed` to small whole numbers.

Axes are paired by their sizes alone. So each span is sliced to its size, which leaves it unnamed, and whole dimensions
of one size are one dimension.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import ml_dtypes

from pantile.ir.dtypes import (
    BY_NAME,
    DType,
    bfloat16,
    bool_,
    float4_e2m1fn,
    float8_e8m0fnu,
    float16,
    float32,
    int32,
    limits,
    uint64,
)
from pantile.tools.fuzz.cases import INDENT, Layout, Tensor

T = TypeVar("T")

EXACT = 2**22
"""Whole numbers up to this add without rounding in float32, even on tensor cores."""

GENERAL = tuple(dtype for dtype in BY_NAME.values() if dtype not in (float4_e2m1fn, float8_e8m0fnu))
"""The dtypes that any value may have. `formats` has statements for the others."""

DTYPES = (*GENERAL, *[float32, int32] * 4, *[float16, bfloat16] * 2)
_LAYOUTS: dict[Layout, float] = {"dense": 5, "padded": 8, "transposed": 3, "misaligned": 1, "spaced": 0.5}
_ALIGNED: dict[Layout, float] = {"padded": 5, "transposed": 1}
_MOST_ELEMENTS = 8192
_MOST_ODD = 45  # lanes are split in powers of two, so each thread holds the product of a tile's odd factors


@dataclass(frozen=True)
class Span:
    """`text` gives a span of `dim` with `size` positions. One of the grid has its program's `number`."""

    text: str
    dim: str
    size: int
    number: str | None = None


@dataclass(frozen=True)
class Axis:
    """An axis that is `partial` may be partly live. `span` is one that it came from."""

    size: int
    partial: bool = False
    span: Span | None = None

    @staticmethod
    def of(span: Span) -> Axis:
        return Axis(span.size, True, span)

    @property
    def is_unit(self) -> bool:
        return self.size == 1 and not self.partial


Axes = tuple[Axis, ...]


@dataclass(frozen=True)
class Value:
    """An expression. `bound` and `settled` are as for a `Tensor`."""

    text: str
    dtype: DType
    axes: Axes = ()
    bound: float = math.inf
    settled: bool = True

    def __str__(self) -> str:
        return self.text

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    def fits(self, axes: Axes) -> bool:
        """Whether it broadcasts onto these axes."""
        pairs = zip(self.axes[::-1], axes[::-1])
        return len(self.axes) <= len(axes) and all(a.is_unit or (a.size == b.size and not b.is_unit) for a, b in pairs)


@dataclass
class Variable:
    """A name that loops and branches update. Its updates may still add `room` to its magnitude."""

    value: Value
    room: float
    form: int | None = None  # which of the ways to accumulate it keeps to


def spelled(dtype: DType) -> str:
    return "pt.bool_" if dtype is bool_ else f"pt.{dtype}"


def largest_whole(dtype: DType) -> int:
    """The dtype holds every whole number from 0 to this."""
    if not dtype.is_float:
        return limits(dtype)[1]
    return 2 << int(ml_dtypes.finfo(dtype.numpy).nmant)  # type: ignore[no-untyped-call, unused-ignore]


def joined(*values: Value) -> Axes:
    """The axes that values broadcast to."""
    axes = [Axis(1)] * max(len(value.axes) for value in values)
    for value in values:
        for i, axis in enumerate(value.axes, len(axes) - len(value.axes)):
            axes[i] = Axis(max(axes[i].size, axis.size), axes[i].partial or axis.partial, axes[i].span or axis.span)
    return tuple(axes)


def is_small(axes: Sequence[Axis]) -> bool:
    """Whether a tile with these axes is within the compiler's limits, and cheap to simulate."""
    count = math.prod(axis.size for axis in axes)
    return len(axes) <= 4 and count <= _MOST_ELEMENTS and count // (count & -count) <= _MOST_ODD


class Draft:
    """With `matrices`, sizes and dtypes are mostly ones that matrix instructions take.

    A `regular` program also has few of the oddities that keep a loop from TMA and wgmma.
    A `knotted` one is mostly loads, in loops and branches within each other.
    One that `accumulates` mostly has loops that can be split.
    """

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.matrices = self.chance(0.55)
        self.regular = self.chance(0.65 if self.matrices else 0.35)
        self.knotted = self.chance(0.4 if self.matrices or not self.regular else 0.9)
        self.accumulates = seed % 7 == 6
        self.wide = self.chance(0.04)  # whether a dimension is so long that positions are int64
        self.usual = self.pick(float16, bfloat16)  # a dtype that recurs, so that tensors can
        self.lines: list[str] = []
        self.tensors: list[Tensor] = []
        self.loads: dict[Value, str] = {}
        self.stepped: list[str] = []  # dimensions
        self.sizes: dict[str, int] = {}
        self.tiles: dict[str, int] = {}
        self.windows: dict[str, int] = {}  # the schedule's `privatize`
        self.batch = 0  # dimensions
        self.owners: list[Span] = []  # the grid's axes; for a position, a span of size 0
        self.programs = 1
        self.values: list[Value] = []  # in scope, as are the next three
        self.spans: list[Span] = []
        self.integers: list[str] = []
        self.variables: list[Variable] = []
        self.depth = 0
        self.opening = 0  # the line at which the latest block begins
        self.trips = 1  # the most times that the present line runs in one program
        self._names = 0

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def odd(self, probability: float) -> bool:
        return self.chance(probability / 6 if self.regular else probability)

    def pick(self, *choices: T) -> T:
        return self.random.choice(choices)

    def weighted(self, weights: Mapping[T, float]) -> T:
        return self.random.choices(list(weights), list(weights.values()))[0]

    def between(self, low: int, high: int) -> int:
        return self.random.randint(low, high)

    def name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def dim(self, size: int, *, fixed: bool = False) -> str:
        """A new dimension, which has a name unless it is fixed."""
        dim = str(size) if fixed else self.name("d")
        self.sizes[dim] = size
        return dim

    def side(self) -> int:
        """A size for an axis of a tile."""
        if self.chance(0.03):
            return self.pick(128, 256, 272, 320, 512)
        if self.regular:
            return self.pick(16, 32, 32, 48, 64, 64, 64) if self.matrices else self.pick(8, 16, 16, 32)
        if self.matrices and self.chance(0.93):
            return self.pick(16, 16, 32, 32, 32, 48, 64, 64, 64, 8, 24, 96)
        return self.pick(1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 16, 17, 24, 32, 32, 33, 40, 48, 64, 128)

    def length(self, tile: int, most: int) -> int:
        """A size for a dimension that takes up to `most` tiles, often at an edge."""
        whole = tile * self.between(1, most)
        sizes = [(0, 0.3), (1, 0.6), (whole, 5), (whole - 1 or 1, 2), (max(whole - tile, 0) + 1, 2)]
        sizes += [(self.between(1, whole), 2), (max(whole - 8, 1), 2)]
        sizes += [(max(whole - 16, 16), 8 * self.regular)]
        return self.random.choices([size for size, _ in sizes], [weight for _, weight in sizes])[0]

    def tensor(self, stem: str, dims: Sequence[str], dtype: DType, bound: float, **fields: Any) -> Tensor:
        layout = self.weighted(_LAYOUTS if self.odd(1) else _ALIGNED)
        tensor = Tensor(self.name(stem), tuple(dims), dtype, bound, layout=layout)
        self.tensors.append(replace(tensor, **fields))
        return self.tensors[-1]

    def line(self, text: str) -> None:
        self.lines.append(INDENT * self.depth + text)

    def let(self, text: str, dtype: DType, axes: Sequence[Axis], bound: float, settled: bool = True) -> Value:
        """Gives an expression a name, which later statements may use."""
        if not dtype.is_float:
            bound, settled = 1 if dtype is bool_ else bound if bound <= limits(dtype)[1] else math.inf, True
        value = Value(self.name("v"), dtype, tuple(axes), bound, settled)
        self.line(f"{value} = {text}")
        self.values.append(value)
        return value

    @contextmanager
    def block(self, heading: str, trips: int = 1) -> Iterator[None]:
        """The body of a loop or a branch, whose names end with it."""
        self.line(heading)
        outer = self.values, self.spans, self.integers, self.variables, self.depth, self.trips
        self.values, self.spans, self.integers = list(self.values), list(self.spans), list(self.integers)
        self.variables, self.depth, self.trips = list(self.variables), self.depth + 1, self.trips * max(trips, 1)
        self.line("pass")
        first = self.opening = len(self.lines)
        yield
        if len(self.lines) > first:
            del self.lines[first - 1]
        self.values, self.spans, self.integers, self.variables, self.depth, self.trips = outer

    def recent(self, wanted: Callable[[Value], object]) -> Value | None:
        """A value that is in scope, most often the last, so that statements form chains."""
        found = [value for value in self.values if wanted(value)]
        return None if not found else found[-1] if self.chance(0.65) else self.pick(*found)

    def integer(self, low: int, high: int) -> str:
        """A run-time integer in `low..high`."""
        scalars = [x.text for x in self.values if not x.axes and x.dtype is int32]
        source = self.pick(scalars[-1], *scalars) if scalars and self.chance(0.7) else self.pick(*self.integers)
        return f"({source} + {self.between(0, 40)}) % {high - low + 1}" + (f" + {low}" if low else "")

    def condition(self) -> str:
        """A run-time truth value."""
        tile = self.recent(lambda x: x.axes)
        match self.between(0, 7):
            case 0 if tile:
                test, number = self.pick("any", "all"), self.between(-3, 3)
                return f"pt.{test}({tile} > {abs(number) if tile.dtype is uint64 else number})"
            case 1:
                return f"({self.condition()} {self.pick('and', 'or', 'and not')} {self.condition()})"
            case 2:
                return "flag"
        return f"{self.integer(0, 2)} {self.pick('!=', '!=', '==')} 1"

    def tamed(self, x: Value, limit: float) -> Value:
        """x if it has whole numbers up to `limit`, which is at least 1. Otherwise such numbers that depend on it."""
        if x.bound <= limit:
            return x
        top = int(min(limit, self.pick(3, 5, 7)))
        if x.dtype.kind == "uint":
            return self.let(f"({x} % {top + 1}).astype({spelled(x.dtype)})", x.dtype, x.axes, top)
        text = f"{x}.astype(pt.int32) % {2 * top + 1} - {top}"
        return self.let(f"({text}).astype({spelled(x.dtype)})", x.dtype, x.axes, top)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.let(f"{x}.astype({spelled(dtype)})", dtype, x.axes, *after(x, dtype))

    def exactly(self, x: Value, dtype: DType, limit: float) -> Value:
        """x in another dtype, tamed."""
        return self.tamed(self.cast(self.tamed(x, min(limit, largest_whole(dtype))), dtype), limit)


def after(x: Value, dtype: DType) -> tuple[float, bool]:
    """The bound of x once it is converted, and whether it is settled."""
    if dtype is x.dtype:
        return x.bound, x.settled
    wraps = dtype.kind == "uint" and x.dtype.kind == "int"
    kept = x.bound <= largest_whole(dtype) and not wraps
    return x.bound if kept else math.inf, not (dtype.is_float and x.dtype.is_float) or (x.settled and kept)
