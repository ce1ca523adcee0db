"""Runs a kernel on a small made-up call under different tiles, to see which of them change its result.

No rule of syntax tells an online softmax from a mean of means, but a dozen elements do. A kernel is only ever blamed
for a difference that was seen, twice, and that is several times what a rounding of its inputs makes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from pantile.ir import interpreter, ownership
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import DType, bool_, convert
from pantile.ir.errors import CompileError
from pantile.ir.ops import OPS, Effect
from pantile.ir.ops.elementwise import COMPARISONS
from pantile.ir.program import Arguments, Program
from pantile.language import signature
from pantile.language.definition import Traced
from pantile.language.gradients import is_fixed_point
from pantile.language.origins import Blame

Trace = Callable[[Mapping[str, int], Mapping[str, int], Mapping[str, int]], Traced]
"""Takes the sizes, the tiles, and the grains of `pt.split`."""

Results = dict[str, NDArray[Any]]

_TILES = (4, 16, 64, 256)  # the first that the kernel takes is compared with one four times as large
_LENGTH = 2.75  # of a dimension, in tiles; against one tile, the count, the last tile and its padding all differ
_LONGEST_WHOLE = 128  # a longer whole dimension is shortened, if the kernel allows
_LONGEST_PERIOD = 4096
_MOST_ELEMENTS = 1 << 21
_MOST_OPERATIONS = 60_000  # of one run; made-up data may keep a loop going for ever
_FINEST = 2.0**-15  # counts as float32's rounding, over a whole kernel
_MARGIN = 4
_BOUNDING = ("floordiv", "mod", "shr", "minimum", *COMPARISONS)


@dataclass
class Findings:
    """The tiles that change the result. `races` has a tensor that programs along the tile's dimension overwrite."""

    tiles: set[str] = field(default_factory=set)
    races: dict[str, str] = field(default_factory=dict)


def examine(
    trace: Trace, given: Traced, sizes: Mapping[str, int], names: frozenset[str], own: Mapping[str, int]
) -> Findings:
    """Tries the tiles under `names`, of a kernel that was traced as `given` for `sizes` and came with `own` tiles."""
    findings = Findings()
    small = [_start(given, names, tile) for tile in _TILES]
    starts = [small[0], {**small[0], **{name: own[name] for name in small[0] if name in own}}, *small[1:]]
    for shorten, tiles in itertools.product((True, False), starts):
        lengths = {name: _length(tile if name in names else _TILES[0]) for name, tile in tiles.items()}
        trial = _Trial(trace, _sizes(given, sizes, lengths, shorten), tiles, max(lengths.values(), default=_length(4)))
        if trial.base is not None:
            break
    else:
        return findings
    trial.compare(names, findings)
    placed = {
        use.tile
        for use in given.tiling.uses
        if use.blame in (Blame.STARTED, Blame.PLACED, Blame.MEASURED, Blame.PICKED)
    }
    for name, period in itertools.product(sorted(placed & names & set(tiles)), _period(trial.base)):
        if name not in findings.tiles and period > tiles[name]:
            longer = _sizes(given, sizes, {**lengths, name: _length(period)}, shorten)
            _Trial(trace, longer, {**tiles, name: period}, trial.reach).compare(frozenset([name]), findings)
    return findings


