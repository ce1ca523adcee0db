"""Ops on whole tiles.

A tile means the array of its live elements. Where an operand's axis is live for longer than the result's, it is
cut; it is never live for less, except in `pad`. Scalars are tiles with no axes.

An op's meaning takes the op, the live shape of its tile, for a memory op the tensor, and then the operands.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pantile.ir.core import UNIT, Op, Type, Value
from pantile.ir.dtypes import DType, float32, int32, limits
from pantile.ir.ops.elementwise import broadcasts
from pantile.ir.ops.indexing import Array, Shape, cut, overhanging, scattered, update, window
from pantile.ir.ops.registry import Effect, declare, require

ATOMICS = ("add", "max", "min", "and", "or", "xor", "exchange", "compare_exchange")
ORDERS = ("relaxed", "acquire", "release", "acq_rel")
SCOPES = ("block", "device", "system")
ACCESS: dict[str, Any] = {"tensor": str, "index": tuple, "cache": str | None, "cut": tuple | None, "peeled": str | None}
ACCESS["loose"] = int | None  # an axis along which nothing needs a load's padding to be zero


@dataclass(frozen=True)
class Index:
    """How a memory op addresses one dimension of its tensor, with one integer operand.

    A `point` takes a scalar. A `span` takes a scalar start and runs along the tile's `axis`, with its positions `step`
    apart. A `gather` takes a tile that broadcasts onto the op's tile. Outside the tensor a load reads 0 and a write
    is dropped.

    `inside` promises that every live position is within the tensor. `flush` promises, for a span, that every
    position that is not live lies past the tensor's end.
    """

    kind: Literal["point", "span", "gather"]
    axis: int | None = None
    inside: bool = False
    flush: bool = False
    step: int = 1


def _check_index(op: Op, tile: Value) -> None:
    for index, value in zip(op.attrs["index"], op.operands, strict=False):
        require(op, value.dtype.is_integer and not value.dtype.is_narrow, "integer indices")
        require(op, broadcasts(value, tile) if index.kind == "gather" else not value.shape, "indices that fit the tile")


@declare("tile", Effect.READ_GLOBAL, **ACCESS)
def load(op: Op) -> None:
    """`load(*indices)` from `tensor`, with an `index` entry for each. `cache` is None, "once" or "keep"."""
    _check_index(op, op.result)


@load.meaning
def _load(op: Op, shape: Shape, tensor: Array, *indices: Any) -> Any:
    tile = window(op, shape, tensor, indices)
    if tile is None:
        tile = overhanging(op, shape, tensor, indices)
    if tile is None:
        inside, coordinates = scattered(op, shape, tensor, indices)
        tile = np.zeros(shape, tensor.dtype)
        tile[inside] = tensor[coordinates]
    return tile[()]


@declare("tile", Effect.WRITE_GLOBAL, **ACCESS)
def store(op: Op) -> None:
    """`store(*indices, value)`, with the attributes of `load`. The value has the tensor's dtype and gives the axes."""
    _check_index(op, op.operands[len(op.attrs["index"])])


@store.meaning
def _store(op: Op, shape: Shape, tensor: Array, *operands: Any) -> None:
    view = window(op, shape, tensor, operands)
    if view is not None:
        view[...] = operands[-1]
    else:
        inside, coordinates = scattered(op, shape, tensor, operands)
        tensor[coordinates] = np.asarray(operands[-1])[inside]


@declare("tile", Effect.READ_GLOBAL | Effect.WRITE_GLOBAL, kind=str, order=str, scope=str, **ACCESS)
def atomic(op: Op) -> None:
    """`atomic(*indices, value[, expected])`: as `store`, with `kind`, `order` and `scope`. Gives the old values."""
    _check_index(op, op.result)
    require(op, op.attrs["kind"] in ATOMICS and op.attrs["order"] in ORDERS, "a known kind and order")


def _compare_exchange(old: Array, value: Array, expected: Array) -> Array:
    bits = f"u{old.itemsize}"
    return np.where(old.view(bits) == expected.view(bits), value, old)


UPDATES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exchange": lambda old, value: value,
    "compare_exchange": _compare_exchange,
}


@atomic.meaning
def _atomic(op: Op, shape: Shape, tensor: Array, *operands: Any) -> Any:
    data, combine = [np.asarray(x) for x in operands[len(op.attrs["index"]) :]], UPDATES[op.attrs["kind"]]
    view = window(op, shape, tensor, operands)
    if view is not None:
        old = view.copy()
        view[...] = combine(old, *data)
    else:
        inside, coordinates = scattered(op, shape, tensor, operands)
        old = np.zeros(shape, tensor.dtype)
        old[inside] = update(tensor, coordinates, combine, *(x[inside] for x in data))
    return old[()]


@declare("tile", Effect.NONE, tensor=str)
def to_boundary(op: Op) -> None:
    """`to_boundary(*indices)`: how many elements lie from there to the next 16-byte boundary of an aligned `tensor`.

    Only `peel_rows` makes it. An access that is `peeled` is that of a "rim", of a "body" that may start on a boundary,
    or of the "anchor" that does.
    """
    require(op, op.result.type == Type(int32) and not any(x.shape for x in op.operands), "scalars")


