"""From a seed to a program: its grid, its body and its schedule."""

from __future__ import annotations

import math
from dataclasses import replace

from pantile.ir.dtypes import int32, int64
from pantile.ir.program import NARROW_LIMIT
from pantile.ir.schedule import Schedule
from pantile.language.signature import batch_dim
from pantile.tools.fuzz import control
from pantile.tools.fuzz.cases import Case
from pantile.tools.fuzz.draft import Axis, Draft, Span, is_small

_MOST_PROGRAMS = 6
_PARTS = (2, 2, 2, 3, 4, 5, 9, 17)
_LISTED_EVERY = 16


def generate(seed: int) -> Case:
    d = Draft(seed)
    scalars = {"shift": d.between(-5, 20), "flag": d.chance(0.7)}
    d.integers.append("shift")
    dims, part = _grid(d)
    fixed = len(d.lines)

    if d.matrices and d.chance(0.15):
        control.statements(d, 1)
    first = len(d.values)
    if part or d.accumulates or d.chance(0.9 if d.regular else 0.7 if d.matrices or d.knotted else 0.2):
        control.steps(d, part)
    control.statements(
        d, d.between(0, 2 if d.matrices else 4) if len(d.lines) > fixed else d.between(2, 9), first=first
    )
    if d.wide:
        d.tensor("x", [d.dim(NARROW_LIMIT + 1)], int32, 0, layout="broadcast")
        d.line(f'assert pt.size("{d.tensors[-1].dims[0]}").dtype is pt.int64')
    named = {dim for tensor in d.tensors if tensor.role != "absent" for dim in tensor.dims}
    for dim in [dim for dim in d.sizes if dim not in named and dim.isidentifier()]:
        d.tensor("x", [dim], int32, 0)  # only to give the dimension its size
    if not any(x.role != "output" and x.batch == (True,) * d.batch for x in d.tensors if x.role != "absent"):
        d.tensor("x", [], int32, 0, batch=(True,) * d.batch)
    listed = seed % _LISTED_EVERY == _LISTED_EVERY - 1
    case = Case(seed, tuple(d.tensors), tuple(d.lines), fixed, _schedule(d, dims), d.sizes, scalars, listed)
    return case.without_spare_tiles()


def _grid(d: Draft) -> tuple[list[str], Span | None]:
    """Declares the grid. Gives its dimensions, and this program's part of one that is split."""
    if d.chance(0.1):
        d.batch = d.between(1, 2)
        for position in range(d.batch):
            d.sizes[batch_dim(position)] = d.pick(1, 2)
        d.programs = math.prod(d.sizes.values())
    dims, part = [], None
    if d.chance(0.2):
        dims.append(_position(d, "h", 'h = pt.index("h")'))
    if d.chance(0.1):
        d.tiles["k"] = size = d.side()
        d.sizes["k"], part = d.length(size, 5), Span("part", "k", 0)
        whole = d.pick('"k"', '"k"', 'pt.span("k", shift)', 'pt.span("k").narrow(stop=shift * 8)')
        dims.append(_position(d, "p", f'p, part = pt.split({whole}, over="p")'))
    for dim in "mn"[: d.weighted({0: 0.3, 1: 5, 2: 5})]:
        size = d.pick(64, 64, 128) if dim == "m" and d.matrices and not d.odd(0.4) else d.side()
        while not is_small([*map(Axis.of, d.spans), Axis(size)]):
            size = d.side()
        dims.append(dim)
        (_ragged if dim == "m" and d.chance(0.12) else _tiled)(d, dim, size)
    return dims, part


def _most(d: Draft) -> int:
    return max(min(_MOST_PROGRAMS // d.programs, 3), 1)


def _position(d: Draft, dim: str, line: str) -> str:
    d.sizes[dim] = d.between(1, _most(d))
    d.programs *= d.sizes[dim]
    d.line(line)
    d.owners.append(Span(dim, dim, 0, dim))
    d.integers.append(dim)
    return dim


def _own(d: Draft, span: Span, count: int) -> None:
    d.tiles[span.dim] = span.size
    d.programs *= max(count, 1)
    d.owners.append(span)
    d.spans.append(span)
    d.integers += [f"{span.text}.start // {span.size}", f"{span.text}.extent", f'pt.size("{span.dim}")']


def _tiled(d: Draft, dim: str, size: int) -> None:
    d.sizes[dim] = d.length(size, _most(d))
    d.line(f'{dim} = pt.tile("{dim}"{", reverse=True" * d.chance(0.1)})[:{size}]')
    _own(d, Span(dim, dim, size, f"{dim}.start // {size}"), -(-d.sizes[dim] // size))


def _ragged(d: Draft, dim: str, size: int) -> None:
    d.sizes[dim], groups, leading = d.length(size, 2), d.between(1, 3), d.chance(0.4)
    ends = sorted(d.between(0, d.sizes[dim]) for _ in range(groups + leading))
    ends[-1] = d.sizes[dim] if d.chance(0.8) else ends[-1]
    d.sizes |= {"g": groups, "g+1": groups + 1}
    offsets = d.tensor("x", ["g+1" if leading else "g"], d.pick(int32, int64), math.inf, values=tuple(ends))
    d.line(f'g, {dim} = pt.ragged({offsets.name}, "{dim}"{", reverse=True" * d.chance(0.2)})')
    d.line(f"{dim} = {dim}[:{size}]")
    number = f"pt.where({dim}.extent > 0, {dim}.start // {size} + g, -1)"
    _own(d, Span(dim, dim, size, number), -(-d.sizes[dim] // size) + len(ends))
    d.integers.append("g")


def _schedule(d: Draft, dims: list[str]) -> Schedule:
    warps: dict[int | None, float] = (
        {None: 3, 4: 8, 8: 5, 1: 1, 2: 1, 12: 0.3, 3: 0.3} if d.matrices else {None: 2, 1: 3, 2: 3, 4: 4, 8: 1, 3: 1}
    )
    if d.regular and d.matrices:
        warps = {4: 1, 8: 1}
    schedule = Schedule(
        tile=d.tiles,
        warps=d.weighted(warps),
        stages=d.pick(None, 1, 2, 2, 3, 4),
        loader=d.pick(None, True, False) if d.odd(1) else True,
        lockstep=d.chance(0.25),
        overlap=d.chance(0.4),
        turns=d.chance(0.35),
        cluster={d.pick(*dims): d.pick(2, 2, 2, 4)} if dims and d.chance(0.45 if d.regular else 0.2) else {},
        persistent=d.pick(None, True, False),
        balance=d.pick(*dims) if dims and d.chance(0.25) else None,
        group=d.pick(None, 1, 2, 3),
        privatize=d.windows,
        emulate=sum(d.sizes.values()) % 3 > 0,
    )
    stepped = d.stepped or ["k"] * ("k" in d.tiles)
    if stepped and (d.accumulates or d.chance(0.4)):
        return replace(schedule, split={d.pick(*stepped): d.pick(*_PARTS)})
    return schedule
