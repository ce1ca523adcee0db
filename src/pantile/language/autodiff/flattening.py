"""Makes the steps of a loop over a dimension into one more axis of the grid, so that any axis can become a loop again.

What such a loop summed becomes a tensor, to which each step adds and from which the rest of the program loads. The
flat program is never run. It says what each gradient is a sum over.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pantile.ir.core import UNIT, Axis, Block, Op, Type, Value
from pantile.ir.dtypes import DType, bfloat16
from pantile.ir.errors import CompileError
from pantile.ir.flow import Flow, closure, extents
from pantile.ir.ops.elementwise import COMPARISONS
from pantile.ir.ops.tile import Index
from pantile.ir.program import GridAxis, Program
from pantile.ir.rewrite import users
from pantile.language import tiles
from pantile.language.autodiff import rules
from pantile.language.autodiff.activity import DOTS, WRITES, RunningSum, needs
from pantile.language.autodiff.preparing import Prepared, hoist
from pantile.language.autodiff.recipe import Flattened, Label, Place, Recipe, Saved, Site
from pantile.language.autodiff.regions import tile_start
from pantile.language.autodiff.replay import Replay, position, prune, through
from pantile.language.autodiff.sweeps import is_sweep, step_at
from pantile.language.context import current
from pantile.language.derivatives import CHOICES, FLAT
from pantile.language.tiles import as_tile

Axes = frozenset[int]

_KINKS = (*COMPARISONS, *CHOICES, *FLAT, "abs", "sort")


@dataclass
class Flat:
    """The flat program.

    Attributes:
        free: The name of the tile of each axis whose tile a schedule chooses.
        stepped: The first axis that was a loop.
        axes: Those that each outermost op varies along, and so is executed for.
        merged: As in `Recipe`.
    """

    program: Program
    free: dict[int, str]
    stepped: int
    axes: dict[Op, Axes]
    merged: dict[Site, Site]


def free_axes(prepared: Prepared, recipe: Recipe) -> dict[int, str]:
    named = prepared.forward.traced.tiling.axes
    return {axis: name for axis, name in named.items() if name not in recipe.fixed}


class Dependence:
    """The axes of the grid that values vary along. The results of a loop or a branch all vary as it does."""

    def __init__(self) -> None:
        self.values: dict[Value, Axes] = defaultdict(frozenset)

    def of(self, values: Iterable[Value]) -> Axes:
        return frozenset().union(*(self.values[value] for value in values))

    def visit(self, op: Op) -> Axes:
        inner = list(Block(ops=[op]).walk())
        axes = self.of(needs(op)).union(
            (each.attrs["axis"] for each in inner if each.name == "program_index"),
            *(each.attrs.get("axes", ()) for each in inner),
        )
        self.values.update(dict.fromkeys(op.results, axes))
        return axes

    def apart(self, loop: Op) -> list[Axes]:
        """Those of each result of a `for` loop, if each were computed alone."""
        (body,), before = loop.blocks, None
        axes = [self.of([value, *extents(value), loop.operands[0]]) for value in loop.operands[1:]]
        while axes != before:
            self.values.update(zip(body.params[1:], axes, strict=True))
            for op in body.ops:
                self.visit(op)
            before, axes = axes, [own | self.values[value] for own, value in zip(axes, body.yields, strict=True)]
        return axes


def flattenable(prepared: Prepared, active: Container[Value], other: Callable[[], Prepared | None]) -> list[Flattened]:
    """The results of the outermost loops that can be flattened. `other` gives the program for other tiles."""
    dependence, found = Dependence(), list[Flattened]()
    for op in prepared.program.body.ops:
        dependence.visit(op)
        if not is_sweep(op) or not _has_independent_steps(op, active):
            continue
        axes = dependence.apart(op)
        saved = [_as_tensor(prepared, result, own, other) for result, own in zip(op.results, axes, strict=True)]
        if None not in saved and not (op.attrs["sweep"].partial and len(set(axes)) > 1):
            dependence.values.update(zip(op.results, axes, strict=True))
            for place, each in enumerate(filter(None, saved)):
                result, factors = op.results[place], _factors(op, place, active)
                if factors is bfloat16 and _is_used_smoothly(prepared.program.body, result):
                    each = each._replace(dtype=factors)
                found.append(Flattened(f"saved__{len(found)}", each, result in active, factors))
    return found


def _has_independent_steps(loop: Op, active: Container[Value]) -> bool:
    """Whether what a step adds and writes can be computed without the steps before it."""
    (body,) = loop.blocks

    def carried_before(values: Iterable[Value]) -> set[Value]:
        return closure(values, lambda value: needs(value.op) if value.op else ()).intersection(body.params[1:])

    writing = [op for op in body.ops if any(each.name in WRITES for each in Block(ops=[op]).walk())]
    sums = [place for place, result in enumerate(loop.results) if result in active]
    if writing and loop.attrs["sweep"].partial:
        return False
    return not carried_before(value for op in writing for value in needs(op)) and all(
        carried_before([body.yields[place]]) == {body.params[place + 1]} and not RunningSum(loop, place, active).is_read
        for place in sums
    )


def _factors(loop: Op, place: int, active: Container[Value]) -> DType | None:
    terms = [term.op for term in RunningSum(loop, place, active).terms]
    dtypes = {rules.factor_dtype(op) if op is not None and op.name in DOTS else None for op in terms}
    return dtypes.pop() if len(dtypes) == 1 else None


def _is_used_smoothly(body: Block, result: Value) -> bool:
    """Whether rounding it moves the gradient only a little, as it would not at a ReLU's kink or in an average."""
    later = (value.op for value in Flow(body).after([result.op] if result.op else []) if value.op is not None)
    return not any(op.name in _KINKS or "rounded" in op.attrs or op.attrs.get("kind", "add") != "add" for op in later)