@declare("tile", Effect.NONE)
def iota(op: Op) -> None:
    """0, 1, 2 and so on along the result's one axis."""
    require(op, op.result.dtype is int32 and len(op.result.shape) == 1, "an int32 result with one axis")


@iota.meaning
def _iota(op: Op, shape: Shape) -> Array:
    return np.arange(shape[0], dtype=np.int32)


@declare("tile", Effect.NONE)
def broadcast(op: Op) -> None:
    """The operand, repeated and cut to the result's axes as an elementwise op's would be."""
    require(op, broadcasts(op.operands[0], op.result), f"a shape that broadcasts to {list(op.result.shape)}")


@broadcast.meaning
def _broadcast(op: Op, shape: Shape, x: Any) -> Array:
    return np.broadcast_to(cut(x, shape), shape)


@declare("tile", Effect.NONE)
def pad(op: Op) -> None:
    """`pad(x, other)`: x where x is live, and elsewhere `other`, which broadcasts."""
    x, other = op.operands
    require(op, x.shape == op.result.shape and broadcasts(other, op.result), "matching shapes")
    require(op, x.dtype is other.dtype is op.result.dtype, "operands of one dtype")


@pad.meaning
def _pad(op: Op, shape: Shape, x: Array, other: Any) -> Array:
    live: Array = cut(x, shape)
    if live.shape == shape:
        return live
    padded = np.broadcast_to(cut(other, shape), shape).copy()
    padded[tuple(map(slice, live.shape))] = live
    return padded


@declare("tile", Effect.NONE, cut=tuple)
def mask(op: Op) -> None:
    """`mask(x, other, *extents)`: x, with `other` past the extents of the axes in `cut`. It replaces `pad`."""
    require(op, len(op.operands) == 2 + len(op.attrs["cut"]), "an extent for each cut axis")


@declare("tile", Effect.NONE)
def reshape(op: Op) -> None:
    """The same elements in row-major order. An axis with an extent is not split or merged."""
    require(op, op.operands[0].type.count == op.result.type.count, f"as many elements as {list(op.result.shape)}")


@reshape.meaning
def _reshape(op: Op, shape: Shape, x: Any) -> Any:
    return x.reshape(shape)[()]


@declare("tile", Effect.NONE)
def reinterpret(op: Op) -> None:
    """The bytes along the last axis, which has no extent, as elements of another width, the lowest first."""
    x, result = op.operands[0], op.result
    require(op, x.shape and x.shape[:-1] == result.shape[:-1], "the result's other axes")
    require(op, x.shape[-1] * x.dtype.bytes == result.shape[-1] * result.dtype.bytes, "as many bytes in a row")


@reinterpret.meaning
def _reinterpret(op: Op, shape: Shape, x: Array) -> Array:
    return np.ascontiguousarray(x).view(op.result.dtype.numpy)


@declare("tile", Effect.NONE, order=tuple)
def transpose(op: Op) -> None:
    """Axis i of the result is axis `order[i]` of the operand."""
    axes = op.operands[0].type.axes
    require(op, op.result.type.axes == tuple(axes[i] for i in op.attrs["order"]), "a permutation of its axes")


@transpose.meaning
def _transpose(op: Op, shape: Shape, x: Array) -> Array:
    return x.transpose(op.attrs["order"])


@declare("tile", Effect.NONE, axis=int, start=int)
def slice_(op: Op) -> None:
    """As many elements along `axis` as the result has, from the constant `start`."""
    axis = op.attrs["axis"]
    require(op, 0 <= op.attrs["start"] <= op.operands[0].shape[axis] - op.result.shape[axis], "a range inside the tile")


@slice_.meaning
def _slice(op: Op, shape: Shape, x: Array) -> Any:
    return cut(x[(slice(None),) * op.attrs["axis"] + (slice(op.attrs["start"], None),)], shape)


@declare("tile", Effect.NONE, axis=int)
def concatenate(op: Op) -> None:
    """Joins the operands along `axis`, on which only the last may have an extent."""
    axis = op.attrs["axis"]
    require(op, sum(value.shape[axis] for value in op.operands) == op.result.shape[axis], "sizes that add up")
    require(op, all(value.type.axes[axis].extent is None for value in op.operands[:-1]), "whole tiles before the last")


@concatenate.meaning
def _concatenate(op: Op, shape: Shape, *parts: Array) -> Array:
    return np.concatenate([cut(part, shape) for part in parts], op.attrs["axis"])


