"""The instructions of a matrix product."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from pantile.compiler.lower import shared
from pantile.compiler.lower.shared import Home
from pantile.compiler.lower.threads import Threads, vector
from pantile.compiler.mma.selection import GROUP, Product
from pantile.ir.core import Op, Type, Value
from pantile.ir.dtypes import float32, uint32, uint64
from pantile.ir.layout import Layout, threads

Source = Home | Value
"""An operand in shared memory, or the left one in registers, laid out as `Product.a_whole`."""

_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


def _descriptor(b: Threads, home: Home, side: int, offset: Value) -> Value:
    """Fields, in 16-byte units: the address, the distance between panels, and that between groups of eight rows."""
    tile = home.tile
    start = b.apply("shr", b.apply("and", b.add(home.address, offset), 0x3FFFF), 4)
    low = b.cast(b.add(start, (tile.panel_bytes if tile.inner == side else 16) << 12), uint32)
    high = b.constant(8 * tile.swizzle >> 4 | _SWIZZLE_CODES[tile.swizzle] << 30, uint32)
    return b.value("repack", [b.take([low, high], (0, 1))], Type(uint64))


def warpgroup(
    b: Threads, op: Op, product: Product, left: Source, right: Home, acc: Value | None, first: int, k: int
) -> Value:
    """Starts the product, from `first` up to `k` of the inner dimension. Its result is in flight."""
    m, n = product.c.shape
    down, across = product.parts
    rows, columns, depth = m // down, n // across, product.a.shape[1]

    def at(home: Home, *position: int) -> int:
        return int(home.tile.linear(np.array(position)))

    right_part = b.mul(b.digit(threads(across, GROUP * down)), at(right, 0, columns) if across > 1 else 0)
    operands = [left, _descriptor(b, right, 1, right_part)]
    if isinstance(left, Home):
        operands[0] = _descriptor(
            b, left, 0, b.mul(b.digit(threads(down, GROUP)), at(left, rows, 0) if down > 1 else 0)
        )
    fragment = product.a.count // (rows // 64)
    steps = tuple(
        (
            (row // 64 * columns + column) // 2,
            at(left, row, inner) >> 4 if isinstance(left, Home) else (row // 64 * k + inner) // depth * fragment,
            at(right, inner, column) >> 4,
        )
        for inner in range(first, k, depth)
        for row in range(0, rows, 64)
        for column in range(0, columns, product.width)
    )
    return b.op(
        "wgmma",
        [value for value in (*operands, acc) if isinstance(value, Value)],
        [vector(op.result.dtype, product.c.count)],
        n=product.width,
        dtypes=(op.operands[0].dtype, op.operands[1].dtype),
        transposed=(isinstance(left, Home) and left.tile.inner == 0, right.tile.inner == 1),
        steps=steps,
        buffers=tuple(dict.fromkeys(home.buffer for home in (left, right) if isinstance(home, Home))),
    ).result


def fragments(b: Threads, product: Product, left: Source, right: Home, inner: int) -> list[Value]:
    """The registers of both operands, for one slice of the inner dimension."""
    assert product.b and product.a_whole
    if isinstance(left, Home):
        first = shared.read(b, left, product.a, (0, inner))
    else:
        first = b.take([left], product.a_whole.registers_at(product.a.offsets + np.array([0, inner])) or ())
    return [first, shared.read(b, right, product.b, (inner, 0))]


def multiply(b: Threads, product: Product, operands: Sequence[Value], acc: Value) -> Value:
    """Adds the product of one slice's fragments."""
    instruction = product.instruction
    assert instruction and product.b
    a, b_, c = instruction.a.count, instruction.b.count, instruction.c.count
    deep = product.a.shape[1] // instruction.shape[2]  # instructions along k that one read serves
    tall, wide = product.a.count // a // deep, product.b.count // b_ // deep
    places = [(i, j, d) for d in range(deep) for j in range(wide) for i in range(tall)]
    steps = tuple(((i * wide + j) * c, (i * deep + d) * a, (j * deep + d) * b_) for i, j, d in places)
    if instruction.widened:
        operands = [b.cast(operand, float32) for operand in operands]
        steps = tuple((to, left + at, right + at) for to, left, right in steps for at in range(a))
    return b.value("mma", [*operands, acc], acc.type, instruction=instruction.name, steps=steps)


def warp(
    b: Threads,
    op: Op,
    product: Product,
    left: Source,
    right: Home,
    acc: Value | None,
    meanwhile: Callable[[], None],
    owed: list[Value] | None = None,
) -> Value:
    """`meanwhile` builds what should be issued behind the first instructions.

    With `owed`, each slice is multiplied only once the next has been asked for. It holds the fragments that the step
    before left over, and is given those that this one leaves.
    """
    acc = acc or b.splat(b.constant(0, op.result.dtype), product.c.count)
    for inner in range(0, right.tile.shape[0], product.a.shape[1]):
        operands = fragments(b, product, left, right, inner)
        if owed is not None:
            operands, owed[:] = list(owed), operands
        acc = multiply(b, product, operands, acc)
        meanwhile()
    return acc


def scalar(b: Threads, op: Op, product: Product, left: Source, right: Home, acc: Value | None) -> Value:
    """Sums this product by itself before adding `acc`, which keeps rounding errors from growing with a long loop."""
    assert isinstance(left, Home) and product.b
    dtype, depth = op.result.dtype, product.a.shape[1]
    # A thread with few results spreads each over several sums, which round less and do not wait for each other.
    totals = [b.splat(b.constant(0, dtype), product.c.count)] * (8 if product.c.count <= 8 else 1)
    rows, columns = (np.unique(product.c.offsets[:, axis]) for axis in (0, 1))

    def line(data: Value, layout: Layout, *coordinates: ArrayLike) -> Value:
        return b.take([data], layout.registers_at(np.stack(np.broadcast_arrays(*coordinates), 1)) or ())

    for start in range(0, right.tile.shape[0], depth):
        first = b.cast(shared.read(b, left, product.a, (0, start)), dtype)
        second = b.cast(shared.read(b, right, product.b, (start, 0)), dtype)
        for inner in range(depth):
            factors = [line(first, product.a, rows, inner), line(second, product.b, inner, columns)]
            totals = [*totals[1:], b.value("outer_add", [*factors, totals[0]], totals[0].type)]
    while len(totals) > 1:
        totals = [*totals[2:], b.add(*totals[:2])]
    (total,) = totals
    offsets = product.c.offsets
    total = b.take(
        [total],
        (np.searchsorted(rows, offsets[:, 0]) * len(columns) + np.searchsorted(columns, offsets[:, 1])).tolist(),
    )
    return total if acc is None else b.add(acc, total)
