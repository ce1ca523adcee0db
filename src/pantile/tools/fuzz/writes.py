"""Stores, atomics, checks and updates in place. No two programs write one element, unless atomically in any order."""

from __future__ import annotations

import math
from dataclasses import replace

from pantile.ir.dtypes import DType, bfloat16, float16, float32, int32, int64, uint32, uint64
from pantile.tools.fuzz.cases import Tensor
from pantile.tools.fuzz.draft import DTYPES, EXACT, Axis, Draft, Span, Value, after, is_small, joined, largest_whole
from pantile.tools.fuzz.loads import Entry, gather, key, own_entry, subject, subscript, variant

_INTEGERS = (int32, int32, uint32, int64, uint64)


def _scatter(d: Draft, span: Span) -> Entry:
    """Positions that differ wherever the span's own do."""
    length, index = d.sizes[span.dim], f"{span.text}.index"
    if d.chance(0.5):
        order = d.tensor("x", [span.dim], int32, length, values=tuple(d.random.sample(range(length + 1), length)))
        return Entry(f"{order.name}[{span.text}] - 1", span.dim, Axis.of(span))  # what lies outside loads as 0
    text = d.pick(f"{length - 1} - {index}", f"{index} * 2 - 3", f"pt.where({index} % 3 == 1, -1, {index})")
    return Entry(text, span.dim, Axis.of(span))


def _place(d: Draft, x: Value, *, exclusive: bool) -> list[Entry]:
    """An index with x's shape and no repeats. If `exclusive`, no other program has any of its elements."""
    owners, entries, scatters = list(d.owners), [], True
    for axis in x.axes:
        free = [s for s in d.spans if s.size == axis.size and not axis.is_unit and (s in owners or not s.number)]
        span = axis.span if axis.span in free else free[0] if free and d.chance(0.2) else None
        if span is None:
            entries.append(own_entry(d, axis))
            continue
        if span.number:
            owners.remove(span)
        if scatters and d.odd(0.08):
            entries.append(_scatter(d, span))
            scatters = False
        else:
            plain = Entry(span.text, span.dim, Axis.of(span))
            entries.append(variant(d, span, disjoint=True) if d.odd(0.4) else plain)
    for owner in owners if exclusive else ():
        text, dim = owner.number or "", d.dim(d.programs + 1) if owner.size else owner.dim
        entries.insert(d.pick(0, 0, 0, d.between(0, len(entries))), Entry(text, dim, None))
    return entries


def _target(d: Draft, entries: list[Entry], dtype: DType, bound: float, settled: bool, role: str) -> Tensor:
    dims = [entry.dim for entry in entries]
    return d.tensor("y", dims, dtype, bound, role=role, settled=settled, batch=(True,) * d.batch)


def _read_back(d: Draft, text: str, x: Value, entries: list[Entry], dtype: DType, bound: float, settled: bool) -> Value:
    own = Value(text, dtype, tuple(entry.axis for entry in entries if entry.axis))
    return d.let(text, dtype, joined(own, x), bound, settled)


def store(d: Draft, x: Value | None = None) -> None:
    x = x or subject(d)
    dtype = x.dtype if d.chance(0.8) else d.pick(*DTYPES)
    if d.matrices and x.dtype is float32 and x.bound <= 2**15 and d.chance(0.3):
        dtype = d.pick(float16, bfloat16)
    axes = tuple(Axis(d.side()) if axis.is_unit and d.chance(0.3) else axis for axis in x.axes)
    entries = _place(d, replace(x, axes=axes) if is_small(axes) else x, exclusive=True)
    tensor = _target(d, entries, dtype, 2, after(x, dtype)[1], "output")
    if d.chance(0.05):
        d.line(f'pt.store({tensor.name}, {key(tensor, entries)}, {x}, cache="{d.pick("once", "keep")}")')
    else:
        d.line(f"{tensor.name}[{subscript(tensor, entries)}] = {x}")


