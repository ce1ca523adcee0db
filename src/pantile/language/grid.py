"""How work is shared among programs, and the loops within one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from pantile.ir import integers, limits
from pantile.ir.core import Block, Value
from pantile.ir.dtypes import int32, uint32, uint64
from pantile.ir.program import MEMBER, GridAxis
from pantile.language import signature
from pantile.language.context import Sweep, current, error
from pantile.language.maths import cdiv, maximum, minimum
from pantile.language.origins import Blame, Origin, TileSize
from pantile.language.promotion import promote
from pantile.language.spans import Span, assumed, dimension, known, span
from pantile.language.tensors import Tensor
from pantile.language.tiles import Tile, as_scalar, as_tile, clamped, select, static

_Item = TypeVar("_Item")


@dataclass
class Loop(Generic[_Item]):
    """What a `for` statement turns into a run-time loop: `item(i)` for i below `count`."""

    count: Tile
    item: Callable[[Tile], _Item]
    attrs: dict[str, Any] = field(default_factory=lambda: {"pipelined": False})
    sweep: Sweep | None = None

    def __iter__(self) -> Iterator[_Item]:
        raise error("a run-time loop has to stand directly in a for statement")

    def __reversed__(self) -> Loop[_Item]:
        high = max(known(self.count).high - 1, 0)

        def item(i: Tile) -> _Item:
            return self.item(assumed(self.count - 1 - i, 0, high) if high else i)

        return Loop(self.count, item, self.attrs, self.sweep and self.sweep._replace(falls=not self.sweep.falls))


def _names(names: Any) -> list[str]:
    if not isinstance(names, str) or not names.split():
        raise error(f'expected dimension names, as in "m n", got {names!r}')
    return [dimension(name) for name in names.split()]


def _tile_size(name: str, size: int | None, multiple_of: int = 1) -> int:
    if static(multiple_of, "multiple_of") < 1 or (size is not None and static(size, "size") < 1):
        raise error("a tile's size and multiple_of must be positive")
    if size is not None and size % multiple_of:
        raise error(f"size {size} is not a multiple of {multiple_of}")
    return int(size) if size is not None else current().tile(name, multiple_of)


def tile_size(name: str, *, multiple_of: int = 1) -> int:
    """The schedule's tile size for a dimension, or under any other name, as a compile-time integer."""
    if not isinstance(name, str):
        raise error(f"expected a name, got {name!r}")
    current().note(Origin(name, "step", name), Blame.PLACED, "this is the size of a tile of {}")
    return TileSize(_tile_size(name, None, multiple_of), name)


def _piece(whole: Span, number: Tile, size: int, exists: bool, kind: Literal["grid", "step"], name: str | None) -> Span:
    """Tile `number` of a span. One that `exists` begins before the span's end. `name` is its entry in the schedule."""
    offset = number * size
    if exists and integers.is_multiple(whole._length._value, size):
        length = as_tile(size)
    else:
        length = clamped(whole._length - offset, 0, size)
    # One that does not exist is empty, so it is flush only if it lies past the dimension's end.
    flush = whole._grain == 0 or (exists and whole._grain is not None and whole._grain % size == 0)
    start = whole._start + offset
    regular = flush and whole._inside and integers.is_multiple(start._value, size)
    origin = current().cut(whole._dim, kind, name, regular)
    return Span(origin, start, length, size, whole._inside, size if flush else None)


def tile(
    names: str, *, size: int | tuple[int | None, ...] | None = None, multiple_of: int = 1, reverse: bool = False
) -> Any:
    """This program's span of each named dimension, which becomes an axis of the grid.

    The schedule gives the tile size, rounded up to `multiple_of`, unless `size` fixes it (for all, or for each).
    With `reverse` the last tile starts first.
    """
    dims, spans = _names(names), []
    sizes = size if isinstance(size, tuple) else (size,) * len(dims)
    if len(sizes) != len(dims):
        raise error(f"size has {len(sizes)} entries for {len(dims)} dimensions")
    for dim, fixed in zip(dims, sizes, strict=True):
        whole, width = span(dim), _tile_size(dim, fixed, multiple_of)
        number = Tile(current().grid_axis(GridAxis(dim, width)))
        if reverse:
            count = cdiv(whole._length, width)
            number = assumed(select(number < count, count - 1 - number, number), 0, known(number).high)
        spans.append(_piece(whole, number, width, False, "grid", dim if fixed is None else None))
    return spans[0] if len(spans) == 1 else tuple(spans)


def index(names: str) -> Any:
    """This program's position in each named dimension, which becomes an axis of the grid with one program each.

    For the `l` of lists that are written `l[...]`, it is the position of this program's member.
    """
    context = current()
    points = [
        Tile(context.argument(MEMBER)) if dim in context.counters else Tile(context.grid_axis(GridAxis(dim, 1)), dim)
        for dim in _names(names)
    ]
    return points[0] if len(points) == 1 else tuple(points)


