"""Spans: ranges of a named dimension, which take the place of pointers and edge masks."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any, NoReturn

from pantile.ir import integers
from pantile.ir.core import UNIT, Axis, Facts
from pantile.language import tiles
from pantile.language.context import current, error
from pantile.language.maths import cdiv
from pantile.language.origins import Blame, Origin, TileSize, named
from pantile.language.tiles import Tile, as_scalar, clamped, static


def known(tile: Tile) -> Facts:
    return integers.facts(tile._value)


def assumed(tile: Tile, low: int, high: int) -> Tile:
    integers.assume(tile._value, low, high)
    return tile


class Span:
    """A range of positions along a dimension: `size` of them, of which the first `extent` are live.

    `span + n` shifts it and `span * n` spreads it out; what then falls outside a tensor reads as 0 and is not
    written. `span[a:b]` is a part of it, counted from its start. `span // n` has a position for each block of n.
    """

    __slots__ = ("_dim", "_grain", "_inside", "_length", "_origin", "_size", "_skipped", "_start", "_step")
    __array_ufunc__ = None

    def __init__(
        self, origin: Origin, start: Tile, length: Tile, size: int | None, inside: bool = True, grain: int | None = None
    ) -> None:
        self._dim, self._start, self._length = origin.dim, start, length
        self._origin: Origin | None = origin  # None for a part of a given size, which may meet any axis
        self._size = size  # None: as large as the whole dimension's tile, less `_skipped`
        self._skipped = 0
        self._step: Tile | None = None
        self._inside = inside  # every live position is within the dimension
        self._grain = grain  # unless it reaches the dimension's end, its length is a multiple of this; 0: it does

    def _but(self, **changes: Any) -> Span:
        other = copy.copy(self)
        for name, value in changes.items():
            setattr(other, "_" + name, value)
        return other

    def _irregular(self, **changes: Any) -> Origin | None:
        return self._origin and replace(self._origin, regular=False, **changes)

    def _reveal(self, name: str) -> Any:
        """An attribute, as the kernel reads it."""
        if name in ("start", "stop", "extent", "size"):
            blame = {"start": Blame.STARTED, "stop": Blame.PLACED}.get(name, Blame.MEASURED)
            current().note(self._origin, blame, f"this is the {name} of one tile of {{}}", wholes=name == "size")
        if name == "size":
            return TileSize(self.size, (self._origin and self._origin.tile) or self._dim)
        return getattr(self, name)

    @property
    def size(self) -> int:
        """The length of a tile made from this span, known at compile time."""
        return self._size or max(current().whole(self._dim)[0] - self._skipped, 1)

    @property
    def start(self) -> Tile:
        """The first position."""
        return self._start

    @property
    def extent(self) -> Tile:
        """How many positions are live."""
        return self._length

    @property
    def stop(self) -> Tile:
        """The position after the last live one."""
        if self._step is not None:
            return self._start + self._length * self._step
        stop = self._start + self._length
        if self._inside and known(self._start).low >= 0:
            assumed(stop, 0, max(current().limit, known(self._start).high))
        if self._size and self._grain == self._size and integers.is_multiple(self._start._value, self._size):
            current().stops[stop._value, self._dim] = self._size
        return stop

    @property
    def index(self) -> Tile:
        """The positions, as a tile of integers."""
        steps = tiles.iota(self._axis())
        index = self._start + (steps if self._step is None else steps * self._step)
        return Tile(index._value, self._dim if self._inside else None, index._axes)

    def narrow(self, start: Tile | int | None = None, stop: Tile | int | None = None) -> Span:
        """The part that lies in `start..stop`, which are positions of the dimension and may be run-time values."""
        self._contiguous("narrowed")
        end, first = self.stop, self._start
        if start is not None:
            first = clamped(as_scalar(start, "start"), first, end).astype(end.dtype)
        if stop is not None:
            end = clamped(as_scalar(stop, "stop"), first, end).astype(end.dtype)
        grain = self._grain if stop is None and (start is None or self._grain == 0) else None
        if isinstance(stop, Tile) and start is None and self._grain == 0 and first._value.constant == 0:
            grain = current().stops.get((stop._value, self._dim))
        if start is not None:
            current().note(self._origin, Blame.ARRANGED, "this moves the start of one tile of {}")
        length = assumed(end - first, 0, known(self._length).high)
        return self._but(start=first, length=length, grain=grain, origin=self._irregular())

    def pad(self) -> Span:
        """The span with all `size` positions live. Those outside a tensor read as 0 and are not written."""
        size, origin = self.size, self._irregular(loose=True)
        current().note(origin, Blame.ARRANGED, "this fills up a tile of {}", wholes=True)
        length = tiles.as_tile(size, self._length.dtype)
        return self._but(length=length, size=size, inside=False, grain=None, origin=origin)

    def _contiguous(self, what: str) -> None:
        if self._step is not None:
            raise error(f"a strided span cannot be {what}; do that before giving it a stride")

    def _axis(self) -> Axis:
        context, size = current(), self.size
        if context.threaded:
            raise error("a thread's values have no spans; use the span's start, stop and extent")
        whole = self._size is None and self._length._value is context.size(self._dim)
        axis, origin = tiles.make_axis(size, Tile(context.whole(self._dim)[1]) if whole else self._length), self._origin
        if origin is None:
            return replace(axis, name=self._dim)
        if (origin.kind == "whole" and self._dim.isdigit()) or (axis == UNIT and not origin.is_free):
            return axis
        return named(axis, origin)

    def _flush(self, size: int) -> bool:
        """Whether a tile of `size` from its start is cut short only by the dimension's end."""
        return self._grain == 0 or self._grain == size == self._size

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, slice):
            if key is None or isinstance(key, tuple):
                return self.index[key]
            raise error(f"a span takes a slice, got {key!r}; for one position, write span.start + i")
        self._contiguous("sliced")
        if any(isinstance(bound, int) and bound < 0 for bound in (key.start, key.stop)):
            raise error("a negative index never wraps in a kernel; count from the start, with pt.size if need be")
        dynamic = isinstance(key.start, Tile) or isinstance(key.stop, Tile)
        part = self._dynamic_slice(key) if dynamic else self._static_slice(key.start or 0, key.stop)
        step = 1 if key.step is None else static(key.step, "a slice's step")
        if step < 1:
            raise error(f"a slice's step must be positive, got {step}")
        if key.start is not None or key.stop is not None or step != 1:
            current().note_slice(self._origin, key.start, key.stop)
            part = part._but(origin=None if part._size or step != 1 else self._irregular(loose=True))
        if step == 1:
            return part
        return part._but(
            size=cdiv(part.size, step), length=cdiv(part._length, step), step=tiles.as_tile(step), grain=None
        )

    def _static_slice(self, first: int, last: int | None) -> Span:
        if self._size is not None:
            last = self._size if last is None else min(last, self._size)
        if last is None:
            rest = tiles.binary("maximum", self._length - first, 0)
            grain = self._grain if self._grain == 0 or first == 0 else None
            return self._but(start=self._start + first, length=rest, skipped=self._skipped + first, grain=grain)
        if last <= first:
            raise error(f"the slice {first}:{last} is empty")
        grain = last - first if self._flush(self._size or 0) and (self._size or self._grain == 0) else None
        length = clamped(self._length - first, 0, last - first)
        return self._but(start=self._start + first, length=length, size=last - first, grain=grain)

    def _dynamic_slice(self, key: slice) -> Span:
        def position(bound: Any) -> Tile | None:
            if bound is None:
                return None
            return self._start + clamped(as_scalar(bound, "a slice's bound"), 0, self._length).astype(self._start.dtype)

        return self.narrow(position(key.start), position(key.stop))

    def __add__(self, offset: Any) -> Span:
        shift = as_scalar(offset, "a span's shift")
        start, facts = self._start + shift, known(shift)
        inside = self._inside and facts.high <= 0 and known(start).low >= 0
        return self._but(start=start, inside=inside, grain=self._grain if facts.low >= 0 else None)

    def __sub__(self, offset: Any) -> Span:
        return self + -as_scalar(offset, "a span's shift")

    def __mul__(self, stride: Any) -> Span:
        factor = as_scalar(stride, "a span's stride")
        if factor._value.constant == 1:
            return self
        step = factor if self._step is None else self._step * factor
        return self._but(start=self._start * factor, step=step, inside=False, grain=None)

    def __floordiv__(self, divisor: Any) -> Span:
        self._contiguous("divided")
        context, block, size = current(), static(divisor, "a span's divisor"), self.size
        if block < 1:
            raise error(f"a span's divisor must be positive, got {block}")
        if (self._size is not None and size % block) or not integers.is_multiple(self._start._value, block):
            raise error(
                f"// {block} needs a span whose start and size are multiples of {block}; "
                f"give multiple_of={block} where it is made. For its positions, write span.index // {block}"
            )
        context.note(self._origin, Blame.ARRANGED, "this counts the blocks in one tile of {}")
        dim = f"{self._dim}/{block}"
        exists = dim in context.program.dims and not set(self._dim) & set("+-")
        whole_blocks = exists and self._grain is not None and self._grain % block == 0
        return self._but(
            dim=dim if exists else self._dim,
            start=self._start // block,
            length=cdiv(self._length, block),
            size=cdiv(size, block),
            inside=self._inside and exists,
            grain=(self._grain or 0) // block if whole_blocks else None,
            origin=self._irregular(dim=dim, tile=None, loose=True),
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __iter__(self) -> NoReturn:
        raise error("a span cannot be iterated over or unpacked; to loop over its tiles, use pt.steps(span)")

    def __lt__(self, other: Any) -> NoReturn:
        raise error("a span cannot be compared; its positions are span.index")

    __le__ = __gt__ = __ge__ = __lt__

    def __eq__(self, other: object) -> bool:
        return self < other if isinstance(other, Span | Tile | int) else False

    def __repr__(self) -> str:
        return f"a span of {self._dim} (its positions are span.index)"


def dimension(name: Any) -> str:
    if not isinstance(name, str):
        raise error(f"expected the name of a dimension, got {name!r}")
    dim = name.replace(" ", "")
    current().size(dim)
    return dim


def size(dim: str) -> Tile:
    """The size of a dimension, as a run-time integer."""
    return Tile(current().size(dimension(dim)))


def span(dim: str, start: Tile | int | None = None, *, size: int | None = None) -> Span:
    """All of a dimension, or what lies from `start` on; with `size`, at most that many positions.

    Without `size`, a tile made from it holds the whole dimension, and the kernel is compiled for that size's bucket.
    """
    dim = dimension(dim)
    length = Tile(current().size(dim))
    origin = Origin(dim, "whole", dim, loose=dim in current().unnamed)
    whole = Span(origin, tiles.as_tile(0, length.dtype), length, None, grain=0)
    rest: Span = whole if start is None else whole[start:]
    return rest if size is None else rest._static_slice(0, static(size, "size"))._but(origin=None)


def unravel(index: Span | Tile, sizes: str | tuple[Tile | int, ...]) -> tuple[Tile, ...]:
    """The row-major coordinates of flat positions in an array of `sizes`: dimension names, or integers."""
    rest = index.index if isinstance(index, Span) else tiles.as_index(index, "index")
    coordinates = []
    for each in reversed([size(dim) for dim in sizes.split()][1:] if isinstance(sizes, str) else sizes[1:]):
        rest, coordinate = divmod(rest, each)
        coordinates.append(coordinate)
    return (rest, *reversed(coordinates))