def _reversed(entries: list[Entry]) -> list[Entry]:
    """The same elements in another order if that can be said, so that other threads have them."""
    wholes = [i for i, entry in enumerate(entries) if entry.text == ":" and entry.dim.isdigit()]
    if not wholes or any(".index" in entry.text or entry.text[0] == "x" for entry in entries):
        return entries
    last = entries[wholes[-1]]
    flipped = last._replace(text=f"{int(last.dim) - 1} - pt.arange({last.dim})")
    return [*entries[: wholes[-1]], flipped, *entries[wholes[-1] + 1 :]]


def in_place(d: Draft) -> None:
    """Writes a part of a tensor that only this program has, and reads that before or after."""
    x = subject(d)
    entries, (bound, settled) = _place(d, x, exclusive=True), after(x, x.dtype)
    tensor = _target(d, entries, x.dtype, 1, settled, "in place")
    for action in d.pick("rw", "wr", "rwr", "ww", "wrw", "war", "raw"):
        own = _reversed(entries) if d.chance(0.4) else entries
        text = f"{tensor.name}[{subscript(tensor, own)}]"
        if action == "a":
            if x.dtype in _INTEGERS:
                d.line(f"pt.atomic_{d.pick('max', 'min')}({tensor.name}, {key(tensor, own)}, {x} >> 1)")
        elif action == "w":
            d.line(f"{text} = {x}" + (f" != {d.between(0, 1)}" if d.chance(0.3) else ""))
        else:
            _read_back(d, text, x, entries, x.dtype, max(bound, 1), settled)


def atomic(d: Draft, x: Value | None = None) -> None:
    x = x or subject(d)
    exclusive = d.chance(0.35)
    kinds = ["add"] * 5 + ["max", "min", "and", "or", "xor"] + ["exchange", "compare_exchange"] * exclusive
    kind = d.pick(*kinds)
    floats = {"add": [float32] * 6 + [float16, bfloat16] * 2, "and": [], "or": [], "xor": []}.get(kind, [float32] * 2)
    dtype = x.dtype if x.dtype in (*floats, *_INTEGERS) and d.chance(0.7) else d.pick(*floats, *_INTEGERS)
    entries, times = _place(d, x, exclusive=exclusive), d.trips * (1 if exclusive else d.programs)
    if not exclusive and x.axes and d.chance(0.3):
        positions, dim = gather(d, x.axes)
        if positions.shape == x.shape:
            entries, times = [Entry(positions.text, dim, None)], times * math.prod(x.shape)
    if dtype.is_float and kind == "add" and min(largest_whole(dtype), EXACT) - 1 < times:
        dtype = int32
    if dtype.is_float:
        x = d.exactly(x, dtype, (min(largest_whole(dtype), EXACT) - 1) // times if kind == "add" else EXACT)
    if kind == "compare_exchange" and dtype.is_float and not x.settled:
        kind = "exchange"
    tensor = _target(d, entries, dtype, 1, False, d.pick("output", "in place"))
    if d.chance(0.4):
        d.windows[tensor.name] = d.pick(1, 50, 1024, 3000)
    order = f', order="{d.pick("acquire", "release", "acq_rel")}"' * d.chance(0.1)
    scope = ', scope="system"' * d.chance(0.05)
    expected = "1, " * (kind == "compare_exchange")
    text = f"pt.atomic_{kind}({tensor.name}, {key(tensor, entries)}, {expected}{x}{order}{scope})"
    if exclusive and d.chance(0.6):
        _read_back(d, text, x, entries, dtype, math.inf, False)
    else:
        d.line(text)


def check(d: Draft) -> None:
    """Holds for a span's live positions and for no others, so it must not write its flag."""
    if d.spans:
        span = d.pick(*d.spans).text
        d.line(f'pt.check({span}.index < {span}.stop, "a dead position was checked", got={span}.index)')


STATEMENTS = {store: 1, in_place: 1.5, atomic: 2, check: 2}
