"""Operands of any shape: loads through every kind of index, values in scope, and tiles made of positions."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pantile.ir.dtypes import DType, bool_, int32, int64
from pantile.language.context import whole_tile
from pantile.tools.fuzz.cases import Tensor
from pantile.tools.fuzz.draft import DTYPES, Axes, Axis, Draft, Span, Value, is_small, largest_whole, spelled


class Entry(NamedTuple):
    """The index of one dimension, and the axis that it gives the tile, if any."""

    text: str
    dim: str
    axis: Axis | None


def subscript(tensor: Tensor, entries: Sequence[Entry]) -> str:
    return ", ".join(["..."] * bool(tensor.batch) + [entry.text for entry in entries]) or "()"


def key(tensor: Tensor, entries: Sequence[Entry]) -> str:
    """The same index, for a function that takes it as a tuple."""

    def spelled_out(entry: Entry) -> Entry:
        if not re.fullmatch(r"[\d:]*:\d*", entry.text):
            return entry
        return entry._replace(text=f"slice({', '.join(part or 'None' for part in entry.text.split(':'))})")

    return f"({subscript(tensor, [*map(spelled_out, entries)])},)" if entries or tensor.batch else "()"


def some_axes(d: Draft, rank: int | None = None) -> Axes:
    """The axes of a new tile, mostly from the spans in scope."""
    while True:
        count = d.weighted({1: 3, 2: 10, 3: 0.5 if d.matrices else 2, 4: 0.2}) if rank is None else rank
        spans = d.spans[::-1] if d.chance(0.7) else d.random.sample(d.spans, len(d.spans))
        axes = [Axis.of(spans.pop(0)) if spans and d.chance(0.75) else Axis(d.side()) for _ in range(count)]
        d.random.shuffle(axes)
        if is_small(axes):
            return tuple(axes)


def variant(d: Draft, span: Span, *, disjoint: bool) -> Entry:
    """The span, or one of its size that is made from it. If `disjoint`, other programs' spans stay apart from it."""
    text, dim, length = span.text, span.dim, d.sizes[span.dim]
    match d.between(0, 15):
        case 0:
            text += f" + {d.pick(-1, 1, 3, -8, 16, -16)}"
        case 1:
            text += " + shift" if disjoint else f" + ({d.integer(-9, 9)})"
        case 2:
            step = d.pick(2, 2, 3)
            text, dim = f"{text} * {step} + {d.between(-1, 1)}", d.dim(max(length * step + d.between(-2, 2), 0))
        case 3:
            text += " * (shift % 3 + 1)" if disjoint else f" * ({d.integer(-1, 2)})"
        case 4:
            bounds = [f"{side}={d.integer(0, length + 2)}" for side in d.pick(["start"], ["stop"], ["start", "stop"])]
            text += f".narrow({', '.join(bounds)})"
        case 5 if not disjoint:
            text += ".pad()"
        case 6:
            dim = d.dim(max(length + d.pick(-16, -3, 1, 16), 0))
        case 7 if not disjoint:
            text += f"[{d.integer(-1, 5)} : {d.integer(0, span.size + 1)}]"
        case 8:
            text = f"({text} + {d.pick(-3, 2, 16)}).narrow({d.pick('start=', 'stop=')}{d.between(0, length)})"
    return Entry(text, dim, Axis.of(span))