def _as_tensor(prepared: Prepared, result: Value, axes: Axes, other: Callable[[], Prepared | None]) -> Saved | None:
    """None if what it holds depends on how the grid is tiled."""
    program, label = prepared.program, prepared.labels[result]
    axes |= {number for number, axis in enumerate(program.grid) if axis.dim.startswith("...")}
    dependence, places, dims, points = Dependence(), [], [], set(axes)
    forward = prepared.forward  # a whole dimension of one element looks like no axis, until a schedule pads it
    may_be_padded = any(forward.sizes[dim] <= 1 for dim in (*forward.traced.wholes, *forward.unstepped))
    for op in program.body.ops:
        dependence.visit(op)
    for place, axis in enumerate(result.type.axes):
        along = dependence.of([axis.extent] if axis.extent else [])
        if along:
            number = min(along)
            if along - points or len(along) > 1 or not _is_tile_of(axis, program.grid[number]):
                return None
            points.remove(number)
            places.append(Place("tile", place))
            dims.append(program.grid[number].dim)
        elif axis != UNIT or may_be_padded:
            if (dim := _whole_dimension(prepared, axis)) is None and not _is_fixed(result, label, other()):
                return None
            places.append(Place("whole", place))
            dims.append(dim or str(axis.size))
    free = prepared.forward.traced.tiling.axes
    if any(number in free or program.grid[number].tile > 1 or program.grid[number].extra for number in points):
        return None
    first = sorted(points)
    dims = [*(program.grid[number].dim for number in first), *dims]
    return Saved(label, tuple(dims), (*(Place("point", number) for number in first), *places), axes, result.dtype)


def _is_size(value: Value, dim: str) -> bool:
    op = value.op
    if op is not None and op.name == "cast":
        return _is_size(op.operands[0], dim)
    return str(value.constant) == dim or (op is not None and op.name == "size" and op.attrs["dim"] == dim)