def _range(over: Span | str, what: str) -> Span:
    whole = over if isinstance(over, Span) else span(over)
    whole._contiguous(what)
    return whole


def steps(
    over: Span | str,
    *,
    reverse: bool = False,
    within: tuple[Tile | int | None, Tile | int | None] | None = None,
    only: tuple[Tile | int, Callable[[Tile], Tile | int]] | None = None,
    size: int | None = None,
    multiple_of: int = 1,
    by: str | None = None,
) -> Loop[Span]:
    """The pipelined loop: `for k in pt.steps("k")` visits each tile of a dimension or of a span.

    `within=(start, stop)` skips the tiles that lie wholly outside those positions, and leaves the others as they
    are. `only=(count, pick)` visits the tiles numbered `pick(0)` to `pick(count - 1)`, such as those in a list that
    another kernel made; one that does not exist is empty. The tile size is `size`, or the schedule's entry for `by`
    or else for the dimension.
    """
    whole = _range(over, "stepped over")
    name = by or whole._dim
    width, free = _tile_size(name, size, multiple_of), name if size is None else None
    first, count = as_tile(0), cdiv(whole._length, width)
    if within is not None:
        if not isinstance(within, tuple | list) or len(within) != 2:
            raise error(f"within must be (start, stop), got {within!r}")
        part = whole.narrow(*within)
        skipped = assumed(part._start - whole._start, 0, known(whole._length).high)
        first = skipped // width
        count = cdiv(assumed(skipped + part._length, 0, known(whole._length).high), width) - first
        if not integers.is_multiple(skipped._value, width):
            count = select(part._length > 0, count, 0)
    last, tiles = known(whole._length).high // width, count
    if only is not None:
        if within is not None or not isinstance(only, tuple | list) or len(only) != 2 or not callable(only[1]):
            raise error(f"only must be (count, function of the step), and cannot go with within, got {only!r}")
        count = clamped(as_scalar(only[0], "the count of only"), 0, known(count).high).astype(count.dtype)

    def item(i: Tile) -> Span:
        if only is not None:
            picked = as_scalar(only[1](i), "a tile's number")
            picked = select((picked >= 0) & (picked < tiles), picked, tiles).astype(tiles.dtype)
            return _piece(whole, assumed(picked, 0, last + 1), width, False, "step", free)
        number = first + i
        number = number if number._value is first._value else assumed(number, 0, last)
        return _piece(whole, number, width, True, "step", free)

    if within is not None or only is not None:
        blame = Blame.ARRANGED if only is None else Blame.PICKED
        current().note(Origin(whole._dim, "step", free), blame, "this loop visits only some whole tiles of {}")
    loop = Loop(count, item, {"pipelined": True, "dim": free})
    is_dimension = whole._start._value.constant == 0 and whole._length._value is current().size(whole._dim)
    if is_dimension and only is None:
        loop.sweep = Sweep(whole._dim, width, within is not None, first._value.constant != 0)
    return loop.__reversed__() if reverse else loop


def split(whole: Span | str, *, over: str, size: int | None = None, by: str | None = None) -> tuple[Tile, Span]:
    """Splits a dimension or a span, as in split-K, among as many programs as `over` has, as an axis of the grid.

    Gives this program's position in `over` and its part. Parts are whole tiles (`size` and `by` are as for
    `steps`), and may be empty.
    """
    source, over = _range(whole, "split"), dimension(over)
    width, part = _tile_size(by or source._dim, size), index(over)
    if size is None:
        width = (current().splits or {}).get(by or source._dim, width)
    count = cdiv(source._length, width)
    most, parts = known(count).high, Tile(current().size(over))
    each = assumed(cdiv(count, maximum(parts, 1)), 0, most)
    offset = assumed(minimum(part * each, count), 0, most) * width
    length = clamped(source._length - offset, 0, each * width)
    flush = source._grain is not None and source._grain % width == 0
    grain = width if flush and source._size is None else None
    bounds = {"start": source._start + offset, "length": assumed(length, 0, known(source._length).high)}
    return part, source._but(**bounds, grain=grain, origin=source._irregular())


