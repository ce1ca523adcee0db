"""A kernel's tensors, and how spans, integers and tiles of integers index them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from pantile.ir import integers
from pantile.ir.core import UNIT, Axis, Type, Value
from pantile.ir.dtypes import DType, float32
from pantile.ir.ops.tile import ORDERS, SCOPES, Index
from pantile.ir.program import TensorParam
from pantile.language import accesses, float4, signature, tiles
from pantile.language.accesses import Shared
from pantile.language.context import current, error, whole_tile
from pantile.language.origins import Blame, like, named, origin_of, plain
from pantile.language.spans import Span, span
from pantile.language.tiles import Operand, Tile, as_index, as_tile


class Tensor:
    """An array in global memory. Indexing it loads a tile, and assigning to an index stores one.

    Each dimension takes an integer, a span, a slice, or a tile of integers to gather by. Tiles of integers
    broadcast together, and their axes stand where the first of them does. Outside the tensor a load gives 0 and a
    store does nothing; a negative index never wraps.
    """

    __slots__ = ("_batched", "_bound_to", "_name", "_paired", "_param")

    def __init__(self, param: TensorParam, name: str, batched: bool = False, bound_to: str = "") -> None:
        """`name` is for messages. `bound_to` is the compile-time value that brought the tensor, if one did."""
        self._param, self._name, self._batched, self._bound_to = param, name, batched, bound_to
        self._paired: int | None = None  # the dimension along which two FP4 elements share a byte

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._param.dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._param.dims)

    @property
    def shape(self) -> tuple[Tile, ...]:
        """The sizes, as run-time integers."""
        return tuple(Tile(current().size(dim)) for dim in self._param.dims)

    def __getitem__(self, index: Any) -> Tile:
        return load(self, index)

    def __setitem__(self, index: Any, value: Operand) -> None:
        store(self, index, value)

    def __iter__(self) -> Any:
        raise error(f"cannot iterate over {self!r}")

    def __repr__(self) -> str:
        return f"the tensor {self._name} (index it to load a tile)"

    def _entries(self, index: Any) -> list[Any]:
        """One entry for each dimension, with `...` written out, and any None in its place."""
        entries, name = list(index) if isinstance(index, tuple) else [index], self._name
        dots = [i for i, entry in enumerate(entries) if entry is ...]
        batch = current().batch if self._batched else []
        count = sum(entry is not None and entry is not ... for entry in entries)
        own = self._param.dims[len(batch) :]
        if self._batched and dots != [0]:
            raise error(f"{name} has batch dimensions, so its index must start with ...")
        if len(dots) > 1 or count > len(own) or (count < len(own) and (self._batched or not dots)):
            wanted = f"its {len(own)} dimension{'s' * (len(own) != 1)}" if self._bound_to else f"[{', '.join(own)}]"
            raise error(f"{name} needs an index for each of {wanted}, got {count}")
        if dots:
            points = [Tile(point, dim) for point, dim in zip(batch, self._param.dims, strict=False)]
            entries[dots[0] : dots[0] + 1] = points + [slice(None)] * (len(own) - count)
        return entries


@dataclass
class _Access:
    tensor: Tensor
    axes: tuple[Axis, ...]
    index: list[Index] = field(default_factory=list)
    operands: list[Value] = field(default_factory=list)

    def add(self, entry: Index, operand: Tile) -> None:
        self.index.append(entry)
        self.operands.append(operand._value)

    def attrs(self, cache: str | None) -> dict[str, Any]:
        return {"tensor": self.tensor._param.name, "index": tuple(self.index), "cache": cache}


def _covers(dim: str, inner: str | None) -> bool:
    """Whether `dim` is at least as long as `inner` in every call."""
    left, operator, right = signature.terms(dim)
    other = right if inner == left else left if inner == right else None
    if inner is None or dim == inner or other is None:
        return dim == inner
    return other.isdigit() and (operator == "+" or (operator == "*" and int(other) > 0))


def _is_inside(tile: Tile, dim: str, reach: int = 0) -> bool:
    own, size = integers.facts(tile._value), integers.facts(current().size(dim))
    return _covers(dim, tile._inside) or (own.low >= 0 and own.high + reach < size.low)


def _access(tensor: Tensor, index: Any) -> _Access:
    dims, entries = iter(tensor._param.dims), []
    for entry in tensor._entries(index):
        dim = "" if entry is None else next(dims)
        if isinstance(entry, slice):
            entry = span(dim)[entry]
        elif entry is not None and not isinstance(entry, Span):
            entry = as_index(entry, f"an index of {tensor._name}")
        entries.append((dim, entry))
    gathers = tiles.aligned([entry for _, entry in entries if isinstance(entry, Tile) and entry.ndim])
    axes: list[Axis] = []
    places, gathered = [], None
    for _, entry in entries:
        if isinstance(entry, Tile) and entry.ndim and gathered is None:
            gathered = len(axes)
            axes += tiles.meet(*(each._axes for each in gathers))
        places.append(len(axes))
        if not isinstance(entry, Tile):
            axes.append(UNIT if entry is None else entry._axis())
    access = _Access(tensor, tuple(axes))

    def gather(tile: Tile, dim: str, first: int) -> None:
        own = [*[UNIT] * first, *tile._axes, *[UNIT] * (len(axes) - first - tile.ndim)]
        access.add(Index("gather", inside=_is_inside(tile, dim)), tiles.reshaped(tile, own))

    for (dim, entry), place in zip(entries, places, strict=True):
        if isinstance(entry, Span) and entry._step is not None:
            step = entry._step._value.constant
            if step is None or step < 1:
                gather(entry.index, dim, place)
            else:
                whole = axes[place].extent is None
                access.add(Index("span", place, _is_inside(entry.index, dim), whole, int(step)), entry._start)
        elif isinstance(entry, Span):
            size, first = axes[place].size, Tile(entry._start._value)
            inside = (entry._inside and _covers(dim, entry._dim)) or _is_inside(first, dim, size - 1)
            flush = axes[place].extent is None or (entry._dim == dim and entry._flush(size))
            access.add(Index("span", place, inside, flush), entry._start)
        elif entry is not None and entry.ndim:
            gather(gathers.pop(0), dim, gathered or 0)
        elif entry is not None:
            access.add(Index("point", inside=_is_inside(entry, dim)), entry)
    return access


def _matched(access: _Access, tile: Tile) -> Tile:
    """A slice may be as long as a whole dimension, and yet be held in a tile of another size. The larger is cut."""
    context = current()
    for i, entry in enumerate(access.index):
        if entry.axis is None or (axis := entry.axis + tile.ndim - len(access.axes)) < 0:
            continue
        own, whole = tile._axes[axis], access.axes[entry.axis]
        origin, dim = origin_of(whole), access.tensor._param.dims[i]
        bucket = context.wholes.get(dim)
        is_whole = origin.kind == "whole" if origin else bucket and bucket.tile == 1 == whole.size
        if own == UNIT or own.size == whole.size or origin_of(own) or not is_whole:
            continue
        if own.extent is None and not (bucket and whole_tile(own.size, bucket.scheduled).tile == whole.size):
            continue
        given, length = (as_tile(x.size) if x.extent is None else Tile(x.extent) for x in (own, whole))
        message = f"this writes to all of {dim} a tile that has another number of live elements along it"
        context.builder.op("check", [(given == length)._value], message=message, interpreter_only=False)
        if own.size > whole.size:
            tile = tile._slice(axis, slice(whole.size))
        else:
            cut = tiles.make_axis(own.size, tiles.clamped(length, 0, own.size))
            access.axes = (*access.axes[: entry.axis], named(cut, origin), *access.axes[entry.axis + 1 :])
            access.index[i] = replace(entry, flush=False)
    return tile


def _fit(access: _Access, operands: list[Operand]) -> list[Value]:
    """Converts and broadcasts what is to be written. Only elements that are live in it and in the index are."""
    tensor, items, rank = access.tensor, [], len(access.axes)
    for operand in operands:
        tile = as_tile(operand, tensor.dtype)
        tiles.check_names(access.axes, tile._axes)
        tile = _matched(access, tile)
        own = tile._axes
        extra, own = own[: max(len(own) - rank, 0)], own[max(len(own) - rank, 0) :]
        pairs = zip(reversed(own), reversed(access.axes), strict=False)
        if any(axis != UNIT for axis in extra) or any(x != UNIT and x.size != y.size for x, y in pairs):
            shape = [axis.size for axis in access.axes]
            raise error(f"cannot write {tile!r} to an index of {tensor._name} with shape {shape}")
        items.append(tiles.with_rank(tiles.reshaped(tile, own), rank))
    axes = tiles.meet(access.axes, *(item._axes for item in items))
    written = {origin.family for origin in map(origin_of, access.axes) if origin}
    for origin in (each for each in current().spans if each.family not in written):
        current().note(origin, Blame.WRITTEN, "every tile of {} makes this write")
    for i, entry in enumerate(access.index):
        if entry.axis is not None and axes[entry.axis] != access.axes[entry.axis]:
            access.index[i] = replace(entry, flush=False)
    return [tiles.spread(item, axes)._value for item in items]


def check(tensor: Any, *, write: bool = False, cache: str | None = None) -> None:
    if not isinstance(tensor, Tensor | Shared):
        raise error(f"expected a tensor, got {tensor!r}")
    if write and isinstance(tensor, Tensor) and not tensor._param.writable:
        if tensor._bound_to:
            raise error(
                f"{tensor._name} is bound to the function {tensor._bound_to}, so it can only be read; "
                "to write it, make it a tensor of the kernel, marked with ! in the signature"
            )
        raise error(f"{tensor._name} is an input; to write it, mark it with ! in the signature")
    if cache not in (None, "once", "keep"):
        raise error(f'cache must be None, "once" or "keep", got {cache!r}')


def load(tensor: Tensor, index: Any, *, cache: str | None = None) -> Tile:
    """`tensor[index]`. `cache` is a hint: "once" for data that is not read again, "keep" for data that is."""
    check(tensor, cache=cache)
    context = current()
    if context.threaded:
        return accesses.load(tensor, index, 1, True, cache)
    access = _access(tensor, index)
    for origin in context.spans if tensor._param.writable else ():
        context.note(origin, Blame.ARRANGED, "this reads what other tiles of {} may write")
    if tensor._paired is not None:
        return float4.load(tensor._paired, access.operands, access.axes, access.attrs(cache))
    type_ = Type(tensor.dtype, plain(access.axes))
    return Tile(context.builder.value("load", access.operands, type_, **access.attrs(cache)), axes=access.axes)


def store(tensor: Tensor, index: Any, value: Operand, *, cache: str | None = None) -> None:
    """`tensor[index] = value`, which is broadcast and converted to the tensor's dtype. `cache` is as for `load`."""
    check(tensor, write=True, cache=cache)
    context = current()
    if context.threaded:
        accesses.store(tensor, index, value, True, cache)
        return
    access = _access(tensor, index)
    data = _fit(access, [value])
    if tensor._paired is not None:
        float4.store(tensor._paired, access.operands, data[0], access.attrs(cache))
    else:
        context.builder.op("store", access.operands + data, **access.attrs(cache))


