"""What the compiler optimises in loops: sums of reductions, masks by position, and online softmaxes.

Exponents are small whole numbers and the base is 2, so every weight is exact, as are their sums.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from pantile.ir.dtypes import float32
from pantile.tools.fuzz import writes
from pantile.tools.fuzz.draft import Axes, Axis, Draft, Span, Value, is_small, joined, spelled
from pantile.tools.fuzz.loads import load, subject

_INF = 'float("inf")'
_MOST_STEPS = 4


def reduce_into(d: Draft, x: Value, limit: float) -> bool:
    """Updates a variable with a reduction of a new tile, by at most `limit`. Says whether there was room."""
    more = [Axis.of(d.spans[-1]) if d.spans and d.chance(0.7) else Axis(d.side()), Axis(d.side())][: d.pick(1, 1, 2)]
    at = d.between(0, len(x.axes))
    axes, count = (*x.axes[:at], *more, *x.axes[at:]), math.prod(axis.size for axis in more)
    spans = [axis.span for axis in axes if axis.span]
    if not is_small(axes) or limit < 2 * count + 1 or len(set(spans)) < len(spans) or not set(spans) <= set(d.spans):
        return False
    y, along = load(d, axes, x.dtype, min(limit // (2 * count + 1), 5)), tuple(range(at, at + len(more)))
    if y.shape != tuple(axis.size for axis in axes):
        return False
    total = f"pt.sum({y}, {along})"
    forms = [f"{x} + {total}", f"{total} - {x}", f"{x} * -1 + {total} * 2 + 1", f"{x} - {total}"]
    forms += [f"pt.maximum({x}, pt.max({y}, {along}))", f"pt.minimum(pt.min({y}, {along}), {x})"]
    d.line(f"{x} = ({d.pick(*forms)}).astype({spelled(x.dtype)})")
    return True


def _position_test(d: Draft, axes: Axes) -> str:
    """A condition on the positions in a matrix, which often holds everywhere or nowhere."""
    if d.chance(0.3):
        return f"({'~' * d.chance(0.3)}{_position_test(d, axes)} {d.pick('&', '|')} {_position_test(d, axes)})"
    i, j = (f"(pt.arange({axis.size}) + ({d.integer(0, 3)}) * {axis.size})" for axis in axes)
    i, j, far = f"{i}[:, None]", f"{j}[None, :]", 2 * max(axis.size for axis in axes)
    near_overflow = f"({d.integer(0, far)} + {2**31 - 1 - far})"
    sides = [(i, j), (f"{i} + ({d.integer(-far, far)})", j), (f"abs({i} - {j})", f"({d.integer(0, 2 * far)})")]
    sides += [
        (f"{i} // {far}", f"{j} // ({d.integer(far - 1, far)})"),
        (f"-2 * {i}", f"pt.minimum({j}, {far}) - {far}"),
    ]
    left, right = d.pick(*sides, (f"{i} + {near_overflow}", j))
    return f"({left} {d.pick('<', '<=', '>', '>=', '>=', '==', '!=')} {right})"


def mask(d: Draft) -> None:
    x = subject(d, 2) if d.chance(0.4) else load(d, (Axis(64), Axis(d.pick(32, 64))), d.usual, 9)
    x = d.exactly(x, float32, 2**11)
    if len(x.axes) == 2 and min(x.shape) > 1:
        test = _position_test(d, x.axes)
        forms = f"pt.where({test}, {x}, 3.0)", f"pt.where({test}, 0.0, {x})", f"{x} * {test}"
        d.let(d.pick(*forms, f"{x} + pt.where({test}, 0.0, 2.0)"), float32, x.axes, x.bound + 3, False)


@contextmanager
def _steps(d: Draft, size: int) -> Iterator[Axis]:
    dim, name = d.dim(d.length(size, _MOST_STEPS)), d.name("k")
    d.tiles[dim] = size
    with d.block(f'for {name} in pt.steps("{dim}"):', _MOST_STEPS):
        d.line(f"{name} = {name}[:{size}]")
        d.spans.append(Span(name, dim, size))
        d.integers.append(f"{name}.start // {size}")
        yield Axis.of(d.spans[-1])


def _scores(d: Draft, rows: Axis, columns: Axis) -> Value:
    """A scaled and masked dot, of at most 32 in magnitude, or -inf."""
    a, b = (load(d, axes, d.usual, 1) for axes in ((rows, Axis(16)), (Axis(16), columns)))
    text = f"({a} @ {b}) * {d.pick('2.0', '-1.0', *[f'({d.integer(-1, 2)}).astype(pt.float32)'] * 3)}"
    for _ in range(d.between(0, 2)):
        test = _position_test(d, (rows, columns))
        text = d.pick(
            f"pt.where({test}, {text}, {d.pick(f'-{_INF}', '-9.0')})", f"{text} + pt.where({test}, 0.0, -3.0)"
        )
    return d.let(text, float32, (a.axes[0], b.axes[1]), math.inf, False)


def online_softmax(d: Draft) -> None:
    """With a dot, each step writes its weights. Without one, the loop sums them."""
    has_dot = d.matrices and d.chance(0.7)
    rows, size = (Axis(64), d.pick(32, 64)) if has_dot else (Axis(d.pick(2, 3, 4, 8)), d.pick(16, 48, 64, 256))
    start, may_be_nan, plain = d.pick(f"-{_INF}", "-3.0"), d.name("may_be_nan"), d.name("plain")
    top = d.let(f"pt.full(({rows.size},), {start}, pt.float32)", float32, (rows,), math.inf, False)
    total = d.let(f"pt.zeros(({rows.size},), pt.float32)", float32, (rows,), math.inf, False)
    d.line(f"{may_be_nan}, {plain} = False, {total}")
    with _steps(d, size) as columns:
        s = _scores(d, rows, columns) if has_dot else load(d, (rows, columns), float32, 3)
        s = d.let(f"{s}.pad(0, 0)", float32, (rows, s.axes[1]), math.inf, False)
        new = d.let(f"pt.maximum({top}, pt.max({s}, 1))", float32, (rows,), math.inf, False)
        base = d.pick(new.text, f"pt.where({new} == -{_INF}, 0.0, {new})")
        p = d.let(f"pt.exp2({s} - {base}[:, None])", float32, s.axes, math.inf, False)
        if has_dot:
            writes.store(d, p)
        else:
            weight = load(d, s.axes, float32, 3) if d.chance(0.5) else replace(p, text="1.0")
            weighted = d.let(f"{p} * {weight}", float32, joined(p, weight), math.inf, False)
            d.line(f"{total} = {total} * pt.exp2({top} - {base}) + pt.sum({weighted}, 1)")
            if base == new.text and _INF in start:  # if the first step has no score, the sum is NaN or right
                d.line(f"{may_be_nan} |= ({d.spans[-1].text}.start <= 0) & ~pt.any({s} > {start})")
                d.line(f"{plain} += pt.sum(pt.exp2({s}) * {weight}, 1)")
        d.line(f"{top} = {new}")
    right = f"{plain} * pt.exp2(-pt.maximum({top}, -3.0))"
    d.line(f"{total} = pt.where({may_be_nan} & ({total} != {total}), {right}, {total})")
    for x in (top, total):
        writes.store(d, x)
