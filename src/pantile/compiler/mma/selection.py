"""Chooses the instruction for each `dot`, and how the warps divide its result."""

from __future__ import annotations

import math

from pantile.compiler.layout.blocked import blocked
from pantile.compiler.mma import fragments
from pantile.compiler.options import Options
from pantile.ir import limits
from pantile.ir.core import Block, Op, Value
from pantile.ir.dtypes import DType, bfloat16
from pantile.ir.errors import CompileError
from pantile.ir.flow import carried, closure
from pantile.ir.layout import Layout, registers, threads
from pantile.ir.ops import OPS
from pantile.ir.ops.tile import is_exact
from pantile.ir.program import Program
from pantile.ir.rewrite import users
from pantile.ir.scheduled import Mma
from pantile.targets import Feature, Target

NO_INSTRUCTION = "no matrix instruction fits this dot's shape and dtype"

_SPILLING = 128  # sums in a thread; a dot on FMAs holds them twice
_BESIDE_A_RESULT = 26  # ptxas refuses a wgmma unless the launch has these registers too, whatever setmaxnreg adds


def select_instructions(program: Program, options: Options) -> bool:
    dots, warps, target = [op for op in program.body.walk() if op.name == "dot"], options.warps, options.target
    by_rows = _wants_whole_rows(program.body, dots) if dots else set()
    for op in dots:
        (a, b), exact = op.operands[:2], is_exact(op)
        mma = None if exact else choose((a.dtype, b.dtype), (*op.result.shape, a.shape[1]), options, op in by_rows)
        if mma is None and not exact:
            program.notes.append((NO_INSTRUCTION, op.location))
        op.attrs["mma"] = mma or by_fmas(op, warps, target)
        if exact and (pieces := for_pieces((*op.result.shape, a.shape[1]), options, op in by_rows)):
            op.attrs |= {"mma": _on_fmas(op, pieces.c), "emulated": pieces}
        if mma and mma.instruction and not target.has(Feature.LOAD_MATRIX):
            op.attrs["mma"] = fragments.widen(program, op, dots, target.warp_size)
    check_unrolling(dots)
    program.level = "planned"
    return bool(dots)


def choose(dtypes: tuple[DType, DType], shape: tuple[int, ...], options: Options, by_rows: bool = False) -> Mma | None:
    """The best matrix instruction that fits these dtypes and this m, n and k."""
    asynchronous = _asynchronous(dtypes, shape, options)
    return asynchronous or by_warps(dtypes, shape, options.warps, options.target, by_rows)


def for_pieces(shape: tuple[int, ...], options: Options, by_rows: bool = False) -> Mma | None:
    """The same for the pieces of a float32 dot, if it is to be emulated."""
    return choose((bfloat16, bfloat16), shape, options, by_rows) if options.emulates else None


def by_warps(
    dtypes: tuple[DType, DType], shape: tuple[int, ...], warps: int, target: Target, by_rows: bool = False
) -> Mma | None:
    """The same among the warp-wide instructions."""
    m, n, k = shape
    for instruction in target.mma:
        im, in_, ik = instruction.shape
        if instruction.dtypes == dtypes and not (m % im or n % in_ or k % ik):
            break
    else:
        return None
    splits = [(d, math.gcd(warps // d, n // in_)) for d in range(1, warps + 1) if warps % d == 0 and m // im % d == 0]
    parts = min(splits, key=lambda s: (-s[0] * s[1], -s[0] if by_rows else m // s[0] + n // s[1], -s[0]))
    return fragments.spread(instruction, shape, parts, target.warp_size)


def check_unrolling(dots: list[Op]) -> None:
    """Dots on FMAs whose sums overflow the registers count together: each slows ptxas down on the others."""
    spilling = 0
    for op in dots:
        if not (mma := op.attrs["mma"]).instruction and not mma.async_instruction and "emulated" not in op.attrs:
            own = mma.c.count * op.operands[0].shape[-1]
            spilling += own * (mma.c.count >= _SPILLING)
            if (work := max(own, spilling)) > limits.MULTIPLY_ADDS:
                raise CompileError(
                    f"this dot has no matrix instruction, and brings each thread to {work} multiply-adds, past the "
                    f"limit of {limits.MULTIPLY_ADDS} such instructions in a thread: use smaller tiles or more warps",
                    op.location,
                )


def _asynchronous(dtypes: tuple[DType, DType], shape: tuple[int, ...], options: Options) -> Mma | None:
    (m, n, k), count, target = shape, options.threads, options.target
    for instruction in target.async_mma:
        a, c, group = instruction.a, instruction.c, instruction.threads
        if instruction.dtypes != dtypes or count % group or m % c.shape[0] or k % a.shape[1]:
            continue
        down = math.gcd(m // c.shape[0], count // group)
        tall, across, deep = m // c.shape[0] // down, count // group // down, k // a.shape[1]
        at_launch = target.registers // (count + group * options.may_have_producer) // 8 * 8
        widest = (at_launch - _BESIDE_A_RESULT) * c.shape[1] // c.count
        if width := max((size for size in instruction.widths if size <= widest and not n % (size * across)), default=0):
            break
    else:
        return None
    wide, m_groups = n // across // c.shape[1], threads(down, group)

    def left(steps: int) -> Layout:
        rows = *a.axes[0], registers(tall, a.count * steps), m_groups
        return Layout.of(rows, (*a.axes[1], registers(steps, a.count)))

    result = Layout.of(
        (*c.axes[0], registers(tall, c.count * wide), m_groups),
        (*c.axes[1], registers(wide, c.count), threads(across, group * down)),
    )
    return Mma(result, left(1), None, left(deep), async_instruction=instruction, parts=(down, across), width=width)


def by_fmas(op: Op, warps: int, target: Target) -> Mma:
    return _on_fmas(op, blocked(op.result.shape, warps * target.warp_size, target.warp_size, vector=4, widest=16))


def _on_fmas(op: Op, c: Layout) -> Mma:
    inner = [registers(math.gcd(op.operands[0].shape[-1], 4), 0)]
    return Mma(c, Layout.of(c.axes[-2], inner), Layout.of(inner, c.axes[-1]), None)


def _wants_whole_rows(body: Block, dots: list[Op]) -> set[Op]:
    """Dots whose result is reduced along its rows or becomes another's left operand, and those others."""
    used = users(body)
    places = {value: group for op in body.walk() if op.blocks for group in carried(op) for value in group}

    def following(x: Value) -> list[Value]:
        ops = (op for op in used[x] if isinstance(op, Op) and (OPS[op.name].elementwise or op.name == "mask"))
        return [each for each in (*places.get(x, ()), *(op.result for op in ops)) if each.shape == x.shape]

    wanting = set()
    for dot in dots:
        for value in closure(dot.results, following):
            for user in (user for user in used[value] if isinstance(user, Op)):
                if user.name == "dot" and user.operands[0] is value:
                    wanting |= {dot, user}
                elif user.name == "reduce" and user.attrs["axis"] == 1:
                    wanting.add(dot)
    return wanting
