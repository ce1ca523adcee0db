"""Moves tiles between registers and shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pantile.compiler.layout.blocked import split_threads
from pantile.compiler.lower.threads import Threads, vector
from pantile.ir.core import Value
from pantile.ir.layout import Factor, Layout, threads
from pantile.ir.program import ALIGNMENT, Buffer
from pantile.ir.scheduled import Storage
from pantile.ir.shared_tile import SharedTile
from pantile.targets import Feature

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class Home:
    """A tile in shared memory, starting at `address` in `buffer`."""

    tile: SharedTile
    buffer: Buffer
    address: Value


@dataclass
class _Accesses:
    """Register `order[i]` is element i of the data that is moved, by vectors or by 8x8 matrices."""

    addresses: Value
    order: list[int]
    attrs: dict[str, Any]


def at_start(b: Threads, storage: Storage) -> Home:
    return Home(storage.tile, storage.buffer, b.address(storage.buffer))


def read(b: Threads, home: Home, layout: Layout, start: Sequence[int] | None = None) -> Value:
    """The part of the tile that has the layout's shape and begins at `start`."""
    how = _plan(b, home, layout, start, b.target.has(Feature.LOAD_MATRIX))
    type_ = vector(home.tile.dtype, layout.count)
    if "matrices" in how.attrs:
        data = b.value("load_matrix", [how.addresses], type_, buffer=home.buffer, **how.attrs)
    else:
        data = b.value("load_shared", [how.addresses, b.constant(True)], type_, buffer=home.buffer, **how.attrs)
    return b.take([data], np.argsort(how.order).tolist())


def write(
    b: Threads, home: Home, data: Value, layout: Layout, start: Sequence[int] | None = None, among: int | None = None
) -> None:
    """Of the threads that hold an element, in each run of `among`, the first writes it."""
    mask = b.owns(layout, among)
    how = _plan(b, home, layout, start, b.target.has(Feature.STORE_MATRIX) and mask.constant is True)
    data = b.take([data], how.order)
    if "matrices" in how.attrs:
        b.op("store_matrix", [how.addresses, data], buffer=home.buffer, **how.attrs)
    else:
        b.op("store_shared", [how.addresses, mask, data], buffer=home.buffer, **how.attrs)


def exchange(b: Threads, scratch: Storage, data: Value, source: Layout, result: Layout) -> Value:
    """A tile in another layout. A scalar goes as one element."""
    home, one = at_start(b, scratch), Layout(((),))
    write(b, home, data, source if source.axes else one)
    return read(b, home, result if source.axes else one)


def runs(layout: Layout, axis: int, width: int) -> list[int]:
    """The registers, in groups of `width` neighbours along `axis`."""
    if width == 1:
        return list(range(layout.count))
    heads = layout.offsets[layout.offsets[:, axis] % width == 0]
    along = np.eye(len(layout.axes), dtype=np.int64)[axis] * np.arange(width)[:, None]
    order = layout.registers_at((heads[:, None] + along).reshape(-1, len(layout.axes)))
    assert order is not None
    return order


def _plan(b: Threads, home: Home, layout: Layout, start: Sequence[int] | None, matrices: bool) -> _Accesses:
    if len(layout.axes) > 2 and layout.shape == home.tile.shape and (matrix := home.tile.matrix()):
        home = replace(home, tile=matrix)  # matrix instructions know only two axes
        layout, start = Layout.of([f for axis in layout.axes[-2::-1] for f in axis], layout.axes[-1]), None
    tile = home.tile
    offsets = layout.offsets + np.array(start or [0] * len(layout.axes))
    room = math.gcd(tile.piece, start[tile.inner] if start else 0)
    if matrices and len(layout.axes) == 2 and room * tile.dtype.bytes == ALIGNMENT:
        found = _by_matrices(b, home, layout, offsets)
        if found is not None:
            return found
    width = math.gcd(layout.run(tile.inner), room)
    order = runs(layout, tile.inner, width)
    return _Accesses(addresses(b, home, layout, order[::width], start), order, {"width": width})


def addresses(
    b: Threads, home: Home, layout: Layout, registers: list[int], start: Sequence[int] | None = None
) -> Value:
    """Where the elements in these registers lie."""
    offsets = layout.offsets[registers] + np.array(start or [0] * len(layout.axes))
    return addresses_at(b, home, b.origin(layout), layout.origins(b.count), offsets)


