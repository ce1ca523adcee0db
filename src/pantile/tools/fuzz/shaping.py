"""Statements that move a tile's elements, or combine them along an axis."""

from __future__ import annotations

import math
from dataclasses import replace

from pantile.ir.dtypes import bool_, int32
from pantile.language.promotion import promote
from pantile.tools.fuzz.draft import EXACT, Axes, Axis, Draft, Value, is_small, joined, spelled
from pantile.tools.fuzz.loads import operand, subject


def _moved(d: Draft, text: str, x: Value, axes: Axes) -> Value:
    return d.let(text, x.dtype, axes, x.bound, x.settled)


def but(axes: Axes, axis: int, *others: Axis) -> Axes:
    """The axes, with `others` in the place of one."""
    return (*axes[:axis], *others, *axes[axis + 1 :])


def padded(d: Draft, x: Value, axis: int | None = None) -> Value:
    """x with every element live, along one axis or all."""
    axes = tuple(Axis(each.size) if axis in (None, i) else each for i, each in enumerate(x.axes))
    if axes == x.axes:
        return x
    fill = d.pick("0", "0", "0", "1", f"({d.integer(0, 1)}).astype({spelled(x.dtype)})", *["-0.0"] * x.dtype.is_float)
    text = f"{x}.pad({'False' if x.dtype is bool_ else fill}{'' if axis is None else f', {axis}'})"
    return d.let(text, x.dtype, axes, max(x.bound, 1), x.settled)


def pad(d: Draft) -> None:
    x = subject(d, 1)
    padded(d, x, d.pick(None, d.between(0, len(x.axes) - 1)))


def transpose(d: Draft) -> None:
    x = subject(d, 2)
    order = d.random.sample(range(len(x.axes)), len(x.axes)) if len(x.axes) > 2 else [1, 0]
    _moved(d, f"{x}.T" if order == [1, 0] else f"{x}.transpose({order})", x, tuple(x.axes[i] for i in order))


def reshape(d: Draft) -> None:
    x = subject(d, 1)
    kept = x.axes[:1] if len(x.axes) > 1 and d.chance(0.3) else ()
    for axis in range(len(kept), len(x.axes)) if kept else [None]:
        x = padded(d, x, axis)
    rest, sizes = math.prod(x.shape[len(kept) :]), []
    for _ in range(d.between(0, 2)):
        sizes.append(d.pick(*(size for size in range(1, rest + 1) if rest % size == 0)))
        rest //= sizes[-1]
    axes = (*kept, *map(Axis, [*sizes, rest]))
    _moved(d, f"{x}.reshape({', '.join(str(axis.size) for axis in axes)})", x, axes)


def slice_(d: Draft) -> None:
    x = subject(d, 1)
    axis = d.between(0, len(x.axes) - 1)
    size, key = x.shape[axis], ":, " * axis
    parts = d.pick(2, 2, 3, 4)
    if d.chance(0.25):
        index = d.between(-min(size, 3), size - 1)
        x = padded(d, x, axis) if index not in (0, -1) and x.axes[axis].partial else x
        d.let(f"{x}[{key}{index}]", x.dtype, but(x.axes, axis), x.bound, x.settled and index >= 0)
    elif d.chance(0.15):
        text = f"{x}[{key}{d.integer(-1, size)}]"
        d.let(text, x.dtype, but(x.axes, axis), x.bound, False)
    else:
        count = size // parts if size % parts == 0 and d.chance(0.7) else d.between(1, size)
        start = count * d.between(0, size // count - 1) if d.chance(0.7) else d.between(0, size - count)
        axes = but(x.axes, axis, Axis(count, x.axes[axis].partial))
        if is_small(axes):
            _moved(d, f"{x}[{key}{start}:{start + count}]", x, axes)


def concatenate(d: Draft) -> None:
    x = subject(d, 1)
    axis = d.between(0, len(x.axes) - 1)
    shapes = [d.pick(x.axes, x.axes, but(x.axes, axis, Axis(d.side()))) for _ in range(d.pick(1, 1, 2))]
    total = x.shape[axis] + sum(axes[axis].size for axes in shapes)
    if not all(map(is_small, [*shapes, but(x.axes, axis, Axis(total))])):
        return
    parts = [x, *(d.cast(operand(d, axes, whole=True), x.dtype) for axes in shapes)]
    d.random.shuffle(parts)
    parts = [*(padded(d, part, axis) for part in parts[:-1]), parts[-1]]
    axes = joined(*(replace(part, axes=but(part.axes, axis, Axis(1))) for part in parts))
    d.let(
        f"pt.concatenate([{', '.join(map(str, parts))}], {axis})",
        x.dtype,
        but(axes, axis, Axis(total, parts[-1].axes[axis].partial)),
        max(part.bound for part in parts),
        all(part.settled for part in parts),
    )


def _summable(d: Draft, x: Value, count: int) -> Value:
    return d.tamed(x, EXACT // count) if x.dtype.is_float else x


def reduce(d: Draft) -> None:
    x, keep = subject(d, 1), d.chance(0.5)
    kind = d.pick("sum", "sum", "sum", "max", "min", "argmax", "argmin", "any", "all")
    rank = len(x.axes)
    chosen = d.random.sample(range(rank), 1 if "arg" in kind or d.chance(0.8) else d.between(1, rank))
    axes = tuple(Axis(1) if i in chosen else axis for i, axis in enumerate(x.axes) if keep or i not in chosen)
    count, dtype, bound = math.prod(x.shape[i] for i in chosen), promote([x.dtype]), x.bound
    if kind == "sum":
        x = _summable(d, x, count)
        bound = x.bound * count
    elif kind in ("max", "min"):
        bound = math.inf if any(x.axes[i].partial for i in chosen) else bound
    else:
        dtype, bound = int32 if "arg" in kind else bool_, count
    along = chosen[0] if len(chosen) == 1 else tuple(chosen)
    d.let(f"pt.{kind}({x}, {along}{', keepdims=True' * keep})", dtype, axes, bound, False)


def scan(d: Draft) -> None:
    x = subject(d, 1)
    axis = d.between(0, len(x.axes) - 1)
    x = _summable(d, x, x.shape[axis])
    text = f"pt.cumsum({x}, {axis}{', reverse=True' * d.chance(0.4)})"
    d.let(text, promote([x.dtype]), x.axes, x.bound * x.shape[axis], False)


STATEMENTS = {pad: 2, transpose: 3, reshape: 2.5, slice_: 3, concatenate: 3, reduce: 6, scan: 2}