@declare("tile", Effect.NONE, kind=str, axis=int)
def reduce(op: Op) -> None:
    """The `kind` ("add", "maximum", "minimum") of the live elements along `axis`, which becomes UNIT.

    Over nothing it gives the identity: 0, or the dtype's least or greatest value, infinite for floats.
    """
    x, axis = op.operands[0], op.attrs["axis"]
    require(op, not x.dtype.is_narrow and x.dtype.kind != "bool", "a 32-bit or 64-bit operand")
    require(op, op.result.type.axes == (*x.type.axes[:axis], UNIT, *x.type.axes[axis + 1 :]), "other result axes")


def identity(kind: str, dtype: DType) -> float:
    """The value that a reduction ignores."""
    low, high = (-np.inf, np.inf) if dtype.is_float else limits(dtype)
    return {"add": 0, "mul": 1, "maximum": low, "minimum": high}[kind]


def _working_dtype(op: Op) -> Any:
    """Floats are summed and multiplied in float64, so that the meaning favours no order."""
    return np.float64 if op.result.dtype.is_float and op.attrs["kind"] in ("add", "mul") else op.result.dtype.numpy


@reduce.meaning
def _reduce(op: Op, shape: Shape, x: Array) -> Any:
    kind, dtype = op.attrs["kind"], op.result.dtype
    initial = identity(kind, dtype)
    total = getattr(np, kind).reduce(x, op.attrs["axis"], _working_dtype(op), keepdims=True, initial=initial)
    return total.astype(dtype.numpy, copy=False)


@declare("tile", Effect.NONE, kind=str, axis=int, reverse=bool)
def scan(op: Op) -> None:
    """The inclusive running `kind` ("add", "mul") along `axis`, from the last live element if `reverse`."""
    require(op, op.result.type == op.operands[0].type and not op.result.dtype.is_narrow, "a 32-bit or 64-bit operand")


@scan.meaning
def _scan(op: Op, shape: Shape, x: Array) -> Any:
    axis = op.attrs["axis"]
    order = (slice(None),) * axis + (slice(None, None, -1 if op.attrs["reverse"] else 1),)
    accumulate = np.cumprod if op.attrs["kind"] == "mul" else np.cumsum
    return accumulate(x[order], axis, _working_dtype(op))[order].astype(x.dtype)


@declare("tile", Effect.NONE, precision=str | None)
def dot(op: Op) -> None:
    """`dot(a, b[, acc])`: the matrix product over the inner elements that are live in both, plus `acc`.

    Floats sum in float32 and integers in int32. `precision` is "exact", or "tf32" to let float32 operands be
    rounded to 11 bits. Once scheduled it has an `mma`, and may cover only the `inner` part of k. A left operand in
    registers is then that part alone.
    """
    a, b = op.operands[:2]
    require(op, len(a.shape) == len(b.shape) == 2, "two matrices")
    depth = len(op.attrs["inner"]) if "inner" in op.attrs and not a.type.storage else b.shape[0]
    require(op, a.shape[1] == depth, "matching inner sizes")
    require(op, op.result.shape == (a.shape[0], b.shape[1]), "another result shape")
    _check_dot_dtypes(op)


def _check_dot_dtypes(op: Op) -> None:
    a, b, *acc = op.operands
    require(op, a.dtype is b.dtype or (a.dtype.is_float and a.dtype.bytes == b.dtype.bytes == 1), "one dtype")
    require(op, op.result.dtype is (float32 if a.dtype.is_float else int32), "a float32 or int32 result")
    require(op, all(c.dtype is op.result.dtype and c.shape == op.result.shape for c in acc), "a matching accumulator")


def is_exact(op: Op) -> bool:
    """Whether a dot must keep all of float32, which no single matrix instruction does."""
    return op.operands[0].dtype is float32 and op.attrs.get("precision") != "tf32"


@declare("tile", Effect.NONE, precision=str | None)
def batched_dot(op: Op) -> None:
    """A `dot` of the last two axes, at each position of the others, along which a and b broadcast."""
    (a, b), (*batch, m, n) = op.operands[:2], op.result.shape
    require(op, batch and a.shape[-2:] + b.shape[-2:] == (m, b.shape[-2], a.shape[-1], n), "matching matrices")
    sizes = zip(a.shape[:-2], b.shape[:-2], batch, strict=True)
    require(op, all({left, right} <= {1, size} for left, right, size in sizes), "leading axes that broadcast")
    _check_dot_dtypes(op)


DOTS = ("dot", "batched_dot")


@dot.meaning
@batched_dot.meaning
def _dot(op: Op, shape: Shape, a: Array, b: Array, *acc: Array) -> Any:
    inner, (*batch, m, n) = min(a.shape[-1], b.shape[-2]), shape
    a, b = a[tuple(map(slice, (*batch, m, inner)))], b[tuple(map(slice, (*batch, inner, n)))]
    if op.result.dtype.is_float:
        # Rounded once from float64, so that the result does not depend on the order that this BLAS adds in.
        total = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)
    else:
        wide = np.float64 if a.itemsize == 1 else np.int64  # BLAS is exact on products of bytes
        total = (a.astype(wide) @ b.astype(wide)).astype(np.int64).astype(np.int32)
    for each in acc:
        total += cut(each, shape)
    return total
