"""The instructions of a `dot`, the waits for asynchronous ones, and ping-pong."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pantile.compiler.lower import rings, shared
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.shared import Home
from pantile.compiler.lower.threads import TURN_BARRIERS, Threads, vector
from pantile.ir.core import Op, Type, Value
from pantile.ir.dtypes import float32, uint32, uint64
from pantile.ir.layout import Layout, threads
from pantile.ir.scheduled import WARPGROUP, Mma
from pantile.targets.nvidia import SWIZZLE_CODES


def _descriptor(b: Threads, home: Home, side: int, offset: Value, by_slot: bool) -> Value:
    """Fields, in 16-byte units: the address, the distance between panels, and that between groups of eight rows.

    `by_slot` adds the slot's place to the descriptor of the first, which leaves a step less to compute.
    """
    tile = home.tile
    first = b.address(home.buffer) if by_slot else home.address
    start = b.apply("shr", b.apply("and", b.add(first, offset), 0x3FFFF), 4)
    if by_slot:
        start = b.add(start, b.apply("shr", b.sub(home.address, first), 4))
    low = b.cast(b.add(start, (tile.panel_bytes if tile.inner == side else 16) << 12), uint32)
    high = b.constant(8 * tile.swizzle >> 4 | SWIZZLE_CODES[tile.swizzle] << 30, uint32)
    return b.value("repack", [b.take([low, high], (0, 1))], Type(uint64))


@rule("async_dot")
def _async_dot(s: Scope, op: Op, a: Value, _: Value, *acc: Value) -> Value:
    b, mma, right = s.b, op.attrs["mma"], s.home(op.operands[1])
    left, instruction = s.home(op.operands[0]) if op.operands[0].type.storage else None, mma.async_instruction
    (m, n), (down, across), (tall, depth), group = mma.c.shape, mma.parts, instruction.a.shape, instruction.threads
    rows, columns, inners = m // down, n // across, op.attrs.get("inner", range(right.tile.shape[0]))

    def at(home: Home, *position: int) -> int:
        return int(home.tile.linear(np.array(position)))

    ahead = bool(op.attrs.get("ahead"))
    right_part = b.mul(b.digit(threads(across, group * down)), at(right, 0, columns) if across > 1 else 0)
    operands = [a, _descriptor(b, right, 1, right_part, ahead), *acc]
    if left:
        left_part = b.mul(b.digit(threads(down, group)), at(left, rows, 0) if down > 1 else 0)
        operands[0] = _descriptor(b, left, 0, left_part, ahead)
    steps = tuple(
        (
            (row // tall * columns + column) * tall // group,
            at(left, row, inner) >> 4 if left else (row // tall * len(inners) + inner) // depth * instruction.a.count,
            at(right, inner, column) >> 4,
        )
        for inner in inners[::depth]
        for row in range(0, rows, tall)
        for column in range(0, columns, mma.width)
    )
    copied: dict[str, Any] = {"copy_left": True} if op.attrs.get("copy_left") and not left else {}
    return b.op(
        instruction.name,
        operands,
        [vector(op.result.dtype, mma.c.count)],
        n=mma.width,
        dtypes=instruction.dtypes,
        transposed=(left is not None and left.tile.inner == 0, right.tile.inner == 1),
        steps=steps,
        buffers=tuple(dict.fromkeys(home.buffer for home in (left, right) if home)),
        **copied,
    ).result


@rule("dot_wait")
def _dot_wait(s: Scope, op: Op, *running: Value) -> list[Value]:
    if "pinned_by" in op.attrs:
        rings.pass_through(s.b, op.attrs["pinned_by"])
    types = [x.type for x in running]
    return s.b.op("wgmma_wait", running, types, pending=op.attrs["pending"], buffers=op.attrs["buffers"]).results


@rule("take_turn", "pass_turn")
def _ping_pong(s: Scope, op: Op) -> None:
    """Each warpgroup waits at its own named barrier, where the one before it arrives."""
    b, passes, only = s.b, op.name == "pass_turn", op.attrs.get("group")
    mine = b.apply("eq", b.div(b.warp, 4), only) if only else b.apply("lt", b.warp, 4) if only == 0 else None
    with b.when(mine or b.constant(True)):
        number = b.add(b.mod(b.add(b.div(b.warp, 4), int(passes)), b.count // WARPGROUP), TURN_BARRIERS)
        b.op("barrier_arrive" if passes else "barrier", [number], threads=2 * WARPGROUP)


@rule("dot")
def _dot(s: Scope, op: Op, *operands: Value) -> Value:
    """One slice of k from fragments in registers, or with no instruction all of it from shared memory."""
    b, mma = s.b, op.attrs["mma"]
    if mma.instruction:
        return by_instruction(b, mma, *operands)
    return by_fmas(b, op, mma, s.home(op.operands[0]), s.home(op.operands[1]), *operands[2:])


def by_instruction(b: Threads, mma: Mma, *operands: Value) -> Value:
    """Adds the product of two fragments to an accumulator."""
    (*factors, acc), instruction = operands, mma.instruction
    assert instruction is not None and mma.b is not None
    a, b_, c = instruction.a.count, instruction.b.count, instruction.c.count
    deep = mma.a.shape[1] // instruction.shape[2]  # instructions along k that one read serves
    tall, wide = mma.a.count // a // deep, mma.b.count // b_ // deep
    places = [(i, j, d) for d in range(deep) for j in range(wide) for i in range(tall)]
    steps = tuple(((i * wide + j) * c, (i * deep + d) * a, (j * deep + d) * b_) for i, j, d in places)
    if instruction.dtypes[0] is float32:
        factors = [b.apply("round_tf32", factor) for factor in factors]
    if instruction.widened:
        factors = [b.cast(factor, float32) for factor in factors]
        steps = tuple((to, left + at, right + at) for to, left, right in steps for at in range(a))
    return b.value("mma", [*factors, acc], acc.type, instruction=instruction.name, steps=steps)


def by_fmas(b: Threads, op: Op, mma: Mma, left: Home, right: Home, acc: Value | None = None) -> Value:
    """Adds `acc` last, so that no product is rounded at the size of a long sum. A `seeded` dot's is small."""
    assert mma.b is not None
    dtype, depth = op.result.dtype, mma.a.shape[1]
    # A thread with few results spreads each over several sums, which round less and do not wait for each other.
    totals = [b.splat(b.constant(0, dtype), mma.c.count)] * (8 if mma.c.count <= 8 else 1)
    offsets = mma.c.offsets
    rows, columns = (np.unique(offsets[:, axis]) for axis in (0, 1))
    picks = np.searchsorted(rows, offsets[:, 0]) * len(columns) + np.searchsorted(columns, offsets[:, 1])
    if acc and op.attrs.get("seeded"):
        totals[0], acc = b.take([acc], np.argsort(picks).tolist()), None

    def line(data: Value, layout: Layout, *coordinates: ArrayLike) -> Value:
        return b.take([data], layout.registers_at(np.stack(np.broadcast_arrays(*coordinates), 1)) or ())

    for start in range(0, op.operands[0].shape[-1], depth):
        first = b.cast(shared.read(b, left, mma.a, (0, start)), dtype)
        second = b.cast(shared.read(b, right, mma.b, (start, 0)), dtype)
        for inner in range(depth):
            factors = [line(first, mma.a, rows, inner), line(second, mma.b, inner, columns)]
            totals = [*totals[1:], b.value("outer_add", [*factors, totals[0]], totals[0].type)]
    while len(totals) > 1:
        totals = [*totals[2:], b.add(*totals[:2])]
    total = b.take(totals, picks.tolist())
    return b.add(acc, total) if acc else total