def ragged(
    offsets: Tensor, dim: str, *, size: int | None = None, multiple_of: int = 1, reverse: bool = False
) -> tuple[Tile, Span]:
    """Tiles a varlen dimension, of groups laid end to end, as an axis of the grid. Gives a group and a span in it.

    `offsets` holds where each group ends. If the signature gives it a dimension such as `b+1`, it holds where the
    first starts as well. The grid is sized without reading it, so some programs get an empty span. With
    `reverse` the last tile starts first.
    """
    if not isinstance(offsets, Tensor) or offsets.ndim != 1 or not offsets.dtype.is_integer:
        raise error(f"ragged needs a tensor of integer offsets with one dimension, got {offsets!r}")
    context, whole = current(), span(dim)
    (entries,) = offsets._param.dims
    width = _tile_size(whole._dim, size, multiple_of)
    number = Tile(context.grid_axis(GridAxis(whole._dim, width, extra=entries)))
    origin = context.cut(whole._dim, "grid", whole._dim if size is None else None, regular=False)
    if reverse:
        count = cdiv(whole._length, width) + Tile(context.size(entries))
        number = assumed(count - 1 - number, 0, known(count).high)
    leading = int(signature.terms(entries)[1:] == ("+", "1"))
    groups = Tile(context.size(entries)) - leading

    def start_of(group: Tile) -> Tile:
        return clamped(offsets[group + (leading - 1)], 0, whole._length).astype(number.dtype)

    # Group g's programs begin at start // width + g, which rises strictly and leaves room for all of its tiles.
    def halve(low: Tile, high: Tile) -> list[Tile]:
        middle = low + ((high - low) >> 1)
        reached = start_of(middle) // width + middle <= number
        low, high = select(reached, middle, low), select(reached, high, middle)
        return [high - low > 1, low, high]

    with context.builder.inside(Block([Value(number._value.type), Value(number._value.type)])) as block:
        block.yields = [each._value for each in halve(*map(Tile, block.params))]
    initial = [(groups > 1)._value, whole._start._value, groups._value]
    found = context.builder.op("while", initial, [number._value.type] * 2, [block]).results[0]
    group = assumed(Tile(found), 0, context.limit)
    begin, end = start_of(group), start_of(group + 1)
    position = number - group - begin // width
    piece = clamped(position, 0, cdiv(whole._length, width)) * width
    length = select(position >= 0, clamped(end - begin - piece, 0, width), 0)
    return group, Span(origin, assumed(begin + minimum(piece, whole._length - begin), 0, context.limit), length, width)


def unroll(items: Iterable[_Item]) -> tuple[_Item, ...]:
    """Makes `for i in pt.unroll(range(4))` repeat its body at compile time, so that i is a Python integer."""
    if isinstance(items, Loop):
        raise error("unroll needs bounds that are known at compile time")
    taken = tuple(itertools.islice(items, limits.STEPS + 1))
    if len(taken) > limits.STEPS:
        raise error(f"unroll takes at most {limits.STEPS} items: `for i in range(n)` runs at run time")
    return taken


def counted(*bounds: Any) -> Loop[Tile]:
    """Python's `range`, as a run-time loop."""
    if not 1 <= len(bounds) <= 3:
        raise error(f"range takes 1 to 3 integers, got {len(bounds)}")
    given = [as_scalar(each, "a bound of range") for each in bounds]
    start, stop, step = [as_tile(0), *given, as_tile(1)] if len(given) == 1 else [*given, as_tile(1)][:3]
    if step._value.constant == 0:
        raise error("the step of range must not be 0")
    dtype = promote([start.dtype, stop.dtype, step.dtype])
    context, rises = current(), known(start).low >= 0 and known(step).low >= 0
    inside = next((dim for dim in context.program.dims if rises and context.size(dim) is stop._value), None)
    loop = Loop(_length(start, stop, step), lambda i: Tile((start + i.astype(dtype) * step)._value, inside))
    if inside is not None and loop.count._value is stop._value and start._value.constant == 0:
        loop.sweep = Sweep(inside, 1)
    return loop


def _length(start: Tile, stop: Tile, step: Tile) -> Tile:
    """How many steps a range has, or a number below 1. It is unsigned where the ends may be far apart."""
    dtype, fixed = promote([start.dtype, stop.dtype, step.dtype]), step._value.constant
    start, stop, pace = start.astype(dtype), stop.astype(dtype), known(step)
    most = 2 ** (dtype.bits - 1) - 1
    low, high = known(stop).low - known(start).high, known(stop).high - known(start).low
    if high <= most and (low >= -most or pace.low > 0):
        distance = (stop if low >= -most - 1 else maximum(stop, start)) - start
        return distance if fixed == 1 else cdiv(distance, step if fixed is None else int(fixed))
    unsigned, step = uint32 if dtype is int32 else uint64, step.astype(dtype)
    first, last = select(step > 0, start, stop), select(step > 0, stop, start)
    distance = (maximum(last, first) - first).astype(unsigned)
    if fixed in (1, -1):
        return distance
    stride = abs(step).astype(unsigned)
    return select((distance == 0) | (stride == 0), 0, (distance - 1) // stride + 1)
