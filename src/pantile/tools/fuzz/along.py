"""Statements that sort, gather, count or combine along an axis, and dots with a batch."""

from __future__ import annotations

import math
from dataclasses import replace

from pantile.ir.dtypes import bfloat16, bool_, float8_e4m3fn, float16, float32, int8, int32, int64, uint32
from pantile.tools.fuzz.draft import Axis, Draft, Value, is_small, joined
from pantile.tools.fuzz.loads import load, operand, subject
from pantile.tools.fuzz.shaping import but

_AFFINE = "lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1])"
_LATEST = "lambda a, b: (a[0] | b[0], pt.where(b[0], b[1], a[1]))"
_MOST_BATCHED_WORK = 2**16  # multiplications


def _subject(d: Draft) -> tuple[Value, int]:
    x = subject(d, 1)
    return x, d.between(0, len(x.axes) - 1)


def sort(d: Draft) -> None:
    (x, axis), descending = _subject(d), ", descending=True" * d.chance(0.5)
    axes, first = x.axes, ""
    if d.chance(0.4):
        count = d.between(1, min(x.shape[axis], d.pick(4, 64)))
        top = but(axes, axis, Axis(count, axes[axis].partial))
        axes, first = (top, f"[{':, ' * axis}:{count}]") if is_small(top) else (axes, "")
    names = d.pick(["sort"], ["argsort"], ["sort", "argsort"])
    if "sort" in names:
        settled = x.settled and math.isfinite(x.bound)  # a NaN loses its payload
        d.let(f"pt.sort({x}, {axis}{descending}){first}", x.dtype, axes, x.bound, settled)
    if "argsort" in names:
        d.let(f"pt.argsort({x}, {axis}{descending}){first}", int32, axes, x.shape[axis])


def take(d: Draft) -> None:
    x, axis = _subject(d)
    if not is_small(axes := but(x.axes, axis, d.pick(x.axes[axis], Axis(d.side())))):
        return
    index = operand(d, axes, whole=True)
    others = joined(*(replace(each, axes=but(each.axes, axis, Axis(1))) for each in (x, index)))
    places = f"{d.cast(index, d.pick(int32, int32, int64))} % {x.shape[axis] + 2} - 1"
    d.let(
        f"pt.take_along_axis({x}, {places}, {axis})", x.dtype, but(others, axis, index.axes[axis]), x.bound, x.settled
    )


def stepped(d: Draft) -> None:
    x, axis = _subject(d)
    size, step = x.shape[axis], d.pick(-1, -1, 2, 2, 3, 4, -2)
    start = d.pick(None, None, d.between(-size, size - 1) if step < 0 else d.between(0, size - 1))
    axes = but(x.axes, axis, Axis(len(range(size)[start::step]), x.axes[axis].partial))
    if is_small(axes):
        d.let(f"{x}[{':, ' * axis}{start}::{step}]", x.dtype, axes, x.bound, x.settled)


def histogram(d: Draft) -> None:
    (x, axis), bins = _subject(d), d.side()
    axes, along = (but(x.axes, axis, Axis(bins)), f", {axis}") if d.chance(0.5) else ((Axis(bins),), "")
    if is_small(axes):
        d.let(f"pt.histogram({d.cast(x, int32)} % {bins + 2} - 1, {bins}{along})", int32, axes, math.prod(x.shape))


def combine(d: Draft) -> None:
    """Functions that do not commute, and are exact: on integers, or only choosing."""
    x, axis = _subject(d)
    other = d.cast(operand(d, x.axes), int32)
    if d.chance(0.5):
        dtype = d.pick(int32, int64)  # both must wrap alike, or it would not be associative
        x, function, first = d.cast(x, dtype), _AFFINE, f"{d.cast(other, dtype)} | 1"
    else:
        function, first = _LATEST, f"{other} % 3 == 0"
    axes, bound = joined(x, other), math.inf if function == _AFFINE else x.bound
    if d.chance(0.5):
        text = f"pt.scan({function}, ({first}, {x}), {axis}{', reverse=True' * d.chance(0.5)})"
    else:
        text, axes = f"pt.reduce({function}, ({first}, {x}), {axis})", but(axes, axis)
    d.let(f"{text}[1]", x.dtype, axes, bound, x.settled)


def cumprod(d: Draft) -> None:
    x, axis = _subject(d)
    dtype = d.pick(int32, uint32, float32)
    factors = f"pt.where({d.cast(x, bool_)}, -1.0, 1.0)" if dtype is float32 else f"{d.cast(x, dtype)} | 1"
    text = f"pt.cumprod({factors}, {axis}{', reverse=True' * d.chance(0.4)})"
    d.let(text, dtype, x.axes, 1 if dtype is float32 else math.inf)


def batched_dot(d: Draft) -> None:
    batch = [Axis(d.pick(1, 2, 2, 3, 4, 8)) for _ in range(d.pick(1, 1, 2))]
    spans = [Axis.of(span) for span in d.random.sample(d.spans, len(d.spans)) if span.size <= 32]
    m, k, n = (spans.pop() if spans and d.chance(0.4) else Axis(d.pick(16, 16, 16, 32, 8, 3)) for _ in range(3))
    shapes = [(*(Axis(1) if d.chance(0.2) else axis for axis in batch), *pair) for pair in ((m, k), (k, n))]
    work = math.prod(axis.size for axis in (*batch, m, k, n))
    if work > _MOST_BATCHED_WORK or not all(map(is_small, [*shapes, (*batch, m, n)])):
        return
    dtype = d.pick(float16, bfloat16, bfloat16, float32, int8, float8_e4m3fn)

    def factor(axes: tuple[Axis, ...]) -> Value:
        if d.chance(0.3):
            return d.exactly(operand(d, axes, whole=True), dtype, 3)
        if d.chance(0.5):
            return load(d, axes, dtype, 3)
        x = load(d, (*axes[:-2], axes[-1], axes[-2]), dtype, 3)
        return d.let(f"{x}.mT", dtype, (*x.axes[:-2], x.axes[-1], x.axes[-2]), x.bound)

    a, b = map(factor, shapes)
    axes = (*joined(*(replace(x, axes=x.axes[:-2]) for x in (a, b))), a.axes[-2], b.axes[-1])
    text = f"pt.dot({a}, {b}{', 1' * d.chance(0.4)})"
    d.let(text, float32 if dtype.is_float else int32, axes, a.bound * b.bound * k.size + 1, False)


STATEMENTS = {sort: 2, take: 1, stepped: 1.5, histogram: 0.7, combine: 2, cumprod: 0.4, batched_dot: 2}