def _start(given: Traced, names: frozenset[str], tile: int) -> dict[str, int]:
    """A dimension that is not in question gets one tile."""
    multiples = given.tiling.multiples.items()
    return {name: -(-(tile if name in names else max(tile, 16)) // each) * each for name, each in multiples}


def _length(tile: int) -> int:
    return math.ceil(_LENGTH * tile)


def _period(traced: Traced) -> list[int]:
    """The largest constant that a position may be held to, if any: `k.start // 128` is right in all small tiles."""
    periods = set(traced.tiling.bounds)
    for op in traced.program.body.walk():
        if op.name in _BOUNDING and op.operands[0].dtype.is_integer:
            numbers = [abs(value.constant) for value in op.operands if value.constant]
            periods.update(1 << number if op.name == "shr" else number for number in numbers)
    periods -= {size + more for size in traced.tiles.values() for more in (0, -1)}
    return sorted(period for period in periods if period <= _LONGEST_PERIOD)[-1:]


def _sizes(given: Traced, actual: Mapping[str, int], lengths: Mapping[str, int], shorten: bool) -> dict[str, int]:
    """Small sizes that keep to the signature, in which each tile's dimensions have at least its length."""
    program, short = given.program, _length(_TILES[0])
    derived = [dim for dim in actual if not dim.isidentifier() and signature.evaluate(dim, actual) is not None]
    derived = [dim for dim in derived if not dim.startswith("...")]

    def parts(dim: str) -> list[str]:
        return signature.names(dim) if dim in derived else [dim]

    cut = {dim: length for name, length in lengths.items() for dim in given.tiling.dims.get(name, ())}
    few = [axis.dim for i, axis in enumerate(program.grid) if axis.tile == 1 and i not in given.tiling.axes]
    few += [*(axis.extra for axis in program.grid if axis.extra), *(dim for dim in cut if dim in derived)]
    written = [dim for tensor in program.tensors.values() if tensor.writable for dim in tensor.dims]
    sizes = {dim: min(max(size, 1), short) for dim, size in actual.items()}
    sizes |= {part: max(lengths.values(), default=short) for dim in written for part in parts(dim) if dim not in cut}
    sizes |= {part: 2 for dim in few for part in parts(dim)}
    for dim in given.wholes:
        if actual[dim] <= _LONGEST_WHOLE or not shorten:
            sizes |= {part: max(actual[part], 1) for part in parts(dim)}
    for dim, length in sorted(cut.items(), key=lambda item: item[0] in derived):
        for part in list(parts(dim)) * 64 if dim in derived else ():
            if (signature.evaluate(dim, sizes) or 0) < length:
                sizes[part] += max(sizes[part] // 4, 1)
        sizes[dim] = max(length, sizes[dim] if dim in given.wholes else 0)
    return sizes | {dim: max(signature.evaluate(dim, sizes) or 0, 0) for dim in derived}


class _Trial:
    """One set of sizes, with the kernel's program for `tiles`, or None. Integers are drawn below `reach`."""

    def __init__(self, trace: Trace, sizes: dict[str, int], tiles: dict[str, int], reach: int) -> None:
        self._trace, self.sizes, self.tiles, self.reach = trace, sizes, tiles, reach
        self.base = self._traced(tiles)

    def _traced(self, tiles: Mapping[str, int]) -> Traced | None:
        try:
            traced = self._trace(self.sizes, tiles, {name: 4 * tile for name, tile in self.tiles.items()})
        except Exception:  # a kernel may raise what it likes at tiles that it does not take
            return None
        body = traced.program.body
        for block in [body, *(block for op in body.walk() for block in op.blocks)]:
            block.ops = [op for op in block.ops if OPS[op.name].effects != Effect.ORDERED]  # prints and checks
        return traced

    def compare(self, names: frozenset[str], findings: Findings) -> None:
        if self.base is None:
            return
        wholes = {name: whole.tile for name, whole in self.base.wholes.items()}
        tiles = {name: tile for name, tile in {**wholes, **self.tiles}.items() if name in names}

        def grown(*group: str) -> Traced | None:
            choices = ({**self.tiles, **{name: factor * tiles[name] for name in group}} for factor in (4, 2))
            return next(filter(None, map(self._traced, choices)), None)

        others: dict[tuple[str, ...], Traced | None] = {(name,): grown(name) for name in tiles}
        if len(tied := tuple(name for name in tiles if others[name,] is None)) > 1:
            others[tied] = grown(*tied)
        tensors = self.base.program.tensors.values()
        if sum(math.prod(self.sizes[dim] for dim in tensor.dims) for tensor in tensors) > _MOST_ELEMENTS:
            return
        draws = _Draws(self.base, self.sizes, self.reach)
        try:
            for group, other in others.items():
                if other is not None and draws.differ(other):
                    findings.tiles.update(group)
            for axis, name in self.base.tiling.axes.items() if draws.shared else ():
                if name in names and draws.differ(self.base, axis):
                    findings.tiles.add(name)
        except CompileError:  # it ran out of operations
            pass
        findings.races |= {name: tensor for name, tensor in draws.races.items() if name in names}


def _sources(values: list[Value], loops: Mapping[Value, list[Value]]) -> Iterator[Value]:
    """The values that these are computed from."""
    seen = set(values)
    while values:
        value = values.pop()
        yield value
        more = {*loops.get(value, ()), *(value.op.operands if value.op else ())} - seen
        seen |= more
        values += more


def _unordered(program: Program) -> tuple[set[str], set[str]]:
    """The tensors that stores take their places from, and those that depend on the order of programs by design.

    That is so of what is exchanged or comes from an atomic's old values, and of a scatter that may repeat a place.
    """
    ops = list(program.body.walk())
    loops = {value: [x for block in op.blocks for x in block.yields] for op in ops for value in op.results}
    loops |= {value: [*op.operands, *block.yields] for op in ops for block in op.blocks for value in block.params}

    def made_by(name: str, values: list[Value]) -> list[Op]:
        return [value.op for value in _sources(values, loops) if value.op and value.op.name == name]

    steered = made_by("atomic", [value for op in ops if op.blocks for value in ownership.controls(op)])
    indices: set[str] = set()
    unordered: set[str] = set()
    for op in (op for op in ops if op.name in ("store", "atomic")):
        loads = made_by("load", op.operands[:-1]) if op.name == "store" else []
        tables = {load.attrs["tensor"] for load in loads if load.result.dtype.is_integer}
        indices |= tables
        repeats = any(len(program.tensors[name].dims) > 1 for name in tables)
        if steered or repeats or "exchange" in op.attrs.get("kind", "") or made_by("atomic", [*op.operands]):
            unordered.add(op.attrs["tensor"])
    return indices, unordered


class _Draws:
    """Made-up arguments, and what the first program makes of them. Even draws are positive and large, odd ones not.

    Integers are what an index or a list of offsets could be: distinct along a row, and rising if read one by one.
    """

    def __init__(self, base: Traced, sizes: dict[str, int], reach: int) -> None:
        self.base, self.sizes, self.reach = base, sizes, reach
        self.races: dict[str, str] = {}
        self._results: dict[tuple[int, int], Results] = {}
        program = base.program
        ops = list(program.body.walk())
        self.tiled = {op.attrs["tensor"] for op in ops if op.name == "load" and op.result.shape}
        loaded, stored, updated = (
            {op.attrs["tensor"] for op in ops if op.name == x} for x in ("load", "store", "atomic")
        )
        self.shared = bool(loaded & (stored | updated) or stored & updated)  # programs may see each other's writes
        self.indices, unordered = _unordered(program)
        self.written = set() if unordered & loaded else (stored | updated) - unordered
        self.written -= {name for name, tensor in program.tensors.items() if is_fixed_point(tensor)}
        self.stored = self.written - updated
        narrowed = {op.result.dtype for op in ops if op.name == "cast" and op.result.dtype.is_float}
        self.rounding = max([_FINEST, *(_rounding(dtype) for dtype in narrowed)])

    def differ(self, other: Traced, backwards: int | None = None) -> bool:
        """`backwards` is an axis of the grid to run from its end, as a GPU may."""
        hits = [draw for draw in (0, 1) if self._differs(other, backwards, draw)]
        again = (self._differs(other, backwards, draw + later) for draw in hits for later in (2, 4, 6))
        return len(hits) > 1 or any(again)

    def _differs(self, other: Traced, backwards: int | None, draw: int) -> bool:
        expected, found = self._expected(draw, 0), self._run(other, self._arguments(draw, 0), backwards)
        for name, values in expected.items():
            size = np.abs(values[np.isfinite(values)]).max(initial=0)
            floor = _MARGIN * self.rounding * size + 1e-5 if self.base.program.tensors[name].dtype.is_float else 0
            if (gap := _gap(values, found[name])) > floor:
                noise = max(_gap(values, self._expected(draw, shake)[name]) for shake in (1, 2))
                if gap > floor + _MARGIN * noise:
                    return True
        return False

    def _expected(self, draw: int, shake: int) -> Results:
        if (draw, shake) not in self._results:
            self._results[draw, shake] = self._run(self.base, self._arguments(draw, shake), watch=not shake)
        return self._results[draw, shake]

    def _run(self, traced: Traced, arguments: Arguments, backwards: int | None = None, watch: bool = False) -> Results:
        """With `watch`, it notes the elements that two tiles of one dimension both change."""
        program, free = traced.program, traced.tiling.axes
        axes = [range(axis.count(self.sizes)) for axis in program.grid]
        order = [each[::-1] if i == backwards else each for i, each in enumerate(axes)]
        watched = {name: arguments.tensors[name] for name in self.stored if free and watch}
        bits = {name: x.view(f"u{x.itemsize}") for name, x in watched.items()}
        before = {name: x.copy() for name, x in bits.items()}
        owners = {name: np.full(x.shape, -1) for name, x in bits.items()}
        done: list[tuple[int, ...]] = []
        for position in interpreter.each(program, arguments, itertools.product(*order), _MOST_OPERATIONS):
            for name, now in bits.items():
                changed = now != before[name]
                for earlier in set(owners[name][changed].tolist()) - {-1}:
                    apart = {i for i, (a, b) in enumerate(zip(done[earlier], position, strict=True)) if a != b}
                    if len(apart) == 1 and apart <= free.keys():
                        self.races[free[apart.pop()]] = name
                owners[name][changed], before[name][...] = len(done), now
            done.append(position)
        return {name: arguments.tensors[name].astype(np.float64) for name in self.written}

    def _arguments(self, draw: int, shake: int) -> Arguments:
        """With `shake`, each float is moved by as much as the kernel's coarsest rounding could move it."""
        program, small = self.base.program, draw % 2 == 1
        random, noise = np.random.default_rng(draw), np.random.default_rng([draw, shake])
        tensors = {}
        for name, tensor in program.tensors.items():
            shape, dtype = tuple(self.sizes[dim] for dim in tensor.dims), tensor.dtype
            values: Any = random.random(shape)
            if name in self.base.outputs:
                values = np.zeros(shape)
            elif dtype is bool_:
                values = values < 0.5
            elif dtype.is_float:
                values = np.round((4 * values - 2 if small else values + 0.25) * 1024) / 1024
                values = values * (1 + self.rounding * noise.choice([-1, 1], shape)) if shake else values
            else:
                values = self._integers(name, dtype, shape, random, small)
            tensors[name] = np.array(convert(np.asarray(values), dtype))
        whole = 2 if small else self.reach - 2
        scalars = {
            name: not small if dtype is bool_ else 0.75 if dtype.is_float else whole
            for name, dtype in program.scalars.items()
        }
        return Arguments(tensors, self.sizes, scalars)

    def _integers(
        self, name: str, dtype: DType, shape: tuple[int, ...], random: np.random.Generator, small: bool
    ) -> Any:
        if small and name in self.tiled and name not in self.indices:
            return random.integers(-3 * (dtype.kind == "int"), 4, shape)
        count = shape[-1] if shape else 1
        rows = np.argsort(random.random((*shape[:-1], max(count, self.reach))), -1)[..., :count]
        if len(shape) < 2 and name not in self.tiled and count:
            rows = np.sort(rows)
            rows[-1] = rows[-1] if small else max(count, self.reach)
        return rows.reshape(shape)


def _rounding(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).eps) / 2  # type: ignore[no-untyped-call, unused-ignore]


def _gap(a: NDArray[Any], b: NDArray[Any]) -> float:
    """The greatest difference where both are finite: made-up data may be what the kernel is never given."""
    both = np.isfinite(a) & np.isfinite(b)
    return float(np.abs(a[both] - b[both]).max(initial=0))