def _is_tile_of(axis: Axis, grid: GridAxis) -> bool:
    found = tile_start(axis)
    return found is not None and _is_size(found[0], grid.dim) and axis.size == grid.tile and not grid.extra


def _whole_dimension(prepared: Prepared, axis: Axis) -> str | None:
    whole = prepared.forward.traced.wholes.get(axis.name or "")
    if whole is None or axis.name is None or axis.size != whole.tile or axis.name in prepared.program.tiles:
        return None
    return axis.name if (whole.exact if axis.extent is None else _is_size(axis.extent, axis.name)) else None


def _is_fixed(result: Value, label: Label, other: Prepared | None) -> bool:
    """Whether its axes that are no tile of the grid's have the same sizes under other tiles."""
    twin = next((value for value, own in other.labels.items() if own == label), None) if other else None
    if twin is None or len(twin.shape) != len(result.shape):
        return False
    pairs = zip(result.type.axes, twin.type.axes, strict=True)
    return all(own.size == its.size or tile_start(own) is not None for own, its in pairs)


def access(saved: Saved, type_: Type, positions: Mapping[int, Value]) -> tuple[list[Value], tuple[Index, ...]]:
    """The operands and the index with which this program reaches its part of a saved tensor."""
    builder, operands, index = current().builder, [], []
    held = {number for kind, number in saved.places if kind != "point"}
    if any(size > 1 for number, size in enumerate(type_.shape) if number not in held):
        raise CompileError("the gradient cannot be derived for these tiles, which change a sum", builder.location)
    for (kind, number), dim in zip(saved.places, saved.dims, strict=True):
        if kind == "point":
            operands.append(positions[number])
            index.append(Index("point", inside=True))
        elif kind == "tile":
            if (found := tile_start(type_.axes[number])) is None:
                raise CompileError(f"no gradient is derived for this tile of {dim}", builder.location)
            operands.append(found[1])
            index.append(Index("span", number, True, True))
        else:
            operands.append(builder.constant(0, builder.program.index_dtype))
            index.append(Index("span", number, not dim.isdigit(), not dim.isdigit() or not type_.axes[number].extent))
    return operands, tuple(index)


def flatten(prepared: Prepared, recipe: Recipe) -> Flat:
    source = prepared.program
    with prepared.forward.building(source.tensors, source.grid) as context:
        flattener = _Flattener(prepared, recipe)
        flattener.run(source.body.ops)
    program, dependence = context.program, Dependence()
    hoist(program.body)
    prune(program.body)
    axes = {op: dependence.visit(op) for op in program.body.ops}
    return Flat(program, flattener.free, len(source.grid), axes, flattener.merged)


class _Total(NamedTuple):
    """A saved tensor, as this program reaches it."""

    result: Flattened
    operands: list[Value]
    attrs: dict[str, Any]


