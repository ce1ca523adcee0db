"""Sequences of statements, the loops and branches among them, and the variables that those carry."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace

from pantile.ir.dtypes import bfloat16, float16, float32, int32, int64
from pantile.tools.fuzz import along, arithmetic, dots, formats, shaping, textbook, writes
from pantile.tools.fuzz.draft import DTYPES, EXACT, Axis, Draft, Span, Value, Variable, joined, spelled
from pantile.tools.fuzz.loads import derived_span, load, load_again, operand, scalar, shape_text, some_axes, subject

_MOST_TRIPS = 16
_DEEPEST = 3
_MOST_LINES = 30  # after which loops and branches become rare


def statements(d: Draft, count: int, last: Callable[[], None] | None = None, first: int | None = None) -> None:
    """Adds statements, and then writes out each value that nothing has used: their own, or those from `first` on."""
    first = len(d.values) if first is None else first
    for _ in range(count):
        weights: dict[Callable[[Draft], None], float] = {scalar: 3, derived_span: 3, _choice: 1}
        weights[dots.dot] = 1.5 if not d.matrices else 80 if d.regular else 25
        knots = 6 if d.knotted and len(d.lines) < _MOST_LINES else 1
        weights |= {_load: 4 * knots, load_again: 2 * knots}
        for module in (arithmetic, shaping, along, formats, writes):
            weights.update(module.STATEMENTS)
        if d.depth < _DEEPEST:
            weights[branch] = 3 * knots
        if d.depth < _DEEPEST and 3 * d.trips <= _MOST_TRIPS:
            weights |= {steps: 6 * knots, counted: 1.5 * knots, while_: knots}
        if d.depth:
            weights[textbook.mask] = 5
        if d.depth < 2 and 4 * d.trips <= _MOST_TRIPS:
            weights[textbook.online_softmax] = 3
        if d.variables:
            weights[_update_any] = 3 * knots
        d.weighted(weights)(d)
    if last:
        last()
    while unused := [x for x in d.values[first:] if not _is_read(d, x)]:
        (writes.atomic if d.chance(0.9 if d.accumulates and d.trips > 1 else 0.12) else writes.store)(d, unused[0])


def _is_read(d: Draft, x: Value) -> bool:
    name = re.compile(rf"\b{x}\b")
    return any(name.search(line) and not line.lstrip().startswith(f"{x} = ") for line in d.lines)


def _load(d: Draft) -> None:
    load(d, some_axes(d))


def _choice(d: Draft) -> None:
    x = subject(d)
    y = d.cast(operand(d, x.axes, whole=True), x.dtype)
    text = f"{x} if {d.condition()} else {y}"
    d.let(text, x.dtype, joined(x, y), max(x.bound, y.bound), x.settled and y.settled)


def _variable(d: Draft, *, accumulator: bool) -> Variable:
    """Declares a name for a loop or a branch to update. Its bound covers every update to come."""
    bound: float
    if accumulator:
        dtype, (shape, axes) = float32 if d.chance(0.87) else int32, shape_text(d, dots.result_axes(d))
        text = f"pt.zeros({shape}, {spelled(dtype)})"
        if d.chance(0.15):
            x = d.exactly(operand(d, axes, whole=True), dtype, 16)
            text, axes = x.text, x.axes
        bound = d.pick(EXACT, dots.FLOAT8_EXACT // 2)
    elif d.chance(0.3):
        dtype, axes, text, bound = int32, (), f"({d.integer(0, 5)}).astype(pt.int32)", math.inf
    else:
        x = subject(d) if d.chance(0.7) else operand(d, some_axes(d) if d.chance(0.7) else (), whole=True)
        dtype = d.pick(float32, int32, float32 if d.accumulates else d.pick(*DTYPES))
        x = d.exactly(x, dtype, 16)
        text, axes, bound = x.text, x.axes, EXACT if dtype is float32 else math.inf
    axes = tuple(axis if axis.is_unit else replace(axis, partial=True) for axis in axes)  # as a branch may leave it
    value = d.let(text, dtype, axes, bound, False)
    form = d.pick(0, 0, 3, 4) if d.accumulates else None
    d.variables.append(Variable(value, min(bound, EXACT) - 16, form and form * (not accumulator)))
    if d.accumulates:
        d.values.remove(value)  # so that only its updates read it
    return d.variables[-1]


def _update(d: Draft, variable: Variable) -> None:
    x, limit = variable.value, variable.room * 0.75 // d.trips
    if limit < 1:
        return
    variable.room *= 0.25
    multiplies = len(x.axes) == 2 and x.dtype in (float32, int32) and d.chance(0.9 if d.matrices else 0.1)
    for _ in range(3 * multiplies):
        if made := dots.dot_call(d, x.axes, x.dtype, limit, x.bound):
            if d.chance(0.15) and not d.accumulates:
                rows = operand(d, (x.axes[0], Axis(1)))
                d.line(f"{x} = {x} * pt.where({rows} > 0, -1, 1).astype({spelled(x.dtype)})")
            if made[1].fits(x.axes):
                d.line(f"{x} = {made[0].format(f', {x}')}" if d.chance(0.9) else f"{x} = {x} + {made[0].format('')}")
            return
    if x.dtype in (float32, int32) and d.chance(0.4) and textbook.reduce_into(d, x, limit):
        return
    y = operand(d, x.axes) if x.axes or d.chance(0.3) else Value(f"({d.integer(0, 5)})", int64, (), 5)
    y = d.exactly(y, x.dtype, limit) if x.dtype.is_float or math.isfinite(x.bound) else d.cast(y, x.dtype)
    forms = [f"{x} + {y}", f"{x} + {y}", f"{y} - {x}", f"pt.maximum({x}, {y})", f"pt.where({x} > {y}, {y}, {x})"]
    text = d.pick(*forms, *[y.text] * (y.shape == x.shape)) if variable.form is None else forms[variable.form]
    d.line(f"{x} = ({text}).astype({spelled(x.dtype)})")


def _update_any(d: Draft) -> None:
    _update(d, d.pick(*d.variables))


def _body(d: Draft, variables: list[Variable], *, loop: bool) -> None:
    def last() -> None:
        for variable in variables:
            if loop and d.odd(0.1) and not d.accumulates:
                with d.block(f"if {d.condition()}:"):
                    d.line(d.pick("break", "continue"))
            if d.odd(0.1) and d.depth < _DEEPEST:
                with d.block(f"if {d.condition()}:"):
                    statements(d, 0, lambda variable=variable: _update(d, variable))  # type: ignore[misc]
            else:
                _update(d, variable)

    first = len(d.values)
    if loop and d.chance(0.15):  # what follows is then addressed by the result of a branch or a loop
        d.pick(scalar, _chosen_scalar, _chosen_scalar, derived_span)(d)
    if d.regular and d.matrices and loop and d.chance(0.4):  # as in attention: a dot, and work that feeds the last
        dots.dot(d)
        d.pick(arithmetic.add, arithmetic.where, arithmetic.multiply, shaping.reduce, arithmetic.cast)(d)
    count = d.pick(0, 0, 0, 1) if d.regular else d.pick(0, 1, 1, 2)
    count = d.between(1, 3) if d.knotted and d.depth == 1 else count
    statements(d, count if variables else d.between(1, 2), last, first)


def _chosen_scalar(d: Draft) -> None:
    x = d.let(f"({d.integer(0, 5)}).astype(pt.int32)", int32, (), math.inf)
    with d.block(d.pick(f"if {d.condition()}:", f"for _ in range({d.integer(0, 2)}):"), 2):
        d.line(f"{x} = {x} + {d.between(1, 3)}")
        statements(d, 0, lambda: d.pick(writes.atomic, writes.store, _load, *[_update_any] * bool(d.variables))(d))


def _delayed(d: Draft) -> Callable[[], None]:
    """Two tiles that a loop hands on from step to step. Gives what ends a step."""
    dtype, axes = d.pick(float16, bfloat16, float32, int32), dots.result_axes(d) if d.matrices else some_axes(d)
    loaded = [load(d, axes, dtype, 3) for _ in range(2)]
    a, b = (d.let(x.text, dtype, joined(*loaded), 3) for x in loaded)

    def hand_on() -> None:
        new = d.recent(lambda x: x.shape == a.shape and x.text not in (a.text, b.text) and x.bound <= 3)
        new = d.cast(new, dtype) if new and new.settled and d.chance(0.6) else load(d, axes, dtype, 3)
        d.line(f"{a}, {b} = {d.pick(f'{b}, {a}', f'{b}, {new}', f'{new}, {a}', f'{new}, {new}')}")

    return hand_on


def _variables(d: Draft, *, loop: bool) -> list[Variable]:
    count = d.weighted({0: 1, 1: 6, 2: 1.5})
    made = [_variable(d, accumulator=loop and d.matrices and (not i or d.chance(0.4))) for i in range(count)]
    return made or d.variables[-1:]


def _finish(d: Draft, variables: list[Variable]) -> None:
    """What a loop or a branch made is used by what comes next."""
    for variable in variables:
        x = variable.value
        d.let(x.text, x.dtype, x.axes, x.bound, False)


def steps(d: Draft, over: Span | None = None) -> None:
    """A `pt.steps` loop, over a new dimension or a span."""
    variables, size, options = _variables(d, loop=True), d.side(), []
    most = min(_MOST_TRIPS // d.trips, d.pick(3, 4) if d.knotted else 5)
    inner = [span for span in d.spans if span.size % 2 == 0]
    if over is None and inner and d.chance(0.2):
        over = d.pick(*inner)
        size = over.size // 2
    if over is None:
        earlier = [dim for dim in d.stepped if d.sizes[dim] <= most * d.tiles[dim]]
        dim = d.pick(*earlier) if earlier and d.chance(0.6) else d.dim(d.length(size, most))
        text, size = f'"{dim}"', d.tiles.setdefault(dim, size)
        d.stepped.append(dim)
        if d.chance(0.25):
            bounds = d.pick((None, 1), (0, None), (0, 1))
            ends = ["None" if end is None else d.integer(-1, (d.sizes[dim] + 1) // (2 - end)) for end in bounds]
            text = f'pt.span("{dim}").narrow({", ".join(ends)})'
    else:
        dim, text = over.dim, over.text
        size = size if over.size else d.tiles[dim]
        options += [f"size={size}"] * bool(over.size)
        most = -(-(over.size or d.sizes[dim]) // size)
    if d.chance(0.12):
        options.append(f"within=({d.integer(0, d.sizes[dim] // 2)}, {d.integer(0, d.sizes[dim] + 2)})")
    elif d.chance(0.08):
        options.append(f"only=({d.integer(0, most)}, lambda i: (i * 2 + shift) % {most + 2} - 1)")
    options += ["reverse=True"] * d.chance(0.2)
    name, hand_on = d.name("k"), _delayed(d) if d.chance(0.12) and not d.accumulates else None
    delayed = d.values[-2:] if hand_on else []
    with d.block(f"for {name} in pt.steps({', '.join([text, *options])}):", most):
        d.line(f"{name} = {name}[:{size}]")
        d.spans.append(Span(name, dim, size))
        d.integers += [f"{name}.start // {size}", f"{name}.extent"]
        _body(d, variables, loop=True)
        if hand_on:
            statements(d, 0, hand_on)
    for x in delayed:
        writes.store(d, x)
    _finish(d, variables)


def counted(d: Draft) -> None:
    variables, name = _variables(d, loop=True), d.name("i")
    bounds = d.pick(d.integer(0, 3), f"1, {d.integer(0, 6)}, 2", f"{d.integer(-1, 3)}, 0, -1", "2")
    with d.block(f"for {name} in range({bounds}):", 3):
        d.integers += [name] * 2
        _body(d, variables, loop=True)
    _finish(d, variables)


def while_(d: Draft) -> None:
    variables, name = _variables(d, loop=True), d.name("i")
    d.line(f"{name} = pt.zeros((), pt.int32)")
    with d.block(f"while {name} < {d.integer(0, 3)}{f' and {d.condition()}' * d.chance(0.4)}:", 3):
        d.line(f"{name} += 1")
        d.integers += [name] * 2
        _body(d, variables, loop=True)
    _finish(d, variables)


def branch(d: Draft) -> None:
    if not d.depth and d.chance(0.1):
        with d.block(f"if {d.condition()}:"):
            d.line("return")
        return
    variables = _variables(d, loop=False)
    for heading in (f"if {d.condition()}:", "else:")[: d.between(1, 2)]:
        with d.block(heading):
            _body(d, variables, loop=False)
    _finish(d, variables)
