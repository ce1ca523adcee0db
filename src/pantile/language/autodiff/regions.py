"""Which elements of its tensor a load or a store touches over a whole call, and which programs and steps touch each.

A variable is an axis of the grid, by its number, or a loop's index. What is found holds for every tile size.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pantile.ir import symbolic
from pantile.ir.core import UNIT, Axis, Block, Op, Value
from pantile.ir.flow import closure
from pantile.ir.ops import OPS
from pantile.ir.ops.tile import Index
from pantile.ir.program import Program
from pantile.language.autodiff.activity import needs, written

Variable = int | Value
_ENDLESS = 1 << 62


class _Affine(NamedTuple):
    """A sum of multiples of variables, and an offset that is None if only the running kernel knows it."""

    terms: Mapping[Variable, int]
    offset: int | None

    @property
    def number(self) -> int | None:
        return None if self.terms else self.offset

    def times(self, factor: int) -> _Affine:
        terms = {variable: factor * each for variable, each in self.terms.items() if factor}
        return _Affine(terms, None if self.offset is None else self.offset * factor)

    def plus(self, other: _Affine) -> _Affine:
        sums = {x: self.terms.get(x, 0) + other.terms.get(x, 0) for x in (*self.terms, *other.terms)}
        offset = None if self.offset is None or other.offset is None else self.offset + other.offset
        return _Affine({variable: each for variable, each in sums.items() if each}, offset)


class _Run(NamedTuple):
    """`length` positions `step` apart, which tell `variables` apart. If it is not `exact`, some may be left out."""

    step: int
    length: int
    exact: bool
    variables: tuple[Variable, ...] = ()


class _Range(NamedTuple):
    """A `range` whose numbers may be symbolic."""

    first: int
    length: int
    step: int = 1

    @property
    def last(self) -> int:
        return self.first + (self.length - 1) * self.step


@dataclass
class Region:
    """What one access touches.

    Attributes:
        ranges: For each dimension, the positions that it may touch.
        exact: Whether it touches them all.
        told: The variables of which two values never touch the same element.
        scattered: The variables that reach its index through loaded data.
        gathers: Whether a tile of integers may make it touch one element twice at once.
    """

    ranges: list[_Range]
    exact: bool
    told: set[Variable]
    scattered: set[Variable]
    gathers: bool

    @property
    def elements(self) -> int:
        return math.prod(each.length for each in self.ranges)

    def meets(self, other: Region) -> bool:
        return all(_meet(a, b) for a, b in zip(self.ranges, other.ranges, strict=True))


def _meet(a: _Range, b: _Range) -> bool:
    overlap = a.length > 0 and b.length > 0 and a.first <= b.last and b.first <= a.last
    return overlap and (a.first - b.first) % math.gcd(a.step, b.step) == 0


def covers(regions: Iterable[Region], shape: Sequence[int]) -> bool:
    """Whether regions that do not meet hold every element."""
    return sum(each.elements for each in regions if each.exact) == math.prod(shape)


class Regions:
    """`free` has the axes of the grid whose tiles a schedule chooses. With `alone`, only one program runs."""

    def __init__(self, program: Program, sizes: Mapping[str, int], free: Container[int], alone: bool = False) -> None:
        self._program, self._sizes, self._free, self._alone = program, sizes, free, alone
        self.around = dict(program.body.nested())
        self._loops = {op.blocks[0].params[0]: op for op in self.around if op.name == "for"}
        self._forms: dict[Value, _Affine | None] = {}

    def indices(self, op: Op) -> list[Value]:
        """Those of the `for` loops around an op, outermost first."""
        return [outer.blocks[0].params[0] for outer in self.around[op] if outer.name == "for"]

    def is_once(self, op: Op, region: Region, axes: Iterable[int]) -> bool:
        """Whether each element is touched at most once, as these axes and the loops around the op run."""
        repeats = any(outer.name == "while" for outer in self.around[op])
        return not repeats and not region.gathers and not self.untold(op, region, axes)

    def untold(self, op: Op, region: Region, axes: Iterable[int]) -> list[Variable]:
        variables: list[Variable] = [*sorted(axes), *self.indices(op)]
        return [x for x in variables if x not in region.told and (self.is_free(x) or self._count(x) != 1)]

    def is_free(self, variable: Variable) -> bool:
        return variable in self._free if isinstance(variable, int) else bool(self._loops[variable].attrs.get("dim"))

    def of(self, op: Op, shape: Sequence[int]) -> Region:
        """`shape` is that of the tensor."""
        tile = op.result if op.name == "load" else written(op)
        counts = [self._count(outer.blocks[0].params[0]) if outer.name == "for" else 0 for outer in self.around[op]]
        region = Region([], all(counts), set(), set(), False)
        places = []
        for index, operand, size in zip(op.attrs["index"], op.operands, shape, strict=False):
            start, place, step = self._positions(index, operand)
            places += [] if place is None else [place]
            if start is None:
                self._add_unknown(region, operand, size)
            else:
                start = start if step > 0 else start.times(-1)._replace(offset=None)  # a mirror image is as far apart
                self._add_dimension(region, start, Axis(1) if place is None else tile.type.axes[place], abs(step), size)
        region.exact &= len(set(places)) == len(places)  # a diagonal is not the product of its ranges
        region.gathers = any(axis.size > 1 and place not in places for place, axis in enumerate(tile.type.axes))
        return region

    def _positions(self, index: Index, operand: Value) -> tuple[_Affine | None, int | None, int]:
        """Where an index starts, the axis of the tile that it runs along, and its step."""
        return self._ramp(operand) if index.kind == "gather" else (self._form(operand), index.axis, index.step)

    def _add_unknown(self, region: Region, operand: Value, size: int) -> None:
        origins = self._origins(operand)
        variables = {each for each in origins if isinstance(each, int) or each in self._loops}
        region.scattered.update(variables if variables != origins else ())
        region.ranges.append(_Range(0, size))
        region.exact = False

    def _ramp(self, value: Value) -> tuple[_Affine | None, int | None, int]:
        """The same for a tile of integers, if it rises or falls evenly along one axis."""
        op = value.op
        if op is not None and op.name == "iota":
            return _Affine({}, 0), 0, 1
        if op is None or [len(x.shape) > 0 for x in op.operands].count(True) != 1:
            return None, None, 1
        side = 0 if op.operands[0].shape else 1
        start, place, step = self._ramp(op.operands[side])
        other = self._form(op.operands[1 - side]) if op.name in ("add", "sub", "mul") else None
        lengths = [i for i, axis in enumerate(value.type.axes) if axis != UNIT]
        if place is not None and op.name == "reshape" and len(lengths) == 1:
            return start, lengths[0], step
        if place is not None and op.name == "cast" and value.dtype.bits >= 32:
            return start, place, step
        if place is not None and op.name in ("add", "sub"):
            own, its = (1, 1) if op.name == "add" else (-1, 1) if side else (1, -1)
            return start and other and start.times(own).plus(other.times(its)), place, step * own
        if place is not None and other is not None and other.number:
            return start and start.times(other.number), place, step * other.number
        return None, None, 1

    def _add_dimension(self, region: Region, start: _Affine, axis: Axis, step: int, size: int) -> None:
        first, runs = start.offset, []
        inner, tiled = self._span(start, axis, step, size)
        for variable, factor in start.terms.items():
            count = self._count(variable)
            if factor < 0:
                first = None if first is None or count is None else first + factor * max(count - 1, 0)
            if variable == tiled:
                continue
            if self.is_free(variable):  # its tiles overlap at some size
                region.ranges.append(_Range(0, size))
                region.exact = False
                return
            runs.append(_Run(abs(factor), _ENDLESS if count is None else count, count is not None, (variable,)))
        hull, apart = _combined([inner, *runs])
        region.exact &= hull.exact and apart and first is not None and region.told.isdisjoint(start.terms)
        region.told.update(hull.variables if apart else ())
        if first is None:
            region.ranges.append(_Range(0, size))
        else:
            stop = min(first + hull.step * hull.length, size)
            first = first if first >= 0 else first % hull.step
            region.ranges.append(_Range(first, max(-((first - stop) // hull.step), 0), hull.step))

    def _span(self, start: _Affine, axis: Axis, step: int, size: int) -> tuple[_Run, Variable | None]:
        """A span's positions, together with those of its other tiles if a variable counts them."""
        live = _Affine({}, axis.size) if axis.extent is None else self._form(_unclamped(axis.extent, axis.size))
        tiled = next((x for x, factor in start.terms.items() if abs(factor) == axis.size * step), None)
        if tiled is None or (axis.extent is None and not self.is_free(tiled)):
            number = None if live is None else live.number
            return _Run(step, axis.size if number is None else min(max(number, 0), axis.size), number is not None), None
        count = self._count(tiled)
        falling = start.terms[tiled] // step
        if live and live.offset is not None and live.terms == {tiled: -falling} and (falling > 0 or count is not None):
            length = live.offset + max(-falling, 0) * max((count or 0) - 1, 0)
            return _Run(step, max(length, 0), count is not None and length <= count * axis.size, (tiled,)), tiled
        if not self.is_free(tiled):
            return _Run(step, _ENDLESS if count is None else count * axis.size, False, (tiled,)), tiled
        # A padded tile reaches as far past its dimension's end as the schedule makes it.
        whole = axis.extent is None and start.offset == 0 and step == 1 and self._length(tiled) >= size
        return _Run(step, _ENDLESS, whole, (tiled,)), tiled

    def _length(self, variable: Variable) -> int:
        """How many positions a variable's tiles are sure to cover."""
        if isinstance(variable, int):
            return self._sizes[self._program.grid[variable].dim]
        sweep = self._loops[variable].attrs.get("sweep")
        return self._sizes[sweep.dim] if sweep and not sweep.partial else 0

    def _count(self, variable: Variable) -> int | None:
        if isinstance(variable, int):
            return self._program.grid[variable].count(self._sizes)
        count = self._form(self._loops[variable].operands[0])
        return None if count is None or count.number is None else max(count.number, 0)

    def _origins(self, value: Value) -> set[Variable]:
        """The variables that a value is computed from, with the loads and carried values that depend on one."""
        before = closure([value], lambda each: needs(each.op) if each.op else ())
        found: set[Variable] = {x for x in before if x.op is None}
        found.update(x.op.attrs["axis"] for x in before if x.op and x.op.name == "program_index" and not self._alone)
        loaded = (x for x in before if x.op and any(op.name == "load" for op in Block(ops=[x.op]).walk()))
        return found.union(loaded if found else ())

    def _form(self, value: Value) -> _Affine | None:
        if value not in self._forms:
            form = self._derive(value)
            self._forms[value] = form if form is not None or self._origins(value) else _Affine({}, None)
        return self._forms[value]

    def _derive(self, value: Value) -> _Affine | None:
        op = value.op
        if op is None:
            return _Affine({value: 1}, 0) if value in self._loops else None
        if op.name == "program_index":
            return None if self._alone else _Affine({op.attrs["axis"]: 1}, 0)
        if value.shape or value.dtype.is_float:
            return None
        if op.name in ("constant", "size"):
            return _Affine({}, int(value.constant) if op.name == "constant" else self._sizes[op.attrs["dim"]])
        is_known = op.name in OPS and OPS[op.name].elementwise and OPS[op.name].numpy is not None
        forms = [form for form in map(self._form, op.operands) if form is not None]
        if not is_known or len(forms) < len(op.operands):
            return None
        if all(form.number is not None for form in forms):
            return _Affine({}, symbolic.apply(_evaluate, op, *(form.number for form in forms)))
        return self._linear(op, forms)

    def _linear(self, op: Op, forms: Sequence[_Affine]) -> _Affine | None:
        a, b = forms[0], forms[-1]
        match op.name:
            case "cast" if op.result.dtype.bits >= 32:
                return a
            case "neg":
                return a.times(-1)
            case "add" | "sub":
                return a.plus(b if op.name == "add" else b.times(-1))
            case "mul" if a.number is not None or b.number is not None:
                return a.times(b.number) if b.number is not None else b.times(a.number or 0)
            case "floordiv" if b.number and b.number > 0 and all(each % b.number == 0 for each in a.terms.values()):
                terms = {variable: each // b.number for variable, each in a.terms.items()}
                return _Affine(terms, None if a.offset is None else a.offset // b.number)
            case "where" if a.number is not None:
                return forms[1] if a.number else b
            case "lt" if (bounds := self._bounds(a.plus(b.times(-1)))) and bounds[1] < 0:
                return _Affine({}, 1)
            case "minimum" | "maximum" if bounds := self._bounds(a.plus(b.times(-1))):
                if bounds[1] <= 0 or bounds[0] >= 0:
                    return a if (bounds[1] <= 0) == (op.name == "minimum") else b
        return None

    def _bounds(self, form: _Affine) -> tuple[int, int] | None:
        """Times one positive number: a free tile may start anywhere in its dimension, so its number is a fraction."""
        if form.offset is None:
            return None
        low, high, scale = form.offset, form.offset, 1
        for variable, factor in form.terms.items():
            count = self._count(variable)
            if count is None or (self.is_free(variable) and not self._length(variable)):
                return None
            last, width = max(count - 1, 0), 1
            if self.is_free(variable):
                last, width = self._length(variable) - 1, self._width(variable)
            reach = factor * last * scale
            low, high, scale = low * width + min(reach, 0), high * width + max(reach, 0), scale * width
        return low, high

    def _width(self, variable: Variable) -> int:
        if isinstance(variable, int):
            return self._program.grid[variable].tile
        return int(self._loops[variable].attrs["sweep"].width)


def _evaluate(op: Op, *numbers: int) -> int:
    meaning = OPS[op.name].numpy
    assert meaning is not None
    with np.errstate(all="ignore"):
        return int(meaning(op, *(np.array(x).astype(y.dtype.numpy) for x, y in zip(numbers, op.operands, strict=True))))


def _unclamped(extent: Value, size: int) -> Value:
    """What an extent is before it is limited to `0..size`."""
    op = extent.op
    if op is not None and op.name == "cast" and op.operands[0].dtype.is_integer:
        return _unclamped(op.operands[0], size)
    if op is not None and (op.name, op.operands and op.operands[-1].constant) in (("minimum", size), ("maximum", 0)):
        return _unclamped(op.operands[0], size)
    return extent


def tile_start(axis: Axis) -> tuple[Value, Value] | None:
    """The length that was cut into tiles, and where this one starts, if that is all that limits it."""
    op = axis.extent and _unclamped(axis.extent, axis.size).op
    return (op.operands[0], op.operands[1]) if op and op.name == "sub" else None


def _combined(runs: Sequence[_Run]) -> tuple[_Run, bool]:
    """One run that holds every sum of a position from each, and whether those sums all differ."""
    variables = tuple(variable for run in runs for variable in run.variables)
    exact, apart = all(run.exact for run in runs), True
    if any(run.length == 0 for run in runs):
        return _Run(1, 0, exact, variables), True
    step, count = 1, 1
    for run in sorted(run[:2] for run in runs if run.length > 1):
        if count == 1 or run[0] == step * count:
            step, count = (run[0] if count == 1 else step), count * run[1]
            continue
        apart &= run[0] > step * (count - 1)
        reach, step, exact = step * (count - 1) + run[0] * (run[1] - 1), math.gcd(step, run[0]), False
        count = reach // step + 1
    return _Run(step, count, exact, variables), apart
