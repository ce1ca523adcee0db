"""FP4 in bytes: two to a byte, the first in the low half. In a tile, each has a byte of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pantile.ir import integers
from pantile.ir.core import UNIT, Axis, Type, Value
from pantile.ir.dtypes import DType, float4_e2m1fn, int32, uint8, uint16
from pantile.ir.ops.tile import Index
from pantile.language import tiles
from pantile.language.context import current, error
from pantile.language.origins import plain
from pantile.language.tiles import Tile


def bitcast(x: Tile, dtype: DType) -> Tile:
    """To or from FP4."""
    if x.dtype is not float4_e2m1fn:
        if not (x.ndim or current().threaded):
            raise error(f"bitcast to {dtype} needs a last axis to grow, got {x!r}")
        return _unpacked(x.bitcast(uint8))
    if not x.ndim or x.shape[-1] % 2:
        raise error(f"bitcast from {x.dtype} needs a last axis of an even size, got {x!r}")
    return _packed(x).bitcast(dtype)


def _retyped(x: Tile, dtype: DType) -> Tile:
    return Tile(current().builder.apply("bitcast", x._value, dtype=dtype), axes=x._axes)


def _filled(x: Tile) -> Tile:
    return x if current().threaded else x.pad(0, -1)


def _cut(x: Tile, live: Tile | None) -> Tile:
    return x if live is None else tiles.spread(x, (*x._axes[:-1], tiles.make_axis(x.shape[-1], live)))


def _live(x: Tile) -> Tile | None:
    extent = x._axes[-1].extent if x.ndim else None
    return None if extent is None else Tile(extent)


def _unpacked(pairs: Tile) -> Tile:
    wide, live = _filled(pairs).astype(int32), _live(pairs)
    codes = ((wide | wide << 4) & 0x0F0F).astype(uint16).bitcast(uint8)
    return _cut(_retyped(codes, float4_e2m1fn), None if live is None else live * 2)


def _packed(x: Tile) -> Tile:
    wide, live = _filled(_retyped(x, uint8)).bitcast(uint16).astype(int32), _live(x)
    return _cut((wide | wide >> 4).astype(uint8), None if live is None else (live + 1) // 2)


def _swapped(x: Tile, axis: int) -> Tile:
    """With this axis and the last in each other's places."""
    order = list(range(x.ndim))
    order[axis], order[-1] = order[-1], order[axis]
    return x.transpose(*order)


def _is_even(value: Value | None) -> bool:
    return value is None or integers.is_multiple(value, 2)


def _covers_bytes(entry: Index, start: Value, axes: Sequence[Axis]) -> bool:
    """Whether an index takes both halves of the bytes that it meets, but perhaps the last."""
    return entry.axis is not None and entry.step == 1 and _is_even(start) and axes[entry.axis].size % 2 == 0


def _replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def load(dim: int, operands: Sequence[Value], axes: Sequence[Axis], attrs: dict[str, Any]) -> Tile:
    """A load of FP4 elements, from a tensor of bytes that has them in pairs along `dim`."""
    entry, position = attrs["index"][dim], Tile(operands[dim])

    def load_bytes(entry: Index, position: Tile, axes: Sequence[Axis]) -> Tile:
        given, index = _replaced(operands, dim, (position // 2)._value), _replaced(attrs["index"], dim, entry)
        value = current().builder.value("load", given, Type(uint8, plain(axes)), **{**attrs, "index": index})
        return Tile(value, axes=axes)

    if _covers_bytes(entry, operands[dim], axes):
        along = axes[entry.axis]
        half = tiles.make_axis(along.size // 2, None if along.extent is None else (Tile(along.extent) + 1) // 2)
        pairs = _swapped(load_bytes(entry, position, _replaced(axes, entry.axis, half)), entry.axis)
        return tiles.spread(_swapped(_unpacked(pairs.pad(0, -1)), entry.axis), axes)
    if entry.kind == "span":
        steps = tiles.reshaped(
            tiles.iota(axes[entry.axis]), _replaced([UNIT] * len(axes), entry.axis, axes[entry.axis])
        )
        entry, position = Index("gather", inside=entry.inside), position + steps * entry.step
    codes = load_bytes(entry, position, axes) >> (position % 2 * 4).astype(int32) & 15
    return _retyped(codes.astype(uint8), float4_e2m1fn)


def store(dim: int, operands: Sequence[Value], value: Value, attrs: dict[str, Any]) -> None:
    """Likewise a store, which must be of whole bytes: another thread may be writing the other half of one."""
    entry, axes = attrs["index"][dim], value.type.axes
    extent = None if entry.axis is None else axes[entry.axis].extent
    if extent is not None and value.shape[entry.axis] == 1 and _is_even(extent):
        return  # the tile of an empty dimension
    if not (_covers_bytes(entry, operands[dim], axes) and _is_even(extent)):
        raise error(
            f"{attrs['tensor']} has two FP4 elements in each byte, so along that axis a store needs a span whose "
            "start, size and length are known to be even"
        )
    pairs = _swapped(_packed(_swapped(Tile(value), entry.axis)), entry.axis)
    given = _replaced(operands, dim, (Tile(operands[dim]) // 2)._value)
    current().builder.op("store", [*given, pairs._value], **attrs)