class _Flattener(Replay):
    """An atomic's `axes` are those that it is executed for, whether or not it varies along them."""

    def __init__(self, prepared: Prepared, recipe: Recipe) -> None:
        super().__init__()
        self._prepared, self._outermost = prepared, set(prepared.program.body.ops)
        self._flattened = {each.saved.label: each for each in recipe.flattened}
        self._firsts = None if recipe.merged is None else dict(recipe.merged)
        self._grid = frozenset(range(len(prepared.program.grid)))
        self._running: Axes = frozenset()  # the loops around the present op
        self._inner: dict[Op, list[_Total]] = {}  # loops that go on with the sums of the loop around them
        self._looped: set[str] = set()  # a program for each tile of these would run a whole loop over them again
        self._steps: dict[tuple[GridAxis, str | None], int] = {}
        self.free = free_axes(prepared, recipe)
        self.merged: dict[Site, Site] = {}

    def op(self, op: Op) -> Sequence[Value]:
        if op.name == "load":
            return [self._load(op)]
        if op.name == "atomic":
            return self.copy(op, self.mapped(op.operands), **op.attrs, axes=self._grid | self._running)
        if op in self._inner and self._axis_of(op) not in self._running:
            self._step(op, self._inner[op])
            return self.mapped(op.operands[1:])
        if op in self._outermost and is_sweep(op):
            results = [self._flattened.get(self._prepared.labels[result]) for result in op.results]
            sweep = op.attrs["sweep"]
            if None not in results and (results or not (sweep.partial or sweep.dim in self._looped)):
                return self._loop(op, list(filter(None, results)))
            self._looped.add(sweep.dim)
        return super().op(op)

    def _load(self, op: Op) -> Value:
        """Nothing that the program loads is written, so equal loads are one."""
        operands, site = self.mapped(op.operands), op.attrs["site"]
        first = None if self._firsts is None else self._firsts.get(site, site)
        index = tuple((each.kind, each.axis, each.step) for each in op.attrs["index"])
        key = (op.attrs["tensor"], index, *operands, self.type(op.result.type), first)
        value = self.builder.once(key, lambda: self.copy(op, operands, **{**op.attrs, "site": first or site})[0])
        assert value.op is not None
        self.merged[site] = value.op.attrs["site"]
        return value

    def _axis_of(self, loop: Op) -> int:
        """Loops over the same tiles share one."""
        sweep, name = loop.attrs["sweep"], loop.attrs.get("dim")
        key = GridAxis(sweep.dim, sweep.width), name
        if key not in self._steps:
            self._steps[key] = len(self.context.program.grid)
            self.context.grid_axis(key[0])
            self.free.update({self._steps[key]: name} if name else {})
        return self._steps[key]

    def _loop(self, loop: Op, results: Sequence[Flattened]) -> list[Value]:
        initial, totals, values = self.mapped(loop.operands[1:]), [], []
        for each, first in zip(results, initial, strict=True):
            operands, index = access(each.saved, first.type, {axis: position(axis) for axis in each.saved.axes})
            attrs = {"tensor": each.name, "index": index, "cache": None, "site": Site("load", each.name, None, 0)}
            totals.append(_Total(each, operands, attrs))
        self._step(loop, totals)
        for (each, operands, attrs), first in zip(totals, initial, strict=True):
            loaded = self.builder.value("load", operands, Type(each.saved.dtype, first.type.axes), **attrs)
            total = self.builder.cast(loaded, first.dtype)
            values.append(through(total, total, first))
        return values

    def _step(self, loop: Op, totals: Sequence[_Total]) -> None:
        """One step, from zeros, which adds what it yields to the totals."""
        builder, axis, sweep = self.builder, self._axis_of(loop), loop.attrs["sweep"]
        initial, (index, taken) = self.mapped(loop.operands[1:]), step_at(self, loop, position(axis))
        nothing = [tiles.spread(as_tile(False, value.dtype), value.type.axes)._value for value in initial]
        self._inner.update({} if sweep.partial else _inner_sweeps(loop.blocks[0], totals))
        outer, self._running = self._running, self._running | {axis}
        with builder.when(taken._value):
            terms = self.inline(loop.blocks[0], [index, *nothing])
            for (each, operands, attrs), term in zip(totals, terms, strict=True):
                order = {"kind": "add", "order": "relaxed", "scope": "device", "axes": each.saved.axes | self._running}
                if each.is_active:
                    builder.op("atomic", [*operands, term], [term.type], (), **attrs, **order)
        self._running, builder.location = outer, loop.location


def _inner_sweeps(body: Block, totals: Sequence[_Total]) -> dict[Op, list[_Total]]:
    """The loops in a step that only write, or whose results are sums that the step yields as they are."""
    used, found = users(body), {}
    for op in (op for op in body.ops if is_sweep(op) and not op.attrs["sweep"].partial):
        if all(used[result] == [body] for result in op.results):
            own = [totals[body.yields.index(result)] for result in op.results]
            found.update({op: own} if all(total.result.is_active for total in own) else {})
    return found
