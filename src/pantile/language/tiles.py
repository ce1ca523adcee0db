"""The values of a kernel, with NumPy's operators and broadcasting."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

import numpy as np

from pantile.ir import integers
from pantile.ir.core import UNIT, Axis, Type, Value
from pantile.ir.dtypes import DType, bool_, float4_e2m1fn, float4_e2m1fn_x2, float8_e8m0fnu, float32, int32
from pantile.language import origins
from pantile.language.context import current, error, tile_level
from pantile.language.origins import PADDING, Blame, Pick, TileSize, named, origin_of, plain
from pantile.language.promotion import Number, common, promote

Operand: TypeAlias = "Tile | bool | int | float"

_LONGEST_TAIL = 16  # each element takes a reduction; a longer one is gathered


@dataclass(frozen=True)
class Undefined:
    """Stands in a variable that has no one value after a run-time branch or loop. Only reading it is an error."""

    reason: str


def _operator(name: str, reflected: bool = False) -> Callable[[Tile, Any], Tile]:
    def method(self: Tile, other: Any) -> Tile:
        if _is_span(other) and name in ("add", "mul"):
            return NotImplemented  # type: ignore[no-any-return]
        return binary(name, other, self) if reflected else binary(name, self, other)

    return method


def _is_span(value: Any) -> bool:
    """Spans are built on tiles, so this module knows them only by a field."""
    return hasattr(value, "_grain")


class Tile:
    """An immutable array that belongs to one program, or with no axes a run-time scalar.

    An axis that comes from a span is live only as far as that span is, and a tile means the array of its live
    elements. In a kernel with `threads=`, a tile is one thread's scalar or vector.
    """

    __slots__ = ("_axes", "_inside", "_value")
    __array_ufunc__ = None

    def __init__(self, value: Value, inside: str | None = None, axes: Sequence[Axis] = ()) -> None:
        self._value = value
        self._axes = tuple(axes) or value.type.axes  # the value's, with the origins that are known
        self._inside = inside  # a dimension that every live element is a position of
        if any(own.name not in (None, its.name) for own, its in zip(axes, value.type.axes)):
            # A value that the builder reuses may run along several dimensions in turn. It shows the latest.
            pairs = zip(axes, value.type.axes, strict=True)
            value.type = Type(value.dtype, tuple(replace(its, name=own.name or its.name) for own, its in pairs))

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._value.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis, live or not, known at compile time."""
        return self._value.type.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._axes)

    @property
    def T(self) -> Tile:
        """The tile with its axes reversed."""
        return self.transpose(*reversed(range(self.ndim)))

    @property
    def mT(self) -> Tile:
        """The tile with its last two axes swapped, which transposes each matrix of a batch."""
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def transpose(self, *order: int) -> Tile:
        """The tile whose axis i is this one's axis `order[i]`."""
        order = tuple(axis_of(self, axis) for axis in _spread(order) or reversed(range(self.ndim)))
        if sorted(order) != list(range(self.ndim)):
            raise error(f"transpose needs each of the {self.ndim} axes once, got {order}")
        if order == tuple(range(self.ndim)):
            return self
        return derived("transpose", [self], [self._axes[axis] for axis in order], order=order)

    def astype(self, dtype: DType) -> Tile:
        """Converts. Floats round to nearest even, FP8 and FP4 saturate, and a float truncates to an integer."""
        if dtype is self.dtype:
            return self
        return Tile(current().builder.cast(self._value, check_dtype(dtype)), axes=self._axes)

    def bitcast(self, dtype: DType) -> Tile:
        """The same bits as another dtype. With another width the last axis grows or shrinks, as in NumPy's `view`.

        FP4 has four bits, and the first of a byte's two is its low half.
        """
        context, type_ = current(), self._value.type
        if (check_dtype(dtype) is float4_e2m1fn) != (self.dtype is float4_e2m1fn) and bool_ not in (dtype, self.dtype):
            from pantile.language import float4  # which is built on tiles

            return float4.bitcast(self, dtype)
        if check_dtype(dtype).bits == self.dtype.bits or bool_ in (dtype, self.dtype):
            if dtype is self.dtype:
                return self
            return Tile(context.builder.apply("bitcast", self._value, dtype=dtype), axes=self._axes)
        if context.threaded:
            count = max(type_.count * self.dtype.bytes // dtype.bytes, 1)
            return Tile(context.builder.value("repack", [self._value], vector_type(dtype, count)))
        if not self.ndim or self.shape[-1] * self.dtype.bytes % dtype.bytes:
            raise error(f"bitcast to {dtype} needs a last axis that holds a whole number of them, got {self!r}")
        if type_.axes[-1].extent is not None:
            raise error("the last axis may be partly live, so bitcast cannot change its size; use .pad(0) first")
        axes = (*self._axes[:-1], Axis(self.shape[-1] * self.dtype.bytes // dtype.bytes))
        return Tile(context.builder.value("reinterpret", [self._value], Type(dtype, plain(axes))), axes=axes)

    def reshape(self, *shape: Any) -> Tile:
        """The same elements in row-major order. An axis that may be partly live cannot be split or merged."""
        entries, type_ = _spread(shape), self._value.type
        sizes = [static(entry.size if _is_span(entry) else entry, "a size") for entry in entries]
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = type_.count // -math.prod(sizes)
        if math.prod(sizes) != type_.count or min(sizes, default=1) < 1:
            raise error(f"cannot reshape {list(self.shape)} to {sizes}")
        axes = [Axis(size, name=getattr(entry, "name", None)) for size, entry in zip(sizes, entries, strict=True)]
        for i, axis in enumerate(self._axes):
            if axis.extent is None:
                current().note(origin_of(axis), Blame.ARRANGED, "this reshapes one tile of {}")
            else:
                before = math.prod(self.shape[:i])
                places = [j for j in range(len(axes)) if axes[j] == Axis(axis.size) and math.prod(sizes[:j]) == before]
                if not places:
                    raise error(f"axis {i} may be partly live, so reshape cannot split or merge it; use .pad(0) first")
                axes[min(places, key=lambda j: not _is_span(entries[j]))] = axis
        return reshaped(self, axes)

    def pad(self, value: Operand = 0, axis: int | None = None) -> Tile:
        """Makes every element live, along one axis or all. Those that were not live become `value`."""
        own, chosen = self._axes, range(self.ndim) if axis is None else [axis_of(self, axis)]
        axes = tuple(Axis(each.size, name=each.name) if i in chosen else each for i, each in enumerate(own))
        axes = tuple(named(new, _padded(old)) if i in chosen else old for i, (new, old) in enumerate(zip(axes, own)))
        if axes == own:
            return Tile(self._value, self._inside, axes)
        dtype = common([self.dtype, kind_of(value)])
        other = as_tile(value, dtype)
        if other.ndim:
            raise error(f"pad needs a scalar to fill with, got {other!r}")
        return derived("pad", [self.astype(dtype), other], axes)

    def __getitem__(self, key: Any) -> Tile:
        entries = list(key) if isinstance(key, tuple) else [key]
        missing = self.ndim - sum(entry is not None and entry is not ... for entry in entries)
        if missing < 0:
            raise error(f"too many indices for {self!r}")
        if current().threaded:
            return self._registers(entries)
        rest = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
        entries[rest : rest + 1] = [slice(None)] * missing
        tile, axis = self, 0
        for entry in entries:
            if entry is not None:
                tile, axis = tile._slice(axis, entry) if isinstance(entry, slice) else tile._pick(axis, entry), axis + 1
        remaining = iter(tile._axes)
        pairs = [(entry, UNIT if entry is None else next(remaining)) for entry in entries]
        return reshaped(tile, [each for entry, each in pairs if entry is None or isinstance(entry, slice)])

    def _registers(self, entries: Sequence[Any]) -> Tile:
        if len(entries) != 1 or entries[0] is None:
            raise error("a thread's value is a scalar or a vector, and takes one index")
        key = entries[0] if isinstance(entries[0], slice) else static(entries[0], "the index of a register")
        picks = np.arange(self._value.type.count)[key].reshape(-1).tolist()
        if not picks:
            raise error(f"this slice of {self!r} is empty")
        return Tile(current().builder.take([self._value], picks))

    def _slice(self, axis: int, key: slice) -> Tile:
        axes = list(self._axes)
        size, extent = axes[axis].size, axes[axis].extent
        bounds = [each if each is None else static(each, "a tile's slice") for each in (key.start, key.stop, key.step)]
        if bounds != [None] * 3:
            current().note_slice(origin_of(axes[axis]), *bounds)
        first, last = bounds[0] or 0, bounds[1] or 0
        from_end = extent is not None and first < 0
        if bounds[2] not in (None, 1) or (from_end and (last > 0 or first < -_LONGEST_TAIL)):
            from pantile.language.gathering import stepped  # which is built on tiles

            return stepped(self, axis, slice(*bounds))
        start, stop, _ = slice(*bounds).indices(size)
        if stop <= start:
            raise error(f"a tile's slice needs at least one of the {size} elements")
        if from_end:
            return self._tail(axis, first, last)
        if stop - start == size:
            return self
        end = None if extent is None else Tile(extent) + min(last, 0)
        axes[axis] = make_axis(stop - start, None if end is None else clamped(end - start, 0, stop - start))
        return derived("slice", [self], axes, axis=axis, start=start)

    def _tail(self, axis: int, first: int, last: int) -> Tile:
        """The slice `first:last` of an axis that may be partly live, where both count back from its live end."""
        axes = list(self._axes)
        extent = axes[axis].extent
        assert extent is not None
        if first == -1:
            return self._pick(axis, -1)
        start = binary("maximum", Tile(extent) + first, 0)
        parts = [self._at(axis, start + i) for i in range(last - first)]
        axes[axis] = Axis(len(parts))
        joined = derived("concatenate", parts, axes, axis=axis) if parts[1:] else parts[0]
        axes[axis] = make_axis(len(parts), clamped(Tile(extent) + last - start, 0, len(parts)))
        return spread(joined, axes)

    def _at(self, axis: int, position: Tile) -> Tile:
        chosen = select(positions(self, axis) == position, self, False)
        return reduced("add", chosen.astype(promote([self.dtype])), axis).astype(self.dtype)

    def _pick(self, axis: int, key: Any) -> Tile:
        """One position of an axis, which stays as UNIT. A position that is not live gives 0."""
        context, own = current(), self._axes[axis]
        origin = origin_of(own)
        context.note(origin, Blame.PICKED, "this index counts within one tile of {}")
        if isinstance(key, Tile):
            if key.ndim or not key.dtype.is_integer:
                raise error(f"a tile takes integers and slices as indices, got {key!r}; see pt.take_along_axis")
            return self._at(axis, key)
        index = static(key, "a tile's index")
        if not -own.size <= index < own.size:
            problem = f"index {index} is outside axis {axis}, which has up to {own.size} elements"
            if origin is not None and origin.is_free:
                problem += f": the schedule sizes the tiles of {origin.dim}; the last live element is [-1]"
            raise error(problem)
        if own.extent is not None:
            _check_live(Tile(own.extent), own, index)
            if index < 0:
                return self._at(axis, Tile(own.extent) + index)
        index %= own.size
        one = self._slice(axis, slice(index, index + 1)).pad(False, axis)
        return Tile(one._value, axes=(*one._axes[:axis], UNIT, *one._axes[axis + 1 :]))

    def _reveal(self, name: str) -> Any:
        """An attribute, as the kernel reads it."""
        if name != "shape":
            return getattr(self, name)
        for axis in self._axes:
            current().note(origin_of(axis), Blame.MEASURED, "this shape has the size of a tile of {}", wholes=True)
        return tuple(TileSize(axis.size, axis.name) for axis in self._axes)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise error("a tile cannot be changed in place; make a new one with pt.where or pt.concatenate")

    def __iter__(self) -> Iterator[Tile]:
        if not self.ndim or self._axes[0].extent is not None:
            raise error(f"cannot iterate over {self!r}")
        return (self[i] for i in range(self.shape[0]))

    def __bool__(self) -> bool:
        if self.ndim:
            raise error(f"{self!r} has no single truth value; use pt.where, or & | ~")
        raise error("this needs a truth value at compile time, but got a run-time one")

    def __index__(self) -> int:
        raise error(f"this needs a compile-time number, got {self!r}; pt.unroll(range(...)) makes a loop's index one")

    def __float__(self) -> float:
        raise error(f"this needs a compile-time number, got {self!r}; use pantile's maths on run-time values")

    def __repr__(self) -> str:
        return f"a tile {self.dtype}{list(self.shape)}" if self.ndim else f"a run-time {self.dtype}"

    def __neg__(self) -> Tile:
        return apply("neg", promote([self.dtype]), self)

    def __pos__(self) -> Tile:
        return self

    def __abs__(self) -> Tile:
        return apply("abs", promote([self.dtype]), self)

    def __invert__(self) -> Tile:
        return apply("not", bool_ if self.dtype is bool_ else promote([self.dtype]), self)

    def __pow__(self, exponent: Operand) -> Tile:
        return power(self, exponent)

    def __rpow__(self, base: Operand) -> Tile:
        return power(base, self)

    def __matmul__(self, other: Tile) -> Tile:
        return dot(self, other, None, "exact")

    def __divmod__(self, other: Operand) -> tuple[Tile, Tile]:
        return self // other, self % other

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]


def _check_live(extent: Tile, axis: Axis, index: int) -> None:
    """A constant index past the live elements is an error, as in NumPy, unless the tile is empty.

    A call's sizes decide it for a plain tile where it is loaded. Otherwise the kernel checks as it runs.
    """
    context, origin, needed = current(), origin_of(axis), index + 1 if index >= 0 else -index
    if needed <= max(integers.facts(extent._value).low, 1):
        return
    if origin is not None and origin.regular and origin.depth == context.depth:
        context.tiling.picks.append(Pick(origin, axis.size, index, context.builder.location))
    else:
        live, message = (extent >= needed) | (extent == 0), f"index {index} is past a tile's live elements: {PADDING}"
        context.builder.op("check", [live._value], message=message, interpreter_only=False)


def _padded(axis: Axis) -> origins.Origin | None:
    """The origin of an axis that is made all live. Padding is how two whole dimensions are lined up on purpose."""
    origin = origin_of(axis)
    if axis.extent is not None:
        current().note(origin, Blame.ARRANGED, "this fills up a tile of {}", wholes=True)
    return replace(origin, loose=True) if origin is not None and origin.kind == "whole" else origin


def _spread(arguments: Sequence[Any]) -> Sequence[Any]:
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments


def check_dtype(dtype: Any) -> DType:
    if not isinstance(dtype, DType):
        raise error(f"expected a pantile dtype such as pt.float32, got {dtype!r}")
    if dtype is float4_e2m1fn_x2:
        raise error(f"only a tensor can be {dtype}; its tiles are pt.float4_e2m1fn")
    return dtype


def static(value: Any, what: str) -> int:
    if not isinstance(value, int | np.integer):
        raise error(f"{what} must be a compile-time integer, got {value!r}")
    return int(value)


def axis_of(tile: Tile, axis: Any) -> int:
    if not -tile.ndim <= static(axis, "an axis") < tile.ndim:
        raise error(f"{tile!r} has no axis {axis}")
    return int(axis) % tile.ndim


def kind_of(operand: Any) -> DType | Number:
    """A tile's dtype, or the Python number that the operand is."""
    if isinstance(operand, Tile):
        return operand._value.type.dtype
    number = operand.item() if isinstance(operand, np.generic) else operand
    if isinstance(number, int | float):
        return number
    raise error(operand.reason if isinstance(operand, Undefined) else f"expected a tile or a number, got {operand!r}")


def as_tile(operand: Any, dtype: DType | None = None) -> Tile:
    kind = kind_of(operand)
    if isinstance(operand, Tile):
        return operand if dtype is None else operand.astype(dtype)
    dtype = dtype or common([kind])
    if isinstance(kind, float) and dtype.is_integer and not kind.is_integer():
        return as_tile(kind).astype(dtype)
    return Tile(current().builder.constant(kind, dtype))


def as_index(operand: Any, what: str) -> Tile:
    """A scalar or tile of int32 or int64."""
    tile = as_tile(operand)
    if not tile.dtype.is_integer:
        raise error(f"{what} must be an integer, got {operand!r}")
    if tile.dtype.kind == "uint" and tile.dtype.bits == 64:
        raise error(f"{what} cannot be uint64; cast it with astype(pt.int64)")
    return tile.astype(promote([tile.dtype, int32]))


def as_scalar(operand: Any, what: str) -> Tile:
    tile = as_index(operand, what)
    if tile.ndim:
        raise error(f"{what} must be a scalar, got {tile!r}")
    return tile


def vector_type(dtype: DType, count: int) -> Type:
    return Type.of(dtype, count) if count > 1 else Type(dtype)


def make_axis(size: int, live: Tile | None) -> Axis:
    """An axis with `live` elements, a number in 0..size. It has no extent if it is known to be full."""
    if live is None or integers.facts(live._value).low >= size:
        return Axis(size)
    return Axis(size, integers.assume(live.astype(int32)._value, 0, size))


def derived(name: str, operands: Sequence[Tile], axes: Sequence[Axis], **attrs: Any) -> Tile:
    """A tile op whose result has its first operand's dtype."""
    tile_level(name)
    type_ = Type(operands[0].dtype, plain(axes))
    return Tile(current().builder.value(name, [each._value for each in operands], type_, **attrs), axes=axes)


def reshaped(tile: Tile, axes: Sequence[Axis]) -> Tile:
    value = tile._value
    if value.op is not None and value.op.name == "reshape" and tuple(axes) != value.type.axes:
        value = value.op.operands[0]
    if tuple(axes) != value.type.axes:
        value = derived("reshape", [Tile(value)], axes)._value
    return Tile(value, tile._inside, axes)


def with_rank(tile: Tile, rank: int) -> Tile:
    """A scalar as it is, and a tile with leading axes of one added."""
    return tile if tile.ndim in (0, rank) else reshaped(tile, (UNIT,) * (rank - tile.ndim) + tile._axes)


def aligned(tiles: Sequence[Tile]) -> list[Tile]:
    """Gives tiles one rank, after checking that they broadcast."""
    shaped = [tile for tile in tiles if tile._axes]
    if len(shaped) < 2:
        return list(tiles)
    problem = _clash([tile._axes for tile in shaped])
    rank = max(tile.ndim for tile in shaped)
    for back in range(1, rank + 1):
        axes = [tile._axes[-back] for tile in shaped if tile.ndim >= back]
        if len({axis.size for axis in axes if axis != UNIT}) > 1:
            shapes = " and ".join(str(list(tile.shape)) for tile in shaped)
            raise error(f"shapes {shapes} do not broadcast" + f": {problem}" * bool(problem))
    if problem:
        raise error(problem)
    return [with_rank(tile, rank) for tile in tiles]


def meet(*groups: Sequence[Axis]) -> tuple[Axis, ...]:
    """Axes that are live where all of these are. They have one rank or none, and broadcast."""
    return merged(current().builder.join([Value(Type(int32, plain(axes))) for axes in groups]), groups)


def check_names(*groups: Sequence[Axis]) -> None:
    """Raises if axes of different dimensions would meet when tiles with these axes broadcast."""
    if problem := _clash(groups):
        raise error(problem)


def _clash(groups: Sequence[Sequence[Axis]]) -> str | None:
    return next(filter(None, itertools.starmap(origins.clash, itertools.combinations(groups, 2))), None)


def merged(axes: Sequence[Axis], groups: Sequence[Sequence[Axis]]) -> tuple[Axis, ...]:
    """The axes that `groups` broadcast to, with their origins. Each group has that rank or none."""
    groups = [group for group in groups if group]
    if len(groups) < 2:
        return origins.like(axes, groups[0]) if groups else tuple(axes)
    result = []
    for axis, *own in zip(axes, *groups, strict=True):
        found = [origin_of(each) for each in own if each != UNIT or origin_of(each)]
        if len({each and each.family for each in found}) > 1:
            for each in found:
                current().note(each, Blame.ARRANGED, "a tile of {} meets an axis of another span here")
        result.append(named(axis, min(filter(None, found), key=lambda each: each.loose, default=None)))
    return tuple(result)


def spread(tile: Tile, axes: Sequence[Axis]) -> Tile:
    """Repeats and cuts a tile to `axes`, which are live only where it is."""
    context = current()
    if tile._axes == tuple(axes):
        return Tile(tile._value, tile._inside, axes) if axes else tile
    if context.threaded:
        return Tile(context.builder.take([tile._value], [0] * axes[0].size))
    op = tile._value.op
    source = Tile(op.operands[0]) if op is not None and op.name == "broadcast" else tile
    source = with_rank(source, len(axes))
    return Tile(source._value, axes=axes) if source._axes == tuple(axes) else derived("broadcast", [source], axes)


def iota(axis: Axis) -> Tile:
    context = current()
    if context.threaded:
        return Tile(context.builder.constant(list(range(axis.size)), int32))
    value = context.builder.value("iota", (), Type(int32, plain([axis])))
    return Tile(integers.assume(value, 0, axis.size - 1), axes=[axis])


def positions(tile: Tile, axis: int) -> Tile:
    """Each element's position along `axis`, shaped to broadcast with the tile."""
    axes = tile._axes
    return reshaped(iota(axes[axis]), [each if i == axis else UNIT for i, each in enumerate(axes)])


def reduced(kind: str, tile: Tile, axis: int) -> Tile:
    axes = tile._axes
    current().note(origin_of(axes[axis]), Blame.REDUCED, "this reduction sees one tile of {}")
    rest = (*axes[:axis], UNIT, *axes[axis + 1 :])
    return spread(tile, rest) if axes[axis] == UNIT else derived("reduce", [tile], rest, kind=kind, axis=axis)


def apply(name: str, dtype: DType, *operands: Any) -> Tile:
    """An elementwise op on operands that are converted to `dtype` and broadcast."""
    return _elementwise(name, [as_tile(operand, dtype) for operand in operands])


def _elementwise(name: str, operands: Sequence[Tile]) -> Tile:
    tiles = aligned(operands)
    value = current().builder.apply(name, *[tile._value for tile in tiles])
    return Tile(value, axes=value.type.axes and merged(value.type.axes, [tile._axes for tile in tiles]))


def binary(name: str, left: Any, right: Any) -> Tile:
    kinds = [kind_of(left), kind_of(right)]
    if name in ("and", "or", "xor", "eq", "ne") and all(kind is bool_ or isinstance(kind, bool) for kind in kinds):
        return apply(name, bool_, left, right)
    dtype = float32 if name == "div" else promote(kinds)
    if dtype is float32 and name in ("floordiv", "mod"):
        raise error("// and % need integers; for floats, use pt.floor(a / b)")
    if dtype is float32 and name in ("and", "or", "xor", "shl", "shr"):
        raise error("bitwise operators need integers or bools; for a float's bits, use bitcast")
    if name in ("shl", "shr"):
        dtype = promote(kinds[:1]) if isinstance(left, Tile) else dtype
        if isinstance(kinds[1], int) and not 0 <= kinds[1] < dtype.bits:
            raise error(f"cannot shift {dtype} by {kinds[1]} bits")
        if isinstance(right, Tile):
            return _shifted(name, as_tile(left, dtype), right)
    return apply(name, dtype, left, right)


def _shifted(name: str, x: Tile, count: Tile) -> Tile:
    """The instructions take a count modulo the width. Here one that is too large, or negative, shifts every bit out."""
    last, known = x.dtype.bits - 1, integers.facts(count._value)
    if known.low >= 0 and known.high <= last:
        return apply(name, x.dtype, x, count)
    within = (count >= 0) & (count <= last)
    if name == "shr" and x.dtype.kind == "int":
        return apply(name, x.dtype, x, select(within, count, last))
    return select(within, apply(name, x.dtype, x, count), 0)


def clamped(x: Any, low: Any, high: Any) -> Tile:
    return binary("minimum", binary("maximum", x, low), high)


def truth(operand: Any) -> Tile:
    tile = as_tile(operand)
    return tile if tile.dtype is bool_ else tile != 0


def select(condition: Any, a: Any, b: Any) -> Tile:
    dtype = common([kind_of(a), kind_of(b)])
    return _elementwise("where", [truth(condition), as_tile(a, dtype), as_tile(b, dtype)])


def power(base: Any, exponent: Any) -> Tile:
    """Small whole exponents multiply, which is exact for integers and keeps the sign of a negative base."""
    kind = kind_of(exponent)
    if isinstance(kind, DType) or not 0 <= kind <= 64 or kind != int(kind):
        return apply("pow", float32, base, exponent)
    factor, count = as_tile(base, promote([kind_of(base), kind])), int(kind)
    if count < 2:
        return factor if count else spread(as_tile(1, factor.dtype), factor._axes)
    half = power(factor, count // 2)
    return half * half * factor if count % 2 else half * half


def _batch_axes(a: Tile, b: Tile) -> tuple[Axis, ...]:
    """What the axes before two tiles' last two broadcast to."""
    rank = max(a.ndim, b.ndim)
    groups = [(UNIT,) * (rank - x.ndim) + x._axes[:-2] for x in (a, b)]
    check_names(*groups)
    if any(UNIT not in (x, y) and x.size != y.size for x, y in zip(*groups, strict=True)):
        raise error(f"dot needs leading axes that broadcast, got {list(a.shape)} and {list(b.shape)}")
    return meet(*groups)


def dot(left: Any, right: Any, acc: Any, precision: str) -> Tile:
    tile_level("dot")
    a, b = as_tile(left), as_tile(right)
    if precision not in ("exact", "tf32"):
        raise error(f'precision must be "exact" or "tf32", got {precision!r}')
    are_matrices, rank = min(a.ndim, b.ndim) >= 2, max(a.ndim, b.ndim)
    problem = origins.inner_clash(a._axes, b._axes) if are_matrices else None
    if not are_matrices or a.shape[-1] != b.shape[-2]:
        needs = "matching inner sizes" if are_matrices else "two matrices"
        raise error(f"dot needs {needs}, got {list(a.shape)} and {list(b.shape)}" + f": {problem}" * bool(problem))
    if problem:
        raise error(problem)
    if a.dtype is not b.dtype and not all(x.dtype.is_float and x.dtype.bytes == 1 for x in (a, b)):
        raise error(f"dot needs operands of one dtype, got {a.dtype} and {b.dtype}; convert one with astype")
    if float8_e8m0fnu in (a.dtype, b.dtype):
        raise error(f"dot takes {float8_e8m0fnu} only as a_scale or b_scale; convert an operand with astype")
    dtype = float32 if a.dtype.is_float else int32
    if not a.dtype.is_float and (a.dtype is bool_ or promote([a.dtype]) is not int32):
        raise error(f"dot sums integers in int32, so it cannot take {a.dtype}")
    axes = (*_batch_axes(a, b), a._axes[-2], b._axes[-1])
    operands = [with_rank(a, rank)._value, with_rank(b, rank)._value]
    for inner in (a._axes[-1], b._axes[-2]):
        current().note(origin_of(inner), Blame.REDUCED, "this dot sums over one tile of {}")
    if acc is not None:
        if promote([kind_of(acc), dtype]) is not dtype:
            raise error(f"dot of {a.dtype} needs an accumulator of {dtype}, got {acc!r}")
        total = as_tile(acc, dtype)
        check_names(total._axes, axes)
        own = with_rank(total, rank)._axes if total.ndim <= rank else None
        if own is None or any(x != UNIT and x.size != y.size for x, y in zip(own, axes, strict=False)):
            raise error(f"dot gives {[axis.size for axis in axes]}, but its accumulator is {list(total.shape)}")
        axes = meet(axes, own)
        operands.append((total if total.shape == tuple(x.size for x in axes) else spread(total, axes))._value)
    precision = precision if a.dtype is float32 else "exact"
    name = "dot" if rank == 2 else "batched_dot"
    return Tile(current().builder.value(name, operands, Type(dtype, plain(axes)), precision=precision), axes=axes)
