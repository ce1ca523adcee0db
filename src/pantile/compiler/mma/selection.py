"""Chooses the instruction for each `dot`, and how the warps divide its result."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from pantile.compiler.layout.coalescing import spread
from pantile.compiler.mma import fragments
from pantile.compiler.rewrite import carried, users
from pantile.ir import limits
from pantile.ir.core import Block, Op, Value
from pantile.ir.dtypes import float32, int8, uint8
from pantile.ir.errors import CompileError
from pantile.ir.layout import Layout, registers, threads
from pantile.ir.ops import OPS
from pantile.ir.program import Program
from pantile.targets import Feature, Target
from pantile.targets.instructions import MatrixInstruction

GROUP = 128
"""Threads in a warpgroup."""

_SPILLING = 128  # sums in a thread; a scalar product holds them twice


@dataclass(frozen=True)
class Product:
    """`a` and `b` are the layouts of one instruction's worth of the inner dimension; `a_whole` is of all of it."""

    kind: Literal["warpgroup", "warp", "scalar"]
    c: Layout
    a: Layout
    b: Layout | None
    a_whole: Layout | None  # None where a is never taken from registers
    instruction: MatrixInstruction | None = None
    parts: tuple[int, int] = (1, 1)  # warps or warpgroups along m and n
    width: int = 0  # n of a warpgroup instruction
    unswizzled: tuple[bool, bool] = (False, False)  # operands that are read along their rows, in whole pieces

    def granule(self, side: int, axis: int) -> int:
        """What the panels of an operand must divide if `axis` runs along its rows; 0 for no constraint."""
        return (64, self.width)[side] if self.kind == "warpgroup" and axis == side else 0

    def leading(self, steps: int) -> Layout:
        """Like `a_whole`, for the first `steps` instructions of warpgroups that each have 64 rows."""
        word = self.a.count // 4
        return Layout.of(self.a.axes[0], (registers(word, 1), threads(4, 1), registers(2 * steps, 2 * word)))


def choose(program: Program, warps: int, target: Target) -> dict[Op, Product]:
    dots = [op for op in program.body.walk() if op.name == "dot"]
    by_rows = _wants_whole_rows(program.body, dots)
    products = {}
    for op in dots:
        exact = op.operands[0].dtype is float32 and op.attrs.get("precision", "exact") == "exact"
        product = None if exact else _warpgroup(op, warps, target) or _warp(op, warps, target, op in by_rows)
        if product is None and not exact:
            program.notes.append(("no matrix instruction fits this dot's shape and dtype", op.location))
        products[op] = product or _scalar(op, warps, target)
        if products[op].kind == "warp" and not target.has(Feature.LOAD_MATRIX):
            products[op] = fragments.widen(program, op, products, dots, target.warp_size)
    _check_unrolling(products)
    return products


def _check_unrolling(products: dict[Op, Product]) -> None:
    """Scalar products whose sums overflow the registers count together: each slows ptxas down on the others."""
    spilling = 0
    for op, product in products.items():
        if product.kind == "scalar":
            own = product.c.count * op.operands[0].shape[1]
            spilling += own * (product.c.count >= _SPILLING)
            if (work := max(own, spilling)) > limits.MULTIPLY_ADDS:
                raise CompileError(
                    f"this dot has no matrix instruction, and brings each thread to {work} multiply-adds, past the "
                    f"limit of {limits.MULTIPLY_ADDS} such instructions in a thread: use smaller tiles or more warps",
                    op.location,
                )


def _warpgroup(op: Op, warps: int, target: Target) -> Product | None:
    (m, k), n, dtype = op.operands[0].shape, op.result.shape[1], op.operands[0].dtype
    supported = dtype.is_float or dtype is int8
    if not target.has_async_mma or not supported or warps % 4 or m % 64 or k * dtype.bytes % 32:
        return None
    down = math.gcd(m // 64, warps // 4)
    across = warps // 4 // down
    step = 16 if dtype in (int8, uint8) else 8
    if n % (step * across):
        return None
    columns, word = n // across, 4 // dtype.bytes
    width = max(size for size in range(step, 257, step) if columns % size == 0)

    def rows(pair: int, block: int) -> tuple[object, ...]:
        return (
            threads(8, 4),
            registers(2, pair),
            threads(4, 32),
            registers(m // 64 // down, block),
            threads(down, GROUP),
        )

    def a_layout(steps: int) -> Layout:
        inner = registers(word, 1), threads(4, 1), registers(2 * steps, 2 * word)
        return Layout.of(rows(word, 4 * word * steps), inner)  # type: ignore[arg-type]

    c_columns = registers(2, 1), threads(4, 1), registers(columns // 8, 4), threads(across, GROUP * down)
    c = Layout.of(rows(2, columns // 2), c_columns)  # type: ignore[arg-type]
    return Product("warpgroup", c, a_layout(1), None, a_layout(k * dtype.bytes // 32), None, (down, across), width)


def _warp(op: Op, warps: int, target: Target, by_rows: bool) -> Product | None:
    (m, k), n = op.operands[0].shape, op.result.shape[1]
    for instruction in target.mma:
        im, in_, ik = instruction.shape
        if instruction.dtypes == (op.operands[0].dtype, op.operands[1].dtype) and not (m % im or n % in_ or k % ik):
            break
    else:
        return None
    splits = [(d, math.gcd(warps // d, n // in_)) for d in range(1, warps + 1) if warps % d == 0 and m // im % d == 0]
    down, across = min(splits, key=lambda s: (-s[0] * s[1], -s[0] if by_rows else m // s[0] + n // s[1], -s[0]))
    tall, wide = m // im // down, n // in_ // across
    m_warps, n_warps = threads(down, target.warp_size), threads(across, target.warp_size * down)
    a, b, c = instruction.a, instruction.b, instruction.c
    a_rows = (*a.axes[0], registers(tall, a.count), m_warps)
    return Product(
        "warp",
        c=Layout.of(
            (*c.axes[0], registers(tall, c.count * wide), m_warps), (*c.axes[1], registers(wide, c.count), n_warps)
        ),
        a=Layout.of(a_rows, a.axes[1]),
        b=Layout.of(b.axes[0], (*b.axes[1], registers(wide, b.count), n_warps)),
        a_whole=Layout.of(a_rows, (*a.axes[1], registers(k // ik, a.count * tall))),
        instruction=instruction,
        parts=(down, across),
    )


def _scalar(op: Op, warps: int, target: Target) -> Product:
    c = spread(op.result.shape, warps * target.warp_size, target.warp_size, vector=4, widest=16)
    inner = [registers(math.gcd(op.operands[0].shape[1], 4), 0)]
    return Product("scalar", c, Layout.of(c.axes[0], inner), Layout.of(inner, c.axes[1]), None)


def _wants_whole_rows(body: Block, dots: list[Op]) -> set[Op]:
    """Dots whose result is reduced along its rows or becomes another's left operand, and those others."""
    used = users(body)
    places = {value: group for op in body.walk() if op.blocks for group in carried(op) for value in group}
    wanting = set()
    for dot in dots:
        seen: set[Value] = set()
        pending = [dot.result]
        while pending:
            value = pending.pop()
            if value in seen or value.shape != dot.result.shape:
                continue
            seen.add(value)
            pending += places.get(value, [])
            for user in used[value]:
                if not isinstance(user, Op):
                    continue
                if user.name == "dot" and user.operands[0] is value:
                    wanting |= {dot, user}
                elif user.name == "reduce" and user.attrs["axis"] == 1:
                    wanting.add(dot)
                elif OPS[user.name].elementwise or user.name == "mask":
                    pending.append(user.result)
    return wanting
