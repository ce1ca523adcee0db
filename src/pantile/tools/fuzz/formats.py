"""Statements with FP4, block scales and inline assembly. Values of those dtypes live only within one expression."""

from __future__ import annotations

import math

from pantile.ir.dtypes import bfloat16, float8_e4m3fn, float32, int32, uint8
from pantile.tools.fuzz.dots import result_axes
from pantile.tools.fuzz.draft import Axes, Axis, Draft, Value, is_small, joined, spelled
from pantile.tools.fuzz.loads import load, operand, subject

_FP4, _E8M0 = "pt.float4_e2m1fn", "pt.float8_e8m0fnu"
_LESSER = {"sm_89+": "min.s32 %0, %1, %2;", "gfx942": "v_min_i32 %0, %1, %2"}


def round_trip(d: Draft) -> None:
    x, back = subject(d), d.pick(float32, bfloat16)
    d.let(f"{x}.astype({d.pick(_FP4, _E8M0)}).astype({spelled(back)})", back, x.axes, math.inf, False)


def pairs(d: Draft) -> None:
    """Packs FP4 into bytes, or unpacks them."""
    x = subject(d, 1)
    last = x.axes[-1]
    if last.size % 2 == 0 and d.chance(0.5):
        x = d.cast(x, int32)
        d.let(
            f"{x}.astype({_FP4}).bitcast(pt.uint8)", uint8, (*x.axes[:-1], Axis(last.size // 2, last.partial)), math.inf
        )
    elif is_small(axes := (*x.axes[:-1], Axis(2 * last.size, last.partial))):
        d.let(f"{d.cast(x, uint8)}.bitcast({_FP4}) * 2", float32, axes, 12)


def _factor(d: Draft, axes: Axes, inner: int, block: int) -> tuple[str, str, Axis]:
    """An operand of whole numbers up to 4, its scales up to 4, and its outer axis."""
    x, outer = load(d, axes, bfloat16, 4), 1 - inner
    blocks = Axis(-(-axes[inner].size // block))
    powers = load(d, (axes[0], blocks) if inner else (blocks, axes[1]), uint8, 2)
    scales = f"({powers} + 127).astype(pt.uint8).bitcast({_E8M0})"
    narrow = d.pick(_FP4, _FP4, spelled(float8_e4m3fn), spelled(bfloat16))
    if narrow != spelled(bfloat16) and d.chance(0.4):
        scales = f"({powers} + 1).astype(pt.float8_e4m3fn)"
    met = joined(Value("", int32, (x.axes[outer],)), Value("", int32, (powers.axes[outer],)))
    return f"{x}.astype({narrow})", f"{scales}.pad(1, {inner})", met[0]


def scaled_dot(d: Draft) -> None:
    (m, n), k, block = result_axes(d), Axis(d.pick(32, 48, 64)), d.pick(16, 32)
    if not (is_small((m, k)) and is_small((k, n)) and m.size * n.size <= 4096):
        return
    (a, a_scale, rows), (b, b_scale, columns) = _factor(d, (m, k), 1, block), _factor(d, (k, n), 0, block)
    text = f"pt.dot({a}, {b}, a_scale={a_scale}, b_scale={b_scale}, block={block})"
    d.let(text, float32, (rows, columns), 16 * 16 * k.size, False)


def assembly(d: Draft) -> None:
    x = d.cast(subject(d), int32)
    y = d.cast(operand(d, x.axes), int32)
    d.let(f"pt.asm({_LESSER!r}, {x}, {y}, portable=pt.minimum)", int32, joined(x, y), max(x.bound, y.bound))


STATEMENTS = {round_trip: 0.5, pairs: 0.7, scaled_dot: 2.5, assembly: 0.5}
