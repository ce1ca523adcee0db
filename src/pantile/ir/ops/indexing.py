"""What the indices of a tile's load, store or atomic select from a NumPy array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pantile.ir.core import Op
from pantile.ir.errors import LocatedError

Array = NDArray[Any]
Shape = tuple[int, ...]


def cut(x: Any, shape: Sequence[int]) -> Any:
    """x without what lies past `shape`. An axis of one element still broadcasts."""
    return x[tuple(map(slice, shape))] if x.ndim and x.shape != shape else x


def _broken(op: Op, promise: str) -> LocatedError:
    return LocatedError(
        f"internal error: an index of {op.attrs['tensor']} is marked {promise}, but is not", op.location
    )


def window(op: Op, shape: Shape, tensor: Array, indices: Sequence[Any]) -> Array | None:
    """The selection as a view, if it is all inside the tensor and made of points and spans in order."""
    key: list[Any] = []
    sizes, last = (op.results[0] if op.results else op.operands[-1]).shape, -1
    for index, value, limit in zip(op.attrs["index"], indices, tensor.shape, strict=False):
        if index.kind == "gather" or (index.kind == "span" and index.axis < last):
            return None
        start = int(value)
        stop = start + (1 if index.kind == "point" else max((shape[index.axis] - 1) * index.step + 1, 0))
        if start < 0 or stop > limit:
            return None
        if index.kind == "span":
            if index.flush and stop < limit and stop - start < sizes[index.axis]:
                raise _broken(op, "flush")
            key += [None] * (index.axis - last - 1)
            last = index.axis
        key.append(start if index.kind == "point" else slice(start, stop, index.step))
    view = tensor[(*key, *[None] * (len(shape) - last - 1), ...)]
    return view if view.shape == shape else None


def overhanging(op: Op, shape: Shape, tensor: Array, indices: Sequence[Any]) -> Array | None:
    """A copy of the selection with zeros outside the tensor, if it is made of points and spans in order."""
    source: list[Any] = []
    target, last = [slice(None)] * len(shape), -1
    for index, value, limit in zip(op.attrs["index"], indices, tensor.shape, strict=False):
        if index.kind == "gather" or (index.kind == "span" and index.axis < last):
            return None
        start, count = int(value), 1 if index.kind == "point" else shape[index.axis]
        first = min(max(-(start // index.step), 0), count)
        stop = max(min(-((start - limit) // index.step), count), first)
        if index.inside and stop - first < count:
            return None
        begin = start + first * index.step
        source.append(slice(begin, begin + (stop - first) * index.step, index.step))
        if index.kind == "span":
            target[index.axis], last = slice(first, stop), index.axis
    tile, part = np.zeros(shape, tensor.dtype), tensor[(*source, ...)]
    if part.size:
        tile[tuple(target)] = part.reshape(tile[tuple(target)].shape)
    return tile


def scattered(op: Op, shape: Shape, tensor: Array, indices: Sequence[Any]) -> tuple[Array, tuple[Array, ...]]:
    """Which elements of the tile are inside the tensor, and the coordinates of those."""
    inside, coordinates = np.ones(shape, bool), []
    for index, value, limit in zip(op.attrs["index"], indices, tensor.shape, strict=False):
        positions = np.asarray(cut(value, shape), np.int64)
        if index.kind == "span":
            steps = np.arange(shape[index.axis]) * index.step
            positions = positions + steps.reshape(-1, *[1] * (len(shape) - index.axis - 1))
        within = (positions >= 0) & (positions < limit)
        if index.inside and inside.size and not within.all():
            raise _broken(op, "inside")
        inside &= within
        coordinates.append(np.broadcast_to(positions, shape))
    return inside, tuple(positions[inside] for positions in coordinates)


def rounds(keys: Array) -> list[Array]:
    """Splits the positions of `keys` so that no key is twice in a round, and equal keys keep their order."""
    order = np.argsort(keys, kind="stable")
    repeats = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return np.split(order[np.argsort(repeats, kind="stable")], np.cumsum(np.bincount(repeats))[:-1])


def update(tensor: Array, coordinates: tuple[Array, ...], combine: Callable[..., Any], *operands: Array) -> Array:
    """Applies `combine(old, *operands)` at each coordinate in turn, repeated ones included. Gives the old values."""
    count = len(operands[0])
    if not coordinates:
        tensor, coordinates = tensor[None], (np.zeros(count, np.int64),)
    old = np.empty(count, tensor.dtype)
    for chosen in rounds(np.ravel_multi_index(coordinates, tensor.shape)) if count else ():
        where = tuple(positions[chosen] for positions in coordinates)
        old[chosen] = tensor[where]
        tensor[where] = combine(old[chosen], *(operand[chosen] for operand in operands))
    return old