def _starts_with(factors: Sequence[Factor], run: int, lanes: Factor) -> bool:
    """Whether an axis has `run` neighbours in each thread, and then exactly these lanes."""
    pieces = split_threads(split_threads(factors, 32), 4)
    held = next((i for i, factor in enumerate(pieces) if factor.over_threads), len(pieces))
    return math.prod(factor.size for factor in pieces[:held]) == run and pieces[held : held + 1] == [lanes]


def _by_matrices(b: Threads, home: Home, layout: Layout, offsets: Positions) -> _Accesses | None:
    """An 8x8 matrix gives lane l the 4 bytes numbered l % 4 of row l // 4, or the transpose of that."""
    inner, outer, word = home.tile.inner, 1 - home.tile.inner, 4 // home.tile.dtype.bytes
    for transposed, paired, single in ((False, inner, outer), (True, outer, inner)):
        rows_fit = _starts_with(layout.axes[single], 1, threads(8, 4))
        fits = rows_fit and _starts_with(layout.axes[paired], word, threads(4, 1))
        if fits and word and (word == 2 or not transposed):
            break
    else:
        return None
    order = runs(layout, paired, word)
    corners = offsets[order[::word]]
    for count in (4, 2, 1):
        if len(corners) % count == 0:
            groups = corners.reshape(-1, count, 2)
            apart = groups - groups[:, :1]
            steps = [apart[0, 1 << bit] for bit in range(count.bit_length() - 1)]
            if (apart == apart[0]).all() and (count < 4 or (apart[0, 3] == steps[0] + steps[1]).all()):
                break
    # Each lane gives the address of one row: lanes 8j to 8j + 7 those of matrix j.
    moves = [(threads(8, 1), np.eye(2, dtype=np.int64)[outer]), *((threads(2, 8 << i), s) for i, s in enumerate(steps))]
    for axis, factors in enumerate(layout.axes):
        weight = 1
        for factor in b.by_warp(factors):
            if factor.over_threads and factor.stride >= 32:
                moves.append((factor, np.eye(2, dtype=np.int64)[axis] * weight))
            weight *= factor.size
    origin = [b.add(0, *(b.mul(b.digit(factor), int(move[axis])) for factor, move in moves)) for axis in (0, 1)]
    numbers = sum(np.outer(np.arange(b.count) // factor.stride % factor.size, move) for factor, move in moves)
    rows = addresses_at(b, home, origin, np.asarray(numbers), groups[:, 0])
    return _Accesses(rows, order, {"matrices": count, "transposed": transposed})


def addresses_at(b: Threads, home: Home, origin: list[Value], origins: Positions, offsets: Positions) -> Value:
    """The address of `origin + offset` for each offset. `origins` holds what `origin` is in each thread.

    Addresses that differ by a constant in every thread share a register. Under a swizzle there are a few such
    classes, and each is usually the first with some bits flipped.
    """
    tile = home.tile
    table = tile.offsets(origins[None] + offsets[:, None])
    lowest = np.array(offsets[0])

    def compute(offset: Positions) -> Value:
        position = [b.add(value, int(step)) for value, step in zip(origin, offset, strict=True)]
        column = position[tile.inner]
        linear = b.add(
            b.mul(b.div(column, tile.panel), tile.panel_bytes),
            b.mul(b.mod(column, tile.panel), tile.dtype.bytes),
            *(b.mul(position[axis], stride) for axis, stride in tile.row_strides().items()),
        )
        address = linear
        for shift, mask in tile.flips:
            address = b.apply("xor", address, b.apply("and", b.apply("shr", linear, shift), mask))
        return address

    if np.all(tile.offsets(origins + lowest) - tile.offsets(origins) == tile.offsets(lowest) + 0 * origins[:, 0]):
        lowest *= 0  # so that accesses to other parts of the tile share this base
    base, first = compute(lowest), tile.offsets(origins + lowest)
    flippable = reduce(or_, (mask for _, mask in tile.flips), 0)
    flips = [flip for flip in range(flippable, -1, -4) if not flip & ~flippable]
    known = {(row - row[0]).tobytes(): (flip, row) for flip in flips for row in [first ^ flip]}
    classes: dict[bytes, tuple[int, int]] = {}
    bases: list[Value] = []
    picks, steps = [], []
    for offset, row in zip(offsets, table, strict=True):
        key = (row - row[0]).tobytes()
        if key not in classes:
            flip, start = known.get(key, (None, row))
            classes[key] = (len(bases), int(start[0]))
            bases.append(b.add(home.address, compute(offset) if flip is None else b.apply("xor", base, flip)))
        picks.append(classes[key][0])
        steps.append(int(row[0]) - classes[key][1])
    return b.add(bases[0] if len(bases) == 1 else b.take(bases, picks), b.constant(steps))