def _atomic(kind: str, tensor: Any, index: Any, operands: list[Operand], order: str, scope: str) -> Tile:
    check(tensor, write=True)
    if order not in ORDERS or scope not in SCOPES:
        raise error(f"order must be one of {ORDERS} and scope one of {SCOPES}, got {order!r} and {scope!r}")
    dtype, context = tensor.dtype, current()
    floats = (kind == "add" and dtype.bytes == 2) or (dtype is float32 and kind not in ("and", "or", "xor"))
    if not (floats if dtype.is_float else dtype.bytes >= 4):
        raise error(f"there is no atomic {kind} on {dtype}")
    if context.threaded:
        return accesses.atomic(kind, tensor, index, operands, order, scope)
    access = _access(tensor, index)
    data = _fit(access, operands)
    attrs = {**access.attrs(None), "kind": kind, "order": order, "scope": scope}
    op = context.builder.op("atomic", access.operands + data, [data[0].type], **attrs)
    return Tile(op.result, axes=like(op.result.type.axes, access.axes))


def _update(kind: str, doc: str) -> Any:
    def function(tensor: Tensor, index: Any, value: Operand, *, order: str = "relaxed", scope: str = "device") -> Tile:
        return _atomic(kind, tensor, index, [value], order, scope)

    function.__name__ = function.__qualname__ = f"atomic_{kind}"
    function.__doc__ = doc
    return function


atomic_add = _update(
    "add",
    """Adds to each element of `tensor[index]` in one indivisible step, and gives the old values.

    It takes integers of 32 or 64 bits, float32 and 16-bit floats. `order` is "relaxed", "acquire", "release" or
    "acq_rel", and `scope` is "block", "device" or "system".
    """,
)
atomic_max = _update("max", "As `atomic_add`, keeping the greater. It takes integers and float32.")
atomic_min = _update("min", "As `atomic_add`, keeping the lesser. It takes integers and float32.")
atomic_and = _update("and", "As `atomic_add`, with & on integers.")
atomic_or = _update("or", "As `atomic_add`, with | on integers.")
atomic_xor = _update("xor", "As `atomic_add`, with ^ on integers.")
atomic_exchange = _update("exchange", "As `atomic_add`, replacing the element. It takes integers and float32.")


def atomic_compare_exchange(
    tensor: Tensor, index: Any, expected: Operand, value: Operand, *, order: str = "relaxed", scope: str = "device"
) -> Tile:
    """As `atomic_exchange`, but only where the element has the bits of `expected`."""
    return _atomic("compare_exchange", tensor, index, [value, expected], order, scope)
