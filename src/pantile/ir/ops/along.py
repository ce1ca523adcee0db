"""Tile ops that sort, gather, scatter or combine the live elements along an axis. `tile` states the conventions.

An op with several results has a meaning that gives a list.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pantile.ir.combiner import Combiner, Step
from pantile.ir.core import UNIT, Op, Type, Value
from pantile.ir.dtypes import float32, int32
from pantile.ir.ops.indexing import Array, Shape
from pantile.ir.ops.registry import OPS, Effect, declare, require

NAMES = ("sort", "take_along_axis", "scatter_add", "associative_scan", "associative_reduce")


def _others(x: Value, axis: int) -> tuple[int, ...]:
    return x.shape[:axis] + x.shape[axis + 1 :]


@declare("tile", Effect.NONE, axis=int, descending=bool, cut=tuple | None)
def sort(op: Op) -> None:
    """The live elements along `axis` in stable order, and the position that each had. NaN is the greatest.

    A pass may shorten both results to their first elements.
    """
    x, (values, indices), axis = op.operands[0], op.results, op.attrs["axis"]
    require(op, values.dtype is x.dtype and indices.dtype is int32, "results of its operand's dtype and of int32")
    require(op, values.shape == indices.shape and _others(values, axis) == _others(x, axis), "other result shapes")


@sort.meaning
def _sort(op: Op, shape: Shape, x: Array) -> list[Array]:
    axis, keys = op.attrs["axis"], x.astype(np.float32) if op.operands[0].dtype.is_float else x
    if op.attrs["descending"]:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(keys, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(keys, axis, kind="stable")
    return [np.take_along_axis(x, order, axis), order.astype(np.int32)]


@declare("tile", Effect.NONE, axis=int, distinct=bool | None, cut=tuple | None)
def take_along_axis(op: Op) -> None:
    """`take_along_axis(x, index)`: x's element at each index along `axis`, or 0 if no live element is there.

    The index has the result's axes, and x's other axes broadcast to them. `distinct` promises that none repeats.
    """
    (x, index), axis = op.operands[:2], op.attrs["axis"]
    require(op, index.dtype is int32 and index.shape == op.result.shape, "an int32 index of the result's shape")
    sizes = zip(_others(x, axis), _others(index, axis), strict=True)
    require(op, x.dtype is op.result.dtype and all(own in (1, size) for own, size in sizes), "axes that broadcast")


@take_along_axis.meaning
def _take_along_axis(op: Op, shape: Shape, x: Array, index: Array) -> Array:
    axis = op.attrs["axis"]
    x = x[tuple(slice(None if i == axis else size) for i, size in enumerate(shape))]
    length, nothing = x.shape[axis], np.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
    places = np.where((index >= 0) & (index < length), index, length)
    return np.take_along_axis(np.concatenate([x, nothing], axis), places, axis)


@declare("tile", Effect.NONE, axis=int)
def scatter_add(op: Op) -> None:
    """`scatter_add(values, index)`: at each position along `axis`, the sum of the live values that have it as index.

    Floats are added in no fixed order.
    """
    (values, index), axis = op.operands, op.attrs["axis"]
    require(op, values.dtype is op.result.dtype in (int32, float32) and index.dtype is int32, "32-bit operands")
    require(op, values.shape == index.shape and _others(index, axis) == _others(op.result, axis), "matching shapes")


@scatter_add.meaning
def _scatter_add(op: Op, shape: Shape, values: Array, index: Array) -> Array:
    axis, sums = op.attrs["axis"], np.zeros(shape, np.float64 if op.result.dtype.is_float else np.int32)
    inside = (index >= 0) & (index < shape[axis])
    places = list(np.nonzero(inside))
    places[axis] = index[inside]
    np.add.at(sums, tuple(places), values[inside])
    return sums.astype(values.dtype)


def members(op: Op) -> list[Value]:
    """The tiles that an associative op combines."""
    return op.operands[: op.attrs["combine"].members]


def _check_members(op: Op) -> None:
    tiles = members(op)
    require(op, [x.dtype for x in tiles] == [x.dtype for x in op.results], "a result for each tile, of its dtype")
    require(op, len({x.type.axes for x in tiles}) == len({x.type.axes for x in op.results}) == 1, "tiles alike")
    require(op, not any(x.shape for x in op.operands[len(tiles) :]), "only scalars after its tiles")


@declare("tile", Effect.NONE, combine=Combiner, axis=int, reverse=bool, cut=tuple | None)
def associative_scan(op: Op) -> None:
    """`associative_scan(*tiles, *scalars)`: as `scan`, by the function `combine` of an earlier and a later element."""
    _check_members(op)
    require(op, op.results[0].type.axes == op.operands[0].type.axes, "results with its operands' axes")


@declare("tile", Effect.NONE, combine=Combiner, axis=int, cut=tuple | None)
def associative_reduce(op: Op) -> None:
    """The last live element of an `associative_scan`, along an axis that becomes UNIT. Over nothing it gives 0."""
    _check_members(op)
    axes, axis = op.operands[0].type.axes, op.attrs["axis"]
    require(op, op.results[0].type.axes == (*axes[:axis], UNIT, *axes[axis + 1 :]), "other result axes")


def _apply(step: Step, operands: list[Any]) -> Any:
    if step.name == "constant":
        return np.array(step.value, step.dtype.numpy)
    meaning = OPS[step.name].numpy
    assert meaning is not None
    return meaning(Op(step.name, [], {}, [Value(Type(step.dtype))]), *operands)


def _combined(op: Op, tiles: Sequence[Array], earlier: slice, later: slice, scalars: Sequence[Any]) -> list[Array]:
    """Combines two parts of tiles whose first axis is the op's."""
    inputs = [*(x[earlier] for x in tiles), *(x[later] for x in tiles), *scalars]
    return [np.broadcast_to(each, inputs[0].shape) for each in op.attrs["combine"].evaluate(inputs, _apply)]


@associative_scan.meaning
def _associative_scan(op: Op, shape: Shape, *operands: Any) -> list[Array]:
    axis, count, direction = op.attrs["axis"], len(op.results), -1 if op.attrs["reverse"] else 1
    tiles = [np.moveaxis(x, axis, 0)[::direction] for x in operands[:count]]
    distance = 1
    while distance < shape[axis]:
        tails = _combined(op, tiles, slice(-distance), slice(distance, None), operands[count:])
        tiles = [np.concatenate([x[:distance], tail]) for x, tail in zip(tiles, tails, strict=True)]
        distance *= 2
    return [np.moveaxis(x[::direction], 0, axis) for x in tiles]


@associative_reduce.meaning
def _associative_reduce(op: Op, shape: Shape, *operands: Any) -> list[Array]:
    axis, count = op.attrs["axis"], len(op.results)
    tiles = [np.moveaxis(x, axis, 0) for x in operands[:count]]
    while paired := len(tiles[0]) // 2 * 2:
        pairs = _combined(op, tiles, slice(0, paired, 2), slice(1, paired, 2), operands[count:])
        tiles = [np.concatenate([pair, x[paired:]]) for pair, x in zip(pairs, tiles, strict=True)]
    return [np.moveaxis(x, 0, axis) if len(x) else np.zeros(shape, x.dtype) for x in tiles]
