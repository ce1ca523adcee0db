"""Lays out the fragments of a warp-wide MMA, and orders them so that plain loads from shared memory are wide.

A matrix instruction fixes which lane holds what only up to two freedoms. The inner dimension may be taken in any order
that both operands share, so a lane can take 16 neighbouring bytes and spend them over several instructions. And the
rows or columns of neighbouring instructions may be interleaved, so that a lane reads neighbours from an operand that
lies the other way. Targets with `LOAD_MATRIX` need neither.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from pantile.compiler.layout.blocked import contiguous_axis
from pantile.ir.core import Op, Value
from pantile.ir.layout import Factor, Layout, registers, threads
from pantile.ir.ops import OPS
from pantile.ir.program import ALIGNMENT, Program
from pantile.ir.scheduled import Mma
from pantile.targets.instructions import MatrixInstruction

Order = tuple[tuple[Factor, ...], Sequence[int]]
"""The factors of k that one read covers, and how many fragments are interleaved along m and along n."""


def _origin(value: Value) -> tuple[Op | None, bool]:
    """The dot or load whose order a tile keeps, and whether it has been transposed since."""
    found: list[tuple[Op, bool]] = []
    pending, seen = [(value, False)], {value}
    for tile, flipped in pending:
        op = tile.op
        if op is not None and op.name in ("dot", "load"):
            found.append((op, flipped))
        elif op is not None and op.name == "if":
            pending += [(block.yields[op.results.index(tile)], flipped) for block in op.blocks]
        elif op is not None and (op.name in ("transpose", "mask") or OPS[op.name].elementwise):
            swapped = flipped ^ (op.name == "transpose" and tuple(op.attrs["order"]) == (1, 0))
            earlier = [each for each in op.operands if each.type.count == tile.type.count and each not in seen]
            seen.update(earlier)
            pending += [(each, swapped) for each in earlier]
    return min(found, key=lambda pair: pair[0].name != "dot") if found else (None, False)


def _lies_along(program: Program, source: Op | None, flipped: bool) -> int | None:
    """The axis along which the operand's elements are neighbours."""
    if source is None:
        return None
    axis = 1 if source.name == "dot" else contiguous_axis(source, program.tensors[source.attrs["tensor"]])
    return None if axis is None else axis ^ flipped


def spread(
    instruction: MatrixInstruction, shape: Sequence[int], parts: tuple[int, int], warp: int, order: Order | None = None
) -> Mma:
    """A warp-wide instruction repeated over m, n and k, by `parts` of warps along the first two."""
    (m, n, k), (im, in_, ik), (down, across) = shape, instruction.shape, parts
    a, b, c, tall, wide = instruction.a, instruction.b, instruction.c, m // im // down, n // in_ // across
    inner, interleaved = order or ((), (1, 1))
    each = math.prod(factor.size for factor in inner if not factor.over_threads) if inner else a.count

    def outer(side: int, own: tuple[Factor, ...], stride: int) -> tuple[Factor, ...]:
        """An outer axis: the instruction's `own` factors, among fragments that are `stride` registers apart."""
        low, count = interleaved[side], (tall, wide)[side]
        warps = threads(across, warp * down) if side else threads(down, warp)
        return registers(low, stride), *own, registers(count // low, stride * low), warps

    rows, columns = outer(0, a.axes[0], each), inner or a.axes[1]
    return Mma(
        c=Layout.of(outer(0, c.axes[0], c.count * wide), outer(1, c.axes[1], c.count)),
        a=Layout.of(rows, columns),
        b=Layout.of(inner or b.axes[0], outer(1, b.axes[1], each)),
        a_whole=Layout.of(rows, (*columns, registers(k // ik * a.count // each, each * tall))),
        instruction=instruction,
        parts=parts,
    )


def widen(program: Program, op: Op, dots: Sequence[Op], warp: int) -> Mma:
    """The warp-wide MMA of `op`, reordered. Dots that come before it must have been already."""
    mma: Mma = op.attrs["mma"]
    instruction, (down, across) = mma.instruction, mma.parts
    assert instruction is not None
    (m, k), n, (im, in_, ik) = op.operands[0].shape, op.result.shape[1], instruction.shape
    tall, wide, piece = m // im // down, n // in_ // across, ALIGNMENT // op.operands[0].dtype.bytes
    origins = [_origin(value) for value in op.operands[:2]]

    lanes = [factor for factor in instruction.a.axes[1] if factor.over_threads]
    held, feeder = instruction.a.count, origins[0][0]
    along = [_lies_along(program, *origin) for origin in origins]
    # Where both lie across k, lanes that are half a swizzle's rows apart meet different banks.
    run = math.gcd(4 if along == [0, 1] else piece, k // ik * held)
    if feeder is not None and "mma" in feeder.attrs and not origins[0][1]:  # it stays in registers if the orders agree
        run = math.gcd(feeder.attrs["mma"].c.run(1), k // ik * held)
    inner = (registers(run, 1), *lanes, registers(max(run, held) // run, run))

    interleaved, crosswise = [1, 1], [False, False]
    for side, count in enumerate((tall, wide)):
        source = origins[side][0]
        if along[side] == side:
            readers = sum(_origin(value)[0] is source for dot in dots for value in dot.operands[:2])
            # Whole pieces meet every bank only without a swizzle, which a tile that is also read by rows must keep.
            alone = source is not None and source.name == "load" and readers == 1
            interleaved[side] = math.gcd(count, piece if alone else piece // 2)
            crosswise[side] = alone and interleaved[side] == piece
    ordered = spread(instruction, (m, n, k), mma.parts, warp, (inner, interleaved))
    return replace(ordered, unswizzled=(crosswise[0], crosswise[1]))
