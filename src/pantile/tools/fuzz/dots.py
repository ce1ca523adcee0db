"""Calls of `dot`, with operands that reach them by each path that the compiler has."""

from __future__ import annotations

import math

from pantile.ir import dtypes
from pantile.ir.dtypes import DType, bfloat16, float16, float32, int8, int32
from pantile.tools.fuzz.draft import EXACT, Axes, Axis, Draft, Span, Value, is_small, joined, largest_whole
from pantile.tools.fuzz.loads import gather, load, operand, some_axes

FLOAT8_EXACT = 2**12
"""Sums of 8-bit floats up to this are exact on Hopper's tensor cores, which keep 14 bits of them."""

_FLOAT8 = (dtypes.float8_e4m3fn, dtypes.float8_e5m2, dtypes.float8_e4m3fnuz, dtypes.float8_e5m2fnuz)
_FLOATS = {float16: 6, bfloat16: 6, float32: 2, **dict(zip(_FLOAT8, (2, 0.7, 0.7, 0.3), strict=True))}
_INTEGERS = {int8: 6, dtypes.uint8: 1, dtypes.int16: 0.5, int32: 0.5}
_MOST_SCALAR_WORK = 2**16  # multiplications in a dot that may have no matrix instruction


def _pages(d: Draft, axes: Axes, dtype: DType, bound: int) -> Value:
    """Like loads that are joined one below the other."""
    (rows, columns), count = axes, d.pick(2, 2, 4)
    span = columns.span if columns.span in d.spans else None
    dims = d.dim(3), d.dim(rows.size // count, fixed=True), span.dim if span else d.dim(columns.size, fixed=True)
    name = d.tensor("x", dims, dtype, bound).name
    parts = ", ".join(f"{name}[{d.integer(0, 3)}, :, {span.text if span else ':'}]" for _ in range(count))
    made = Axis(rows.size), Axis.of(span) if span else Axis(columns.size)
    return d.let(f"pt.concatenate([{parts}])", dtype, made, bound)


def _windows(d: Draft, axes: Axes, dtype: DType, bound: int) -> Value:
    """A box whose rows are merged."""
    (rows, columns), count, step = axes, d.pick(2, 4), d.pick(1, 1, 2)
    span = columns.span if columns.span in d.spans else None
    dims = d.dim(count + 1), d.dim(rows.size // count + 3), span.dim if span else d.dim(columns.size, fixed=True)
    name = d.tensor("x", dims, dtype, bound).name
    outer = f'pt.span("{dims[0]}", size={count}).pad() + ({d.integer(-1, 1)})'
    inner = f'pt.span("{dims[1]}", size={rows.size // count}).pad() * {step} - 1'
    text = f"{name}[{outer}, {inner}, {span.text if span else ':'}].reshape(-1, {columns.size})"
    return d.let(text, dtype, (Axis(rows.size), Axis.of(span) if span else Axis(columns.size)), bound)


def _gathered(d: Draft, axes: Axes, dtype: DType, bound: int) -> Value:
    """Rows of a table, picked by a tile of integers."""
    (rows, columns), (ids, dim) = axes, gather(d, axes[:1])
    if ids.shape != (rows.size,):
        return load(d, axes, dtype, bound)
    span = columns.span if columns.span in d.spans else None
    name = d.tensor("x", (dim, span.dim if span else d.dim(columns.size, fixed=True)), dtype, bound).name
    made = ids.axes[0], Axis.of(span) if span else Axis(columns.size)
    return d.let(f"{name}[{ids}, {span.text if span else ':'}]", dtype, made, bound)


def _factor(d: Draft, axes: Axes, dtype: DType, limit: float, known: Value | None) -> Value:
    bound = int(min(limit, largest_whole(dtype), 9))
    if known is not None:
        return d.exactly(known, dtype, limit)
    match d.between(0, 19):
        case 0 | 1 | 2 | 3 | 4:
            x = load(d, axes[::-1], dtype, bound)
            return d.let(f"{x}.T", dtype, x.axes[::-1], x.bound)
        case 5 | 6:
            return d.exactly(operand(d, axes, whole=True), dtype, limit)
        case 7 if axes[0].size % 4 == 0:
            return _pages(d, axes, dtype, bound)
        case 8 if axes[0].size % 4 == 0:
            return _windows(d, axes, dtype, bound)
        case 9 | 10:
            return _gathered(d, axes, dtype, bound)
        case 11:
            x = _gathered(d, axes[::-1], dtype, bound)
            return d.let(f"{x}.T", dtype, x.axes[::-1], x.bound)
    return load(d, axes, dtype, bound)


def _inner(d: Draft, taken: list[Span | None]) -> Axis:
    spans = [span for span in d.spans if span not in taken and (span.number is None or d.chance(0.1))]
    return Axis.of(spans[-1]) if spans and d.chance(0.85) else Axis(d.side())


def dot_call(d: Draft, axes: Axes, result: DType, room: float, accumulated: float) -> tuple[str, Value] | None:
    """Makes the operands of a dot that stays within `room`, and is added to at most `accumulated`.

    Gives the call with a gap for its accumulator, and its result without one.
    """
    m, n = axes
    left = d.recent(lambda x: len(x.axes) == 2 and x.shape[0] == m.size) if d.chance(0.5) else None
    if d.regular and left and not any(line.lstrip().startswith(f"{left} = ") for line in d.lines[d.opening :]):
        left = None if d.chance(0.7) else left
    k = left.axes[1] if left else _inner(d, [m.span, n.span])
    right = d.recent(lambda x: x.shape == (k.size, n.size)) if d.odd(0.3) else None
    dtype = d.weighted(_FLOATS if result.is_float else _INTEGERS)
    dtype = d.usual if d.regular and result.is_float and d.chance(0.6) else dtype
    if dtype in _FLOAT8:
        room = min(room, FLOAT8_EXACT - accumulated)
    fitting = dtype in (float16, bfloat16, int8, *_FLOAT8) and not (m.size % 16 or n.size % 8 or k.size % 16)
    cheap = fitting or m.size * n.size * k.size <= _MOST_SCALAR_WORK
    if room < k.size or not (cheap and is_small((m, k)) and is_small((k, n))):
        return None
    limit = min(math.isqrt(int(room) // k.size), 2**8)
    other = d.pick(*_FLOAT8[:2]) if dtype in _FLOAT8 and d.chance(0.2) else dtype
    a, b = _factor(d, (m, k), dtype, limit, left), _factor(d, (k, n), other, limit, right)
    precision = ', precision="tf32"' * (dtype is float32 and d.chance(0.6))
    made = Value("", result, (a.axes[0], b.axes[1]), a.bound * b.bound * k.size, False)
    return f"pt.dot({a}, {b}{{}}{precision})", made


def result_axes(d: Draft) -> Axes:
    grid = [Axis.of(span) for span in d.spans if span.number]
    while True:
        rows = grid[0] if grid and d.chance(0.85) else Axis(d.pick(64, d.side()))
        columns = d.pick(*grid[1:2], *(Axis.of(span) for span in d.spans[-1:] if not span.number), Axis(d.side()))
        rows = Axis(64) if d.regular and rows.size % 64 else rows
        axes = some_axes(d, 2) if d.odd(0.1) else (rows, columns)
        if is_small(axes):
            return axes


def dot(d: Draft) -> None:
    axes, dtype = result_axes(d), float32 if d.chance(0.85) else int32
    acc = d.exactly(operand(d, axes), dtype, 2**10) if d.chance(0.25) else None
    if made := dot_call(d, axes, dtype, EXACT // 2, acc.bound if acc else 0):
        text, value = made
        acc = acc if acc and acc.fits(value.axes) else None
        axes, bound = (joined(value, acc), value.bound + acc.bound) if acc else (value.axes, value.bound)
        d.let(text.format(f", {acc}" if acc else ""), dtype, axes, bound, False)