def derived_span(d: Draft) -> None:
    """Names a span that is made from one in scope."""
    if not d.spans:
        return
    span, name = d.pick(*d.spans), d.name("s")
    size = d.pick(span.size, max(span.size // 2, 1), span.size if d.matrices else d.between(1, span.size))
    start = d.pick(0, span.size - size)
    text = f"{span.text}[{start}:{start + size}]"
    if d.chance(0.5):
        text += d.pick(" + 16", " - 1", " + shift", ".pad()", f".narrow({d.integer(0, 20)})", f"[{d.integer(0, 3)}:]")
    elif d.chance(0.3):
        text = f'pt.span("{span.dim}", {span.text}.{d.pick("start", "stop")}, size={size})'
    d.line(f"{name} = {text}")
    d.spans.append(Span(name, span.dim, size))
    d.integers += [f"{name}.start", f"{name}.stop"]


def scalar(d: Draft) -> None:
    """An integer for later indices and conditions to depend on."""
    if d.chance(0.5):
        load(d, (), int32, 9)
    else:
        a, b = d.integer(-9, 9), d.integer(-3, 3)
        text = d.pick(f"min({a}, {b})", f"({a}) // ({b})", f"({a}) % ({b})", f"{a} if {d.condition()} else {b}")
        d.let(f"({text}).astype(pt.int32)", int32, (), 9)


def own_entry(d: Draft, axis: Axis) -> Entry:
    """An index with the axis's size, along a dimension that no span in scope belongs to."""
    size, kind = axis.size, d.between(0, 9)
    if axis.is_unit or kind > 3 or not d.odd(1):
        return Entry(":", d.dim(size, fixed=True), Axis(size))
    if kind == 0 and whole_tile(length := max(size - d.between(0, 3), 0), None).tile == size:
        d.sizes.setdefault(dim := f"w{size}", length)
        d.tiles[dim] = size
        return Entry(":", dim, Axis(size, True))
    if kind == 1:
        start, step = d.pick(0, 1, 16), d.pick(1, 1, 2)
        return Entry(f"{start}:{start + size * step}:{step}", d.dim(d.length(size, 3) + start), Axis(size, True))
    dim = d.dim(d.length(size, 2) + 16)
    text = f'pt.span("{dim}", {d.pick("0", "16", d.integer(0, 20))}, size={size})'
    return Entry(text + ".pad()" * (kind == 2), dim, Axis(size, kind != 2))


def gather(d: Draft, axes: Axes) -> tuple[Value, str]:
    """Positions that broadcast onto these axes, some of them outside the dimension that is given with them."""
    length = d.between(1, 40)
    if d.chance(0.5):
        return load(d, axes, d.pick(int32, int32, int64), length, plain=True), d.dim(length)
    x = d.cast(operand(d, axes), int32)
    return d.let(f"{x} % {length + 2} - 1", int32, x.axes, length), d.dim(length)


def point(d: Draft) -> Entry:
    owners = [owner for owner in d.owners if not owner.size]
    if owners and d.chance(0.5):
        owner = d.pick(*owners)
        return Entry(owner.text, owner.dim, None)
    return Entry(d.pick("1", d.integer(0, 2), d.integer(-1, 3)), d.dim(3, fixed=d.chance(0.5)), None)


def _entries(d: Draft, axes: Axes, plain: bool) -> tuple[list[Entry], Axes]:
    if axes and not plain and d.odd(0.06):
        found = [gather(d, axes) for _ in range(d.between(1, 2))]
        if all(x.shape == tuple(axis.size for axis in axes) for x, _ in found):
            partial = [any(x.axes[i].partial for x, _ in found) for i in range(len(axes))]
            return [Entry(x.text, dim, None) for x, dim in found], tuple(map(_with, axes, partial))
    entries, gathers = [], not plain
    for axis in axes:
        spans = [span for span in d.spans if span.size == axis.size and not axis.is_unit]
        span = axis.span if axis.span in spans else d.pick(*spans) if spans and d.chance(0.3) else None
        if gathers and d.odd(0.06):
            (x, dim), gathers = gather(d, (axis,)), False
            if x.shape == (axis.size,):
                entries.append(Entry(x.text, dim, _with(axis, x.axes[0].partial)))
                continue
        if span and d.chance(0.15 if d.regular else 0.4 if d.matrices else 0.8):
            entries.append(variant(d, span, disjoint=False))
        else:
            entries.append(Entry(span.text, span.dim, Axis.of(span)) if span else own_entry(d, axis))
    made = tuple(entry.axis for entry in entries if entry.axis)
    if d.chance(0.25 if axes else 0.9):
        entries.insert(d.pick(0, 0, d.between(0, len(entries))), point(d))
    return entries, made


def _with(axis: Axis, partial: bool) -> Axis:
    return replace(axis, partial=partial)


def _source(d: Draft, entries: Sequence[Entry], dtype: DType, bound: float) -> Tensor:
    dims = tuple(entry.dim for entry in entries)
    for tensor in d.tensors:
        alike = (tensor.role, tensor.dims, tensor.dtype) == ("input", dims, dtype)
        if alike and tensor.bound <= bound and d.chance(0.7):
            return tensor
    batch = tuple(d.chance(0.7) for _ in range(d.batch)) if d.chance(0.6) else ()
    tensor = d.tensor("x", dims, dtype, bound, batch=batch)
    if d.odd(0.03):
        d.tensors[-1] = tensor = replace(tensor, layout="broadcast")
    return tensor


def load(d: Draft, axes: Axes, dtype: DType | None = None, limit: float = math.inf, *, plain: bool = False) -> Value:
    """A tile of this shape from an input. One that is `plain` needs no other tile for its index."""
    dtype = dtype or (d.usual if d.chance(0.5 if d.knotted else 0.1) else d.pick(*DTYPES))
    bound = limit if plain or math.isfinite(limit) else d.pick(math.inf, 3, 9)
    bound = 1 if dtype is bool_ else bound if math.isinf(bound) else int(min(bound, largest_whole(dtype), 40))
    entries, made = _entries(d, axes, plain)
    tensor = _source(d, entries, dtype, bound)
    text = f"{tensor.name}[{subscript(tensor, entries)}]"
    if d.chance(0.05):
        text = f'pt.load({tensor.name}, {key(tensor, entries)}, cache="{d.pick("once", "keep")}")'
    if d.chance(0.04):
        optional = d.tensor("x", tensor.dims, dtype, bound, role=d.pick("optional", "absent"), batch=tensor.batch)
        text += f" if {optional.name} is None else {optional.name}[{subscript(tensor, entries)}]"
    value = d.let(text, dtype, made, bound)
    d.loads[value] = text
    return value


def load_again(d: Draft) -> None:
    """Like loads share a ring, unless both are held at once."""
    if x := d.recent(d.loads.__contains__):
        d.let(d.loads[x], x.dtype, x.axes, x.bound)


def shape_text(d: Draft, axes: Axes) -> tuple[str, Axes]:
    """A shape for `pt.full`, and the axes that it gives."""
    made = tuple(Axis.of(a.span) if a.span in d.spans and a.span and not a.is_unit else Axis(a.size) for a in axes)
    return f"({''.join(f'{a.span.text if a.span else a.size}, ' for a in made)})".replace(", )", ",)"), made


def _positions(d: Draft, axes: Axes) -> Value:
    """A tile that is made from indices alone, which the compiler can have in any layout."""
    if not axes:
        return d.let(f"({d.integer(-4, 4)}).astype(pt.int32)", int32, (), 4)
    shape, made = shape_text(d, axes)
    if d.chance(0.25):
        dtype, number = d.pick(*DTYPES), d.between(0, 3)
        return d.let(f"pt.full({shape}, {number}, {spelled(dtype)})", dtype, made, max(number, 1))
    terms = []
    for i, axis in enumerate(made):
        index = f"{axis.span.text}.index{'.astype(pt.int32)' * d.wide}" if axis.span else f"pt.arange({axis.size})"
        key = ", ".join(":" if j == i else "None" for j in range(len(made)))
        terms.append(f"{index}[{key}] * {d.pick(1, 2, 3, -1, -5)}")
    return d.let(" + ".join(terms), int32, made, 2**14)


def operand(d: Draft, axes: Axes, *, whole: bool = False) -> Value:
    """A value that broadcasts onto these axes, or with `whole` one of their shape."""
    shape = tuple(axis.size for axis in axes)
    known = d.recent(lambda x: x.fits(axes) and (x.shape == shape or (not whole and x.axes)))
    if known and d.chance(0.55):
        return known
    if not whole and d.chance(0.3):
        axes = tuple(Axis(1) if d.chance(0.4) else axis for axis in axes)[d.between(0, len(axes)) :]
    return _positions(d, axes) if d.chance(0.25) else load(d, axes)


def subject(d: Draft, rank: int = 0) -> Value:
    """A value with at least `rank` axes for a statement to work on."""
    known = d.recent(lambda x: len(x.axes) >= rank and (x.axes or d.chance(0.3)))
    if known and d.chance(0.9):
        return known
    axes = some_axes(d)
    return operand(d, axes if len(axes) >= rank else some_axes(d, rank), whole=True)
